"""What is captured, how often, and when the host waits."""

import collections
import contextlib
import math
import threading
import weakref

import pretend_gpu
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from cuda_helpers import CUDA, build, counts_calls, cuda_back_end
from helpers import Twins, labelled, mlp
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.api import fitting
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cuda import anchoring, attention
from nnf_trainer.backends.cuda.capturing import is_capturable
from nnf_trainer.backends.cuda.gpu import Gpu, shared_gpu
from nnf_trainer.backends.cuda.planning import Plan
from nnf_trainer.graph import ops
from nnf_trainer.graph.ir import Graph, Slot

pytestmark = [pytest.mark.cuda, counts_calls]
OPTIONS = Options(CUDA)


@pytest.fixture
def gpu(built):
    return shared_gpu(CUDA)


@pytest.fixture
def built():
    with cuda_back_end() as executables:
        yield executables


@pytest.fixture
def captures(monkeypatch):
    """A function that gives the number of captures so far."""
    made, capture = [], Gpu.capture
    monkeypatch.setattr(Gpu, "capture", lambda *args, **kwargs: made.append(1) or capture(*args, **kwargs))
    return lambda: len(made)


def arena_of(step):
    return step._held[0]


def twins(*arguments, **options):
    return Twins(*arguments, device=CUDA, **options)


@contextlib.contextmanager
def counting():
    """Only the captures and the waits, where there are any."""
    found = collections.Counter()
    with pretend_gpu.counting() as counts:
        yield found
    found.update({name: counts[name] for name in ("captures", "waits", "event waits") if counts[name]})


def counts_of(pair, batches, between=lambda model, optimizer: None):
    """Of the Trainer's steps, which must match eager's."""
    with counting() as counts:
        for batch in batches:
            pair.trainer(*batch)
            between(pair.model, pair.optimizer)
    for batch in batches:
        pair.eager_step(*batch)
        between(pair.twin, pair.twin_optimizer)
    pair.assert_same_state()
    return counts


# The pretend GPU's own rules


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: torch.cuda.synchronize(),
        lambda x: x.copy_(torch.ones(2, 2), non_blocking=True),
    ],
    ids=["a read", "a size from values", "a wait", "a copy of pageable memory"],
)
def test_the_pretend_gpu_refuses_what_capture_does(gpu, work):
    x = torch.ones(2, 2, device=CUDA)
    work(x)
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.stream(torch.cuda.current_stream()):
        gpu.capture(lambda: work(x))


def test_the_pretend_gpu_refuses_misaligned_attention():
    q = torch.ones(1, 1, 4, 10, device=CUDA)[..., 2:]
    with pytest.raises(AssertionError, match="aligned"):
        torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, False)


def test_the_pretend_gpu_replays_on_the_addresses_that_it_captured(gpu):
    first, total = torch.ones(2, device=CUDA), torch.zeros(2, device=CUDA)
    operands = [first]

    def work():
        total.add_(operands[0] * 2)

    work()
    replay = gpu.capture(work)
    assert total.tolist() == [2, 2]
    operands[0] = torch.zeros(2, device=CUDA)
    with pretend_gpu.counting() as counts:
        replay()
    assert total.tolist() == [4, 4]
    assert +counts == {"replays": 1, "kernels": 2}


# Counts


