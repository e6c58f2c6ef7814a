"""Tables of which a step looks up a few rows: dense gradients, sparse ones, and bags."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, training_state
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, SparseAdam

from nnf_trainer import Trainer, UnsupportedError

ROWS, WIDTH = 1100, 17
PADDING = 3

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's own Adagrad


class Lookups(nn.Module):
    """A table that is read twice, one with padding, and one of single numbers."""

    def __init__(self, sparse=False, rows=ROWS):
        super().__init__()
        self.twice = nn.Embedding(rows, WIDTH, sparse=sparse)
        self.padded = nn.Embedding(rows, WIDTH, padding_idx=PADDING, sparse=sparse)
        self.bias = nn.Embedding(rows, 1, sparse=sparse)
        nn.init.normal_(self.padded.weight)

    def forward(self, a, b):
        scores = (self.twice(a) * self.padded(b) + self.twice(b)).tanh() + self.bias(a)
        return scores[:-1].square().mean()  # the last indices have entries whose values are zero


class Tied(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH, sparse=sparse)

    def forward(self, a, b):
        return F.cross_entropy(F.linear(self.table(a), self.table.weight).flatten(0, 1) / 9, b.flatten())


def indices(rows=ROWS):
    """Many repeat, within a batch and between batches, and both ends of the table are among them."""
    pool = torch.tensor([0, 1, PADDING, 7, 17, rows - 1, *torch.randint(rows, (20,))])
    return tuple(pool[torch.randint(len(pool), (2, 7, 3))])


def train(pair, steps=4, rows=ROWS):
    for _ in range(steps):
        pair.step(*indices(rows))
    assert compilations(pair.trainer) == 1
    return pair


def only_step(trainer):
    (step,) = trainer._main.programs()
    return step


DENSE = {
    "sgd": (partial(SGD, lr=0.5), None),
    "clipped sgd": (partial(SGD, lr=0.5, maximize=True), 0.05),
    "momentum": (partial(SGD, lr=0.5, momentum=0.9, weight_decay=0.01), None),
    "adagrad": (partial(Adagrad, lr=0.1, lr_decay=0.1, eps=1e-3), None),
    "clipped adamw": (partial(AdamW, lr=0.05, eps=1e-4), 0.05),
}
SPARSE = {
    "sgd": partial(SGD, lr=0.5),
    "adagrad": partial(Adagrad, lr=0.1, lr_decay=0.1, eps=1e-3, initial_accumulator_value=1e-4),
    "sparse adam": partial(SparseAdam, lr=0.05, betas=(0.8, 0.9), eps=1e-4, maximize=True),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense_gradients_of_a_few_rows(name, device):
    optimizer, clip = DENSE[name]
    pair = train(Twins(Lookups(), None, optimizer, device=device, max_grad_norm=clip))
    assert only_step(pair.trainer).plan


@pytest.mark.parametrize("name", DENSE)
def test_no_gradient_of_a_whole_table_is_stored(name):
    optimizer, clip = DENSE[name]
    model = Lookups()
    trainer = Trainer(model, optimizer=optimizer(model.parameters()), max_grad_norm=clip, strict=True)
    trainer(*indices())
    assert only_step(trainer).executable.program.arena_bytes < model.twice.weight.nbytes


@pytest.mark.parametrize(
    ("sparse", "optimizer"), [(False, SPARSE["sgd"]), *((True, x) for x in SPARSE.values())]
)
def test_no_kernel_passes_over_a_table_whose_other_rows_stay(sparse, optimizer):
    model = Lookups(sparse)
    trainer = Trainer(model, optimizer=optimizer(model.parameters()), strict=True)
    trainer(*indices())
    program = only_step(trainer).executable.program
    accesses = [x for statement in program.steps for x in (*statement.reads, *statement.writes)]
    assert all(x.index.lookups for x in accesses if x.buffer.size >= ROWS)


@pytest.mark.parametrize(("sparse", "clip"), [(False, 0.05), (True, None)])
def test_a_tied_table_has_a_dense_gradient(sparse, clip):
    train(Twins(Tied(sparse), None, partial(Adam, lr=0.01, eps=1e-3), max_grad_norm=clip))


def test_half_precision_rows_are_rounded_once():
    train(Twins(Lookups().bfloat16(), None, SPARSE["sgd"], rtol=0.02, atol=0.02), steps=2)


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients(name, device):
    pair = train(Twins(Lookups(sparse=True), None, SPARSE[name], device=device))
    assert only_step(pair.trainer).plan


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_of_a_short_table(name):
    train(Twins(Lookups(sparse=True, rows=20), None, SPARSE[name], engine="reference"), rows=20)


@pytest.mark.parametrize("name", SPARSE)
def test_a_bad_index_changes_nothing(name, device):
    pair = train(Twins(Lookups(sparse=True), None, SPARSE[name], device=device), steps=2)
    a, b = indices()
    b[2, 1] = ROWS
    with pytest.raises(IndexError, match="an embedding"):
        pair.trainer(a, b), pair.trainer._main.wait()
    pair.assert_same_state()
    train(pair, steps=1)


def test_sparse_adam_keeps_torchs_own_counts():
    pair = train(Twins(Lookups(sparse=True), None, SPARSE["sparse adam"]), steps=2)

    def eager_step(model, optimizer):
        model(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    batch = indices()
    pair.twin_optimizer.zero_grad()
    pair.both(eager_step)
    pair.both(lambda model, optimizer: optimizer.state[model.padded.weight]["exp_avg"].fill_(0.01))
    train(pair, steps=1)
    pair.both(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())))
    train(pair, steps=1)
    pair.trainer.fit(tuple(x.repeat(5, 1) for x in batch), batch_size=7, shuffle=False, progress=False)
    for _ in range(5):
        pair.eager_step(*batch)
    pair.assert_same_state()
    assert [(type(x["step"]), x["step"]) for x in pair.optimizer.state.values()] == [(int, 10)] * 3


def test_a_momentum_buffer_is_sparse_as_in_torch():
    pair = Twins(Lookups(sparse=True), None, partial(SGD, lr=0.5, momentum=0.9, nesterov=True))
    for _ in range(4):
        batch = indices()
        torch.testing.assert_close(pair.trainer(*batch), pair.eager_step(*batch))
    torch.testing.assert_close(pair.model.state_dict(), pair.twin.state_dict())
    buffers = pair.both(
        lambda _, optimizer: [x["momentum_buffer"].coalesce() for x in optimizer.state.values()]
    )
    torch.testing.assert_close(*buffers)
    assert compilations(pair.trainer) == 1


def test_backward_leaves_sparse_gradients(device):
    pair = Twins(Lookups(sparse=True), device=device)
    for _ in range(2):
        batch = [x.to(device) for x in indices()]
        pair.trainer.backward(*batch, loss_scale=0.5)
        (pair.twin(*batch) * 0.5).backward()
        torch.testing.assert_close(
            *pair.both(lambda model, _: [x.grad.coalesce() for x in model.parameters()])
        )


@pytest.mark.parametrize(
    ("sparse", "optimizer"),
    [
        (True, Adam),
        (True, partial(Adagrad, weight_decay=0.1)),
        (True, partial(SGD, weight_decay=0.1)),
        (False, SparseAdam),
    ],
)
def test_what_torch_cannot_step_raises_its_error(sparse, optimizer):
    pair, batch = Twins(Lookups(sparse), None, optimizer, engine="reference"), indices()
    with pytest.raises(RuntimeError) as expected:
        pair.eager_step(*batch)
    with pytest.raises(RuntimeError) as raised:
        pair.trainer(*batch)
    assert str(raised.value) == str(expected.value)


def test_a_sparse_gradient_through_other_operators_is_refused():
    weight = nn.Parameter(torch.randn(5, 3))
    trainer = Trainer(
        lambda i: F.embedding(i, weight * 2, sparse=True).sum(), optimizer=SGD([weight]), strict=True
    )
    with pytest.raises(UnsupportedError, match="sparse gradients"):
        trainer(torch.tensor([1, 2]))


class Bags(nn.Module):
    """Each kind of bag, given offsets and given a matrix."""

    def __init__(self, sparse):
        super().__init__()
        kinds = [
            (mode, padding) for mode in ("sum", "mean", "max")[: 3 - sparse] for padding in (None, PADDING)
        ]
        bag = partial(nn.EmbeddingBag, ROWS, 9, sparse=sparse)
        self.bags = nn.ModuleList(bag(mode=mode, padding_idx=padding) for mode, padding in kinds)
        self.closed = bag(mode="mean", include_last_offset=True)
        self.scales = nn.Embedding(ROWS, 1, sparse=sparse)

    def forward(self, ids, offsets):
        flat, weights = ids.flatten(), self.scales(ids).squeeze(-1)
        results = [self.closed(ids), self.closed(flat.int(), F.pad(offsets, (0, 1), value=len(flat)).int())]
        for bag in self.bags:
            results += [bag(ids), bag(flat, offsets)]
            if bag.mode == "sum":
                results += [bag(ids, None, weights), bag(flat, offsets, weights.flatten())]
        return {"loss": sum(x.sin().mean() for x in results), "results": results}


@pytest.mark.parametrize(("sparse", "name"), [(False, "sgd"), (True, "sparse adam")])
def test_bags(sparse, name, device):
    pair = Twins(Bags(sparse), None, SPARSE[name], device=device)
    for offsets in ([0, 1, 5, 12, 20], [0, 0, 4, 4, 21], [0, 21, 21, 21, 21]):
        ids, _ = indices()
        ids[1] = PADDING
        pair.step(ids, torch.tensor(offsets))
    assert compilations(pair.trainer) == 1


@pytest.mark.parametrize(
    ("last_id", "offsets", "message"),
    [
        (5, [0, 1, 2], "index out of range"),
        (4, [1, 1, 2], "start"),
        (4, [0, 1, 4], "end"),
        (4, [0, 2, 1], "decrease"),
    ],
)
def test_a_bad_bag_changes_nothing(last_id, offsets, message):
    bag = nn.EmbeddingBag(5, 3, sparse=True)
    optimizer = SparseAdam(bag.parameters())
    trainer = Trainer(lambda *x: bag(*x).sum(), optimizer=optimizer, strict=True, engine="reference")
    trainer(torch.tensor([0, 1, 2]), torch.tensor([0, 1, 2]))
    before = training_state(bag, optimizer)
    with pytest.raises(RuntimeError, match=message):
        trainer(torch.tensor([0, 1, last_id]), torch.tensor(offsets))
    torch.testing.assert_close(training_state(bag, optimizer), before, rtol=0, atol=0)


def test_the_maximum_of_a_bag_with_ties_and_nan():
    bag = nn.EmbeddingBag(4, 3, mode="max")
    bag.weight.data = torch.tensor([[1, torch.nan, -torch.inf], [1, 2, torch.nan], [0, 2, 5], [9, 9, 9]])
    pair = Twins(bag, lambda y, weights: (y * weights).nansum(), engine="reference")
    ids, offsets = torch.tensor([0, 1, 2, 2, 1, 0, 1, 1]), torch.tensor([0, 2, 3, 3, 6])
    torch.testing.assert_close(pair.trainer.predict(ids, offsets), pair.twin(ids, offsets), equal_nan=True)
    weights = torch.randn(5, 3)
    pair.trainer.backward(ids, offsets, weights)
    (pair.twin(ids, offsets) * weights).nansum().backward()
    torch.testing.assert_close(bag.weight.grad, pair.twin.weight.grad)


class Tally(nn.Module):
    """Scatters into its own buffers, with operands that other updates of the step overwrite."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        for name, shape in {"sums": (9, 4), "shown": (9, 4), "last": (5, 4)}.items():
            self.register_buffer(name, torch.randn(shape))

    def forward(self, ids, x):
        with torch.no_grad():
            self.shown.index_add_(0, ids, self.last)
            self.sums.index_add_(0, ids, self.sums[ids] + self.last * self.linear.bias)
            self.last.copy_(x)
        return (self.linear(x) * self.sums[:5]).tanh().sum()


