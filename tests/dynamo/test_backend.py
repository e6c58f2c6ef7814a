"""backend="nnf" against eager PyTorch: what a loop that we do not own may do with a compiled module."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled_twins import assert_alike, compiled, specializations, train_once, weighted_sum  # noqa: F401
from helpers import mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

slow = pytest.mark.slow


def variable(*shape):
    return torch.randn(shape, requires_grad=True)


def normed():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(inplace=True), nn.Linear(7, 3))


def test_a_plain_loop(device, specializations):
    def job(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            train_once(model, x)
            optimizer.step()
        with torch.no_grad():
            return model.eval()(x)

    assert_alike(normed().to(device), torch.randn(17, 5, device=device), job=job)
    assert [x.runs for x in specializations] == [3, 1]


def test_an_optimizers_step_is_a_piece_too(specializations):
    def trained(compile):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, eps=1e-3)
        update = compile(lambda: optimizer.step())
        for x in torch.randn(4, 8, 4):
            optimizer.zero_grad()
            model(x).tanh().square().mean().backward()
            update()
        return model.state_dict(), optimizer.state_dict()["state"]

    ours = trained(compiled)
    torch.testing.assert_close(ours, trained(lambda update: update), rtol=1e-4, atol=1e-5)
    assert [x.runs for x in specializations] == [4]


def test_accumulation_two_forwards_and_a_retained_graph(specializations):
    def job(model, x, y):
        train_once(model, x)
        loss = weighted_sum([model(x), model(y)])
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return loss

    assert_alike(normed(), torch.randn(17, 5), torch.randn(17, 5), job=job)
    assert len(specializations) == 1


def test_graph_breaks_and_a_write_to_what_came_before(specializations):
    def function(x, w):
        h = (x @ w).sin() * 2
        torch._dynamo.graph_break()
        h.add_(1)[:, :2].mul_(w[0, 0])
        y = h.cos()
        return (y + h).tanh() if y.sum() > 0 else y

    assert_alike(function, variable(7, 5), variable(5, 3))
    assert len(specializations) == 3


def test_writes_to_arguments():
    def function(count, sink, x, w):
        count += 1
        with torch.no_grad():
            w.clamp_(-1, 1)
        sink[1:].copy_(x * w * count)
        return (x * w).sin() * count.float()

    def job(call, *args):
        weighted_sum([call(*args), args[1]]).backward()

    w = nn.Parameter(3 * torch.randn(5))
    assert_alike(function, torch.tensor(1), torch.zeros(8, 5), variable(7, 5), w, job=job)


def test_a_buffer_that_changes_between_two_forwards():
    def job(call, *args):
        weighted_sum([call(*args), call(*args)]).backward()

    assert_alike(lambda count, x: (x * (count.add_(1) * 2)).sin(), torch.ones(5), variable(7, 5), job=job)


def test_an_argument_that_eager_does_not_save_may_change():
    def job(call, x, w):
        y = call(x, w)
        x.zero_()
        weighted_sum(y).backward()

    assert_alike(lambda x, w: ((x + 1) * w).sin(), torch.randn(7, 5), variable(5), job=job)


def test_a_saved_argument_may_not_change():
    x, w = torch.randn(7, 5), variable(5)
    y = compiled(lambda x, w: (x * w).sin())(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_results_have_eagers_strides_and_share_memory_as_there():
    def function(x, w):
        h = (x * w).sin()
        return *h.chunk(2, 1), h.detach(), x[1:].t(), h.t() * 2, h.argmax(0), x

    ours, expected = assert_alike(function, variable(7, 4), variable(4))
    assert [x.stride() for x in ours] == [x.stride() for x in expected]
    results = compiled(function)(x := torch.ones(7, 4), torch.zeros(4))
    results[2].add_(1)
    x.add_(1)
    assert results[-1] is x and results[1].eq(1).all() and results[3].eq(2).all()


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1, 2)])
def test_an_unused_result_gives_no_gradient_and_no_nan(used):
    def function(x, a, b, c):
        return (x * a).sin().sum(), (x * b).cos(), (x * c * 0).sqrt() if 2 not in used else x * c

    def job(call, *args):
        results = call(*args)
        weighted_sum([results[i] for i in used]).backward()

    assert_alike(function, variable(7, 5), variable(5), variable(5), variable(5), job=job)


def test_hooks_run():
    def job(model, x):
        seen = []
        next(model.parameters()).register_hook(lambda g: seen.append(g) or g * 2)
        y = model(x)
        y.register_hook(lambda g: g + 1)
        weighted_sum(y).backward()
        return seen

    assert_alike(normed(), torch.randn(17, 5), job=job)


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=slow)])
def test_autocast(inside):
    def function(x, w):
        with torch.autocast("cpu") if inside else torch.enable_grad():
            return (x @ w).tanh() @ w.t()

    def job(call, *args):
        with torch.autocast("cpu", enabled=not inside):
            y = call(*args)
        weighted_sum(y).backward()
        return y

    (y,), _ = assert_alike(function, variable(7, 5), variable(5, 3), job=job, rtol=0.02, atol=0.02)
    assert y.dtype == torch.bfloat16


def test_inference_mode():
    def job(model, x):
        with torch.inference_mode():
            return model.eval()(x + 0)

    assert_alike(normed(), torch.randn(17, 5), job=job)


def test_changing_sizes(specializations):
    def job(call, w):
        generator = torch.Generator().manual_seed(0)
        return [train_once(call, torch.randn(n, 5, generator=generator), w) for n in (7, 4, 7, 4)]

    assert_alike(lambda x, w: (x * w).sin().sum(0) / len(x), variable(5), job=job)
    assert [x.runs for x in specializations] == [1, 2, 1]


def test_changing_numbers_are_inputs(specializations):
    def job(call, x):
        return [train_once(call, x, step, 0.5**step) for step in range(10, 16)]

    assert_alike(lambda x, step, rate: (x * (rate + 1)).sin() * step, variable(7, 5), job=job)
    assert [x.runs for x in specializations] == [1, 5]


def test_a_parameter_that_gets_other_strides():
    def job(model, x):
        first = train_once(model, x)
        model.zero_grad()
        weight = next(model.parameters())
        weight.data = weight.data.t().contiguous().t()
        return first, train_once(model, x)

    assert_alike(normed(), torch.randn(17, 5), job=job)


def test_sparse_gradients():
    def job(call, table, rows):
        y = train_once(call, table, rows)
        assert table.grad.is_sparse
        table.grad = table.grad.to_dense()
        return y

    table, rows = nn.Parameter(torch.randn(9, 3)), torch.tensor([1, 0, 1, 8])
    assert_alike(lambda table, rows: F.embedding(rows, table, 0, sparse=True).sin(), table, rows, job=job)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -2 * g


def test_a_custom_function():
    assert_alike(lambda x, w: Reversed.apply(x * w).sin(), variable(7, 5), variable(5))


def dropped(x):
    return F.dropout(x.sin(), 0.5) * x


@pytest.mark.parametrize("where", ["nowhere", "inside", "outside", "outside, reentrant"])
def test_the_gradient_sees_the_draws_of_the_forward_pass(where, specializations):
    if where == "inside":
        call = compiled(lambda x: torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=False))
    else:
        call = compiled(dropped)

    def run():
        torch.manual_seed(1)
        y = checkpoint(call, x, use_reentrant="reentrant" in where) if "outside" in where else call(x)
        x.grad = None
        y.sum().backward()
        return y

    x = variable(65, 7)
    y = run()
    torch.testing.assert_close(x.grad, 2 * (y != 0) * (x.sin() + x * x.cos()))
    assert 0.3 < (y != 0).float().mean() < 0.7 and specializations
    assert torch.equal(run(), y) and not torch.equal(call(x), y)


def saved_bytes(call, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        call(x)
    return sum(sizes)


def test_a_checkpoint_saves_memory_and_keeps_the_gradients():
    class Blocks(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    blocks, x = [mlp(5, 65, 5) for _ in range(2)], torch.randn(256, 5)
    assert saved_bytes(compiled(Blocks(*blocks)), x) < 256 * 65 * 4
    assert_alike(Blocks(*blocks), x, atol=1e-4)


def test_nothing_outlives_its_use():
    call, w = compiled(lambda x, w: ((x + 1) * w).sin()), variable(5)
    call(variable(7, 5) * 1, w)
    gc.collect()
    x = variable(7, 5) * 1
    y, memory = call(x, w), weakref.ref(x.untyped_storage())
    del x
    y.sum().backward()
    assert memory() is None
    x = variable(7, 5) * 1
    x += call(x, w)
    memory = weakref.ref(x.untyped_storage())
    del x
    assert memory() is None


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU(), nn.MaxPool2d(2)
        )
        self.attention = nn.TransformerEncoderLayer(8, 2, 17, dropout=0.0)
        self.cell = nn.GRUCell(8, 7)

    def forward(self, images):
        state = None
        for x in self.attention(self.conv(images).flatten(2).permute(2, 0, 1)):
            state = self.cell(x, state)
        return state


@slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolution_attention_and_a_loop(layout):
    images = torch.randn(4, 3, 6, 6).contiguous(memory_format=layout).requires_grad_()
    assert_alike(Mixed().to(memory_format=layout), images)


@slow
def test_a_recurrent_layer_where_dynamo_allows_it(specializations):
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_alike(nn.LSTM(5, 7, 2), torch.randn(6, 3, 5))
    assert specializations