def test_a_plain_loop_captures_once_and_never_waits_again(built):
    pair = twins(mlp(), F.cross_entropy, torch.optim.Adam, verify=False).train(*labelled(), steps=1)

    def decay(model, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.9

    assert counts_of(pair, [labelled() for _ in range(5)], decay) == {"captures": 1, "waits": 1}


def test_one_graph_serves_a_range_of_sizes(built):
    pair = twins(mlp(), F.cross_entropy, verify=False)
    for rows in (5, 8, 7):
        pair.step(*labelled(rows))
    assert counts_of(pair, [labelled(rows) for rows in (3, 7, 2, 6, 4)]) == {"captures": 1, "waits": 1}
    assert len(built) == 3


def test_a_step_that_guesses_waits_once(built):
    def loss(logits, y):
        return F.cross_entropy(logits[y > 0], y[y > 0])

    batch = torch.randn(6, 5), torch.tensor([0, 1, 2, 0, 1, 2])
    pair = twins(mlp(), loss, verify=False).train(*batch)
    assert counts_of(pair, [batch] * 4) == {"waits": 4}


def test_a_dry_run_frees_the_graphs_memory_and_moves_no_input(captures, built):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    for _ in range(3):
        pair.step(*batch)
        arena = weakref.ref(arena_of(built[0]).untyped_storage())
        assert pair.trainer.check(*batch).ok
        assert arena() is None
    assert captures() == 3 and not built[0]._inputs.anchors


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h = nn.Linear(5, 3), torch.zeros(4, 3, device=CUDA)

    def forward(self, x):
        h = torch.tanh(self.cell(x) + self.h)
        self.h = h.detach()
        return h


@pytest.mark.parametrize("loss", [F.mse_loss, F.cross_entropy])
def test_state_that_is_carried_by_assignment_is_captured_and_never_waited_for(built, loss):
    pair = twins(Stateful(), loss, verify=False)
    batches = [
        labelled() if loss is F.cross_entropy else (torch.randn(4, 5), torch.randn(4, 3)) for _ in range(4)
    ]
    assert counts_of(pair, batches)["captures"] == 2
    assert counts_of(pair, batches) == {}
    torch.testing.assert_close(pair.model.h, pair.twin.h)


def test_a_weight_that_moves_before_each_step_is_captured_and_settles_again(built, monkeypatch):
    def clip(model, optimizer):
        model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)

    pair, batches = twins(mlp(), F.cross_entropy, verify=False), [labelled() for _ in range(3)]
    assert counts_of(pair, batches, clip)["captures"] == 2
    assert counts_of(pair, batches, clip) == {}
    monkeypatch.setattr(anchoring, "_SETTLED", 1)
    assert counts_of(pair, batches)["captures"] == 1
    assert not built[0]._inputs.anchors


def test_a_storage_that_is_freed_and_filled_again_is_followed(built):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    pair.train(*batch, steps=2)
    weight = pair.model[0].weight
    values, size = weight.detach().clone(), weight.untyped_storage().nbytes()
    weight.untyped_storage().resize_(2 * size).resize_(size)
    weight.data.copy_(values)
    pair.train(*batch, steps=2)


def test_fit_waits_twice_an_epoch(built, monkeypatch):
    """For the last step's checks, and for the losses."""
    monkeypatch.setattr(fitting, "_READING_SECONDS", math.inf)
    pair = twins(mlp(), F.cross_entropy, verify=False).train(*labelled(), steps=2)
    with counting() as counts:
        history = pair.trainer.fit(labelled(16), epochs=2, batch_size=4, progress=False)
    assert len(history.losses) == 8 and counts == {"waits": 4}


def test_a_large_batch_is_uploaded_without_a_wait_and_the_host_stays_near(gpu):
    target, source = torch.zeros(20_000, device=CUDA), torch.ones(20_000)
    with counting() as counts:
        for _ in range(20):
            gpu.upload(target, source)
    assert counts == {"event waits": 4} and target.cpu().equal(source)


# Threads, addresses and memory


def test_a_thread_runs_a_step_before_it_captures_one(captures):
    with cuda_back_end(Plan(largest_matmul=0)):
        pair, batch = twins(mlp(), F.cross_entropy, verify=False), labelled()
        thread = threading.Thread(target=pair.step, args=batch)
        thread.start()
        thread.join()
        pair.step(*batch)
        assert captures() == 0
        pair.train(*batch, steps=2)
        assert captures() == 1


def test_a_weight_at_an_odd_address_is_run_before_it_is_captured(captures, built):
    pair, batch = twins(mlp(), F.cross_entropy), labelled()
    pair.train(*batch, steps=2)
    weight = pair.model[0].weight
    weight.data = torch.cat([weight.new_zeros(1), weight.detach().flatten()])[1:].view(weight.shape)
    pair.train(*batch, steps=2)
    assert captures() == 2


def test_batch_shapes_share_an_arena_and_a_pool(gpu, built):
    pair = twins(mlp(), F.cross_entropy, verify=False)
    small, large = labelled(2), labelled(40)
    pair.train(*small, steps=2)
    outgrown = weakref.ref(arena_of(built[0]).untyped_storage())
    assert counts_of(pair, [large, large, small])["captures"] == 2
    assert counts_of(pair, [small, large]) == {}
    assert outgrown() is None and arena_of(built[0]) is arena_of(built[1])
    assert len({graph.pool() for graph in gpu._pooled}) == 1