def test_a_scatter_into_state_reads_the_old_state(device):
    Twins(Tally(), device=device).train(torch.tensor([8, 0, 3, 3, 0]), torch.randn(5, 4))


class Reader(nn.Module):
    """Looks up one token in each iteration of a loop that rolls."""

    def __init__(self, sparse, feeds_back=False):
        super().__init__()
        self.table, self.cell = nn.Embedding(ROWS, 8, sparse=sparse), nn.GRUCell(8, 8)
        self.feeds_back = feeds_back

    def forward(self, a, b):
        state = torch.zeros(3, 8)
        for token in a:
            state = self.cell(self.table(state.argmax(1) if self.feeds_back else token), state)
        return (state * self.table(b)[0]).sum()  # of these rows only the first few are read


@pytest.mark.parametrize("feeds_back", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_lookups_in_a_loop(sparse, feeds_back):
    train(Twins(Reader(sparse, feeds_back), None, SPARSE["adagrad"]), steps=2)


def test_an_exported_step_updates_the_same_rows(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pair, batch = Twins(Lookups(sparse=True), None, SPARSE["sparse adam"]), indices()
    train(pair, steps=1).trainer.export(tmp_path / "step.onnx", *batch)
    pair.eager_step(*batch)
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    names = [f"{name}.next" for name in pair.twin.state_dict()]
    found = session.run(names, {f"input_{i}": x.numpy() for i, x in enumerate(batch)})
    torch.testing.assert_close(list(map(torch.tensor, found)), list(pair.twin.state_dict().values()))