def test_close_frees_graphs_and_memory_while_another_trainer_goes_on(gpu, built):
    kept, closed = (twins(mlp(), F.cross_entropy, verify=False) for _ in range(2))
    kept.train(*labelled(2), steps=2)
    closed.train(*labelled(40), steps=2)
    memory = [
        weakref.ref(x.untyped_storage()) for x in (arena_of(built[1]), *built[1]._places, *built[1]._outputs)
    ]
    closed.trainer.close()
    assert not gpu._pooled and not any(x() for x in memory)
    kept.step(*labelled(2))
    assert len(arena_of(built[0])) == built[0].runner.layout.arena_bytes


def test_a_step_inside_a_step_is_refused():
    x = ops.placeholder("x", (4,), torch.float32)
    inner = build(Graph({"x": x}, {"y": x + 1}), Options(OPTIONS.device, ("x",)))
    (y,) = ops.call(lambda x: inner([x]), [x * 2], [(x.shape, x.dtype)], (Slot(0),))
    outer = build(Graph({"x": x}, {"y": y}), Options(OPTIONS.device, ("x",)))
    with pytest.raises(RuntimeError, match="shares its memory"):
        outer([torch.ones(4)])


class Flattening(nn.Linear):
    """Moves its weights in eager PyTorch, as `flatten_parameters` does where there is cuDNN."""

    def forward(self, x):
        if type(x) is torch.Tensor and not torch._C._len_torch_dispatch_stack():
            with torch.no_grad():
                self.weight.set_(self.weight.clone())
        return super().forward(x)


def test_weights_that_eager_pytorch_moves_lose_no_update(built):
    pair, batch = twins(Flattening(5, 3), F.cross_entropy), labelled()
    pair.train(*batch, steps=2)
    pair.trainer.run_by_pytorch(*batch)
    pair.step(*batch)


# Calls


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(5, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x)).square().mean()


@pytest.mark.parametrize(
    ("function", "graphs"),
    [
        (lambda x: torch.lgamma(x.exp()) + torch.special.i0(x), 1),
        (lambda x: x.sort(1).values.logcumsumexp(0), 1),
        (lambda x: x * torch.searchsorted(x[0].detach().sort().values, x.detach()), 1),
        (lambda x: x * torch.linalg.eigvalsh(x.detach() @ x.detach().T), 2),
    ],
)
def test_calls_that_never_wait_are_in_the_graph(captures, built, function, graphs):
    twins(Calling(function)).train(torch.randn(4, 5), steps=2)
    assert any(stage.kind == "call" for stage in built[0].runner.layout.program.steps)
    assert captures() == graphs


def test_a_call_that_draws_is_not_captured(built):
    trainer = Trainer(Calling(lambda x: x * torch.poisson(x.detach().exp())), device=CUDA, strict=True)
    assert all(trainer(torch.randn(4, 5)).isfinite() for _ in range(2))
    assert not all(map(is_capturable, built[0].runner.layout.stages))


class Attending(nn.Module):
    """Its queries start two elements into rows of 50."""

    def __init__(self, after=lambda y: y):
        super().__init__()
        self.into, self.after = nn.Linear(5, 50), after

    def forward(self, x):
        gate, *parts = self.into(x).split([2, 16, 16, 16], -1)
        q, k, v = (part.contiguous().view(2, 3, 2, 8).transpose(1, 2) for part in parts)
        return self.after(F.scaled_dot_product_attention(q, k, v)).square().mean() + gate.mean()


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y * torch.linalg.svdvals(y.detach())[..., None]])
def test_attention_is_aligned_and_runs_once_for_its_gradient_too(built, after):
    pair, batch = twins(Attending(after), verify=False), torch.randn(2, 3, 5)
    with pretend_gpu.noting_calls() as kernels:
        pair.trainer(batch)
    pair.eager_step(batch)
    assert ["backward" in name for name in kernels] == [False, True]
    pair.train(batch, steps=2)
    assert "attention_grad" in [step.summary for step in pair.trainer.explain(batch).steps]
    pair.step(batch)
    assert not attention._recorded
