"""The exporter: what reaches the ONNX model, what it refuses, and that tracing leaves no mark."""

import copy
import cProfile
import math
import random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import CPU, SEED, assert_exports_faithfully, export_module, interpret, operators_in
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

from nnf_trainer.errors import UnsupportedError
from nnf_trainer.export import export, same_draws


class Probe(nn.Module):
    """Two layers and a buffer, with any function of them as its forward."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("state", torch.randn(3, 4))

    def forward(self, *args):
        y = self.function(self, *args)
        return (y * torch.arange(1, y.numel() + 1).sin().view(y.shape)).sum()


class Layer(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, *args):
        outputs = torch.utils._pytree.tree_leaves(self.layer(*args, **self.options))
        return sum((y * y.detach().cos()).sum() for y in outputs if y is not None)


def batch():
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(1))


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.strength * g, None


class Pair(torch.autograd.Function):
    """Two results, a saved input and result, and a backward that is not linear."""

    @staticmethod
    def forward(ctx, scale, x, y):
        product = x * y * scale
        ctx.save_for_backward(x, product)
        return product, x.argmax(), x.round()

    @staticmethod
    def backward(ctx, g, unused, h):
        x, product = ctx.saved_tensors
        return None, (g + h).clamp(-0.5, 0.5) * product, g * x


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    @staticmethod
    def backward(ctx, g):
        return g * 7


class Blocking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, g):
        return g, None


def target_under_no_grad(m, x):
    with torch.no_grad():
        target = m.a(x)
    return m.a(x * 2) * target


def write_under_no_grad(m, x):
    y = m.a(x) * 1
    with torch.no_grad():
        y[0] = m.b(x)[1]
    return y * y


def write_through_data(m, x):
    y = m.a(x) * 1
    y.data.clamp_(min=0)
    return y * y


def write_through_detach(m, x):
    y = m.a(x) * 1
    other = y.detach()
    other.add_(m.b(x))
    return y.sin() + other.cos()


def write_to_a_column(m, x):
    y = m.a(x)
    row = y[1]
    y[:, 0] = m.b(x)[:, 2]
    y[1:, ::2] *= 2
    return y * row


def write_into_zeros(m, x):
    y = torch.zeros(3, 4)
    view = y.t()
    for i in range(3):
        y[i] = m.a(y[i - 1].clone() + x[i]).tanh()
    return view * 2


def write_to_a_diagonal(m, x):
    y = m.a.weight * 1
    y.diagonal().add_(m.b.bias)
    y.as_strided((2, 2), (5, 1), 1).mul_(3)
    return x @ y


def write_by_mask_and_index(m, x):
    y = m.a(x) * 1
    y[x > 0] = 0.5
    y[torch.tensor([2, 0]), torch.tensor([1, -1])] = m.b.bias[:2]
    y.index_put_((torch.tensor([1, 1]),), m.b(x)[:2], accumulate=True)
    return y


def layouts_in_place(m, x):
    y = m.a(x) * 1
    y.t_().unsqueeze_(0)
    z = m.b(x)[:1]
    return y.relu_() * z.squeeze_(0)[:3]


def write_to_a_buffer(m, x):
    y = m.a(x) + m.state
    m.state[1:].mul_(0.5).add_(y.detach()[1:])
    return y + m.state


def write_with_history_to_a_buffer(m, x):
    m.state.add_(m.a(x))
    return m.state * 2


def clip_a_weight(m, x):
    m.a.weight.data.clamp_(-0.1, 0.1)
    m.b.weight.data = m.b.weight.data * 2
    return m.b(m.a(x))


def norm_used_again_without_grad(m, x):
    buffers = m.state[0], m.state[1]
    y = F.batch_norm(m.a(x), *buffers, training=True)
    with torch.no_grad():
        target = F.batch_norm(m.b(x), *buffers, training=True)
    return y * target


def out_arguments(m, x):
    total = torch.empty(0)
    torch.add(x, 1, out=total)
    torch.mul(x, total, out=m.state)
    return m.a(total)


def second_derivative(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.b(F.softplus(m.a(x)).tanh()).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return slope + curve


def first_order_only(m, x):
    y = m.a(x).square()
    (slope,) = torch.autograd.grad(y.sum(), m.a.weight, retain_graph=True)
    return y @ slope


def inner_step(m, x):
    (slope,) = torch.autograd.grad(m.a(x).sigmoid().sum(), m.a.weight, create_graph=True)
    return F.linear(x, m.a.weight - 0.1 * slope).square()


def slope_of_attention(m, x):
    x = x.clone().requires_grad_()
    y = m.a(x)[None]
    seen = F.scaled_dot_product_attention(y, y, y, is_causal=True)
    return torch.autograd.grad(seen.square().sum(), x, retain_graph=True)[0] * seen


def in_inference_mode(m, x):
    with torch.inference_mode():
        target = F.cosine_similarity(m.b(x), x).reshape(3, 1)
    return m.a(x) * target.clone()


def two_results(m, x):
    product, position, rounded = Pair.apply(2, m.a(x), m.b.bias)
    return product + rounded * position


def frozen_for_a_while(m, x):
    m.b.requires_grad_(False)
    y = m.b(m.a(x))
    m.b.requires_grad_(True)
    return y + m.b(x).square() + (m.a(x) * 1).detach_()


def constant_subscripts(m, x):
    y = m.a(x)
    for i in torch.arange(2):
        y[:, i] += 1
    return y


def scalar_subscripts(m, x):
    i, y = x.argmax() % 3, torch.zeros(3, 4)
    y[i] = m.b.bias
    return m.a(x)[i, 1:].sum() * m.a(x)[None, ..., i - 2].sum() + y


GRADIENTS = {
    "detach": lambda m, x: m.a(x) * m.b(m.a(x)).detach(),
    "new_leaf": lambda m, x: m.b(m.a(x).detach().requires_grad_()),
    "reversal": lambda m, x: m.b(Reversal.apply(m.a(x), 0.3)),
    "chained_functions": lambda m, x: Reversal.apply(Reversal.apply(m.a.weight, 2), 3) @ x.T,
    "reversal_after_relu_": lambda m, x: Reversal.apply(m.a(x).relu_(), 2),
    "dirty": lambda m, x: Dirty.apply(m.a(x) * 1).sin(),
    "gradient_is_none": lambda m, x: Blocking.apply(m.a(x), m.b(x)),
    "empty_slice": lambda m, x: m.a(x) + m.b(x)[3:].exp().sum(),
    "empty_product": lambda m, x: torch.cat([m.a(x), m.b(x)[:0]]) + x[:, :0] @ m.b.weight[:0],
    "gradient_is_zero": lambda m, x: m.a(x).round() + m.b(x).sign(),
    "overwritten": lambda m, x: m.a(x).copy_(m.b(x)),
    "one_result_unused": lambda m, x: Pair.apply(2, m.a(x), m.b(x))[2],
    "checkpoint": lambda m, x: checkpoint(lambda y: F.dropout(m.b(y)).sin(), m.a(x), use_reentrant=False),
    "opaque": lambda m, x: torch.linalg.inv(m.a.weight) @ m.b(x).sort(1)[0].T.lgamma(),
    "complex": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)).conj() * torch.fft.rfft(m.b(x))),
    "tensor_of_tensors": lambda m, x: m.a(x) * torch.tensor([m.b.bias[0], x[0, 0], 0.1, 2]),
    "vmap_of_jacrev": lambda m, x: torch.func.vmap(torch.func.jacrev(lambda y: m.a(y).tanh()))(x),
    "forward_mode": lambda m, x: torch.func.jvp(lambda y: m.a(y).tanh(), (x,), (torch.ones_like(x),))[1],
    "constant_read": lambda m, x: m.a(x)[:, : int(torch.arange(4).max())] * torch.tensor(2.0).sqrt().item(),
    "deepcopy": lambda m, x: copy.deepcopy(m.a)(copy.deepcopy(x)) + m.b(x),
    "constant_mask": lambda m, x: m.a(x)[torch.ones(3, 4).tril().bool()],
    **{
        function.__name__: function
        for function in (
            *(target_under_no_grad, write_under_no_grad, write_through_data, write_through_detach),
            *(write_to_a_column, write_into_zeros, write_to_a_diagonal, write_by_mask_and_index),
            *(layouts_in_place, write_to_a_buffer, write_with_history_to_a_buffer, clip_a_weight),
            norm_used_again_without_grad,
            *(out_arguments, second_derivative, first_order_only, inner_step, slope_of_attention),
            *(in_inference_mode, two_results, frozen_for_a_while, constant_subscripts, scalar_subscripts),
        )
    },
}


@cases(GRADIENTS)
def test_gradients_and_writes_follow_eager(function):
    module = Probe(function)
    assert_exports_faithfully(module, batch())
    assert module.state.grad_fn is None
    assert all(parameter.grad is None for parameter in module.parameters())


def random_program(seed):
    """Views, writes through them and changes of grad mode, in a random order."""

    def program(m, x):
        rng = random.Random(seed)
        pool = [m.a(x) * 1, m.b(x) * 1, torch.zeros(3, 4), m.state]
        for _ in range(12):
            y = rng.choice(pool)
            views = [y.detach, y.unsqueeze(0).mT.contiguous, y.flatten, y.clone]
            views += [lambda y=y: y.transpose(0, -1), lambda y=y: y[..., ::2], lambda y=y: y.flatten()[-2:]]
            if rng.random() < 0.5:
                pool.append(rng.choice(views)())
                continue
            source = (rng.choice(pool) + m.a.bias[0]).sin().mean()
            with torch.set_grad_enabled(rng.random() < 0.7):
                rng.choice([y.add_, y.copy_, y.sub_])(source)
        return torch.cat([y.flatten() * 1 for y in pool])

    return program


@pytest.mark.parametrize("seed", range(30))
def test_random_views_and_writes(seed):
    assert_exports_faithfully(Probe(random_program(seed)), batch())


def sequence(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(2))


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
LAYERS = {
    "lstm": lambda: (Layer(nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True)), sequence(2, 5, 3)),
    "lstm_dropout": lambda: (Layer(nn.LSTM(3, 4, 3, dropout=0.5, bias=False)), sequence(5, 2, 3)),
    "lstm_projected": lambda: (Layer(nn.LSTM(3, 4, proj_size=2)), sequence(5, 2, 3)),
    "gru": lambda: (Layer(nn.GRU(3, 4, 2, bidirectional=True)), sequence(5, 2, 3), sequence(4, 2, 4)),
    "rnn_unbatched": lambda: (Layer(nn.RNN(3, 4, nonlinearity="relu")), sequence(5, 3)),
    "lstm_cell": lambda: (Layer(nn.LSTMCell(3, 4, bias=False)), sequence(2, 3), tuple(sequence(2, 2, 4))),
    "gru_cell": lambda: (Layer(nn.GRUCell(3, 4)), sequence(2, 3), sequence(2, 4)),
    "attention": lambda: (
        Layer(nn.MultiheadAttention(4, 2, dropout=0.3), key_padding_mask=PADDING),
        *[sequence(5, 2, 4)] * 3,
    ),
    "batch_norm": lambda: (Layer(nn.BatchNorm2d(3, momentum=0.3)), sequence(2, 3, 4, 4)),
    "batch_norm_cumulative": lambda: (
        Layer(nn.Sequential(*[nn.BatchNorm1d(3, momentum=None)] * 3)),
        sequence(4, 3),
    ),
    "empty_batch": lambda: (Layer(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))), sequence(0, 3)),
    "batch_norm_eval": lambda: (Layer(nn.BatchNorm1d(3).eval()), sequence(2, 3)),
    "instance_norm": lambda: (
        Layer(nn.InstanceNorm1d(3, affine=True, track_running_stats=True)),
        sequence(2, 3, 5),
    ),
    "channels_last": lambda: (
        Layer(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)),
        sequence(2, 3, 5, 5),
    ),
    "padding_row": lambda: (Layer(nn.Embedding(5, 3, padding_idx=0)), torch.tensor([0, 2, 2, 0, 4])),
    "max_norm": lambda: (Layer(nn.Embedding(5, 3, max_norm=0.5)), torch.tensor([0, 2, 2])),
    "embedding_bag": lambda: (Layer(nn.EmbeddingBag(5, 3)), torch.tensor([[0, 2], [2, 4]])),
    "spectral_norm": lambda: (
        Layer(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))),
        sequence(2, 3),
    ),
    "weight_norm": lambda: (Layer(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))), sequence(2, 3)),
    "rrelu": lambda: (Layer(nn.Sequential(nn.Linear(3, 4), nn.RReLU())), sequence(2, 3)),
}


@cases(LAYERS)
def test_layers_follow_eager(function):
    torch.manual_seed(0)
    assert_exports_faithfully(*function())


WHOLE = {
    "LSTM": LAYERS["lstm"],
    "GRU": LAYERS["gru"],
    "BatchNormalization": LAYERS["batch_norm"],
    "Conv": LAYERS["channels_last"],
    "Attention": lambda: (Layer(nn.TransformerEncoderLayer(4, 2, 8, dropout=0)), sequence(5, 2, 4)),
}


@pytest.mark.parametrize("operator", WHOLE)
def test_heavy_layers_stay_whole(operator):
    found = operators_in(export_module(*WHOLE[operator]()))
    assert operator in found
    assert "Call" not in found


def test_a_plain_model_is_standard_onnx_with_named_weights_and_origins():
    module = Probe(lambda m, x: m.b(m.a(x).relu()))
    model = export_module(module, batch()).model
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(x.domain, x.version) for x in model.opset_import]) == (10, [("", 21)])
    assert {x.name for x in model.graph.input} == {"input_0", "a.weight", "a.bias", "b.weight", "b.bias"}
    assert [node.metadata_props[0].value for node in model.graph.node if node.op_type == "MatMul"] == [
        "a",
        "b",
    ]
    nn.init.zeros_(module.a.weight)
    assert export_module(module, batch()).model == model


def test_tied_weights_and_views_of_weights_are_one_input():
    module = Probe(lambda m, x: m.b(m.a(x)) * m.row)
    module.b.weight = module.a.weight
    module.row = module.a.weight.data[1]
    exported = assert_exports_faithfully(module, batch())
    assert set(exported.captured) == {"a.weight", "a.bias", "b.bias"}
    assert [id(x) for x in exported.aliases] == [id(module.row)]


def test_nested_arguments_and_results():
    weight = torch.ones(2, requires_grad=True)

    def objective(pair, *, options):
        y = pair[0] * weight + options["shift"]
        return {"y": [y, None], "loss": y.sum() * pair[1], "name": options["name"], "cache": object()}

    args, kwargs = [(torch.ones(2), 3)], {"options": {"shift": np.ones(2, np.float32), "name": "x"}}
    exported = export(objective, args, kwargs, device=CPU, trained=[weight])
    result, gradients, _ = interpret(exported, *args, **kwargs)
    assert (result["y"][0].tolist(), result["y"][1], result["loss"]) == ([2, 2], None, 12)
    assert (result["name"], result["cache"]) == ("x", None)
    assert [g.tolist() for g in gradients.values()] == [[3, 3]]


def test_a_write_to_the_batch_is_an_update():
    x = batch()
    exported = export_module(Probe(lambda m, x: m.a(x.mul_(2))), x)
    torch.testing.assert_close(interpret(exported, x)[2], {"input_0": batch() * 2})


@pytest.mark.parametrize(
    ("objective", "message"),
    [(lambda w: w * 2, "must be a scalar"), (lambda w: (w.sum(), w.mean()), "which result is the loss")],
)
def test_a_missing_loss_is_named(objective, message):
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        export(lambda: objective(weight), (), {}, device=CPU, trained=[weight])


@cases(
    {
        "either_side": lambda m, x, k: k * m.a(x) - m.b(x) / k + (k - x) ** 2 + k**x + x.abs() ** k,
        "python_arithmetic": lambda m, x, k: m.a(x) * (1 - k) + m.b(x).sum() * (-k / 2 + k * k),
        "integers": lambda m, x, k: m.a(x) * (x.long() * k) * (x > k),
        "in_place": lambda m, x, k: m.a(x).mul_(k).lerp(x, k),
        "custom_backward": lambda m, x, k: Reversal.apply(m.a(x), k),
        "isinstance": lambda m, x, k: m.a(x) * (k if isinstance(k, float) else 0),
    }
)
def test_a_float_in_arithmetic_is_an_input(function):
    module = Probe(function)
    exported = assert_exports_faithfully(module, batch(), 0.25)
    assert 1 in exported.fed.values()
    torch.testing.assert_close(interpret(exported, batch(), 0.7)[0], module(batch(), 0.7))


@cases(
    {
        "branch": lambda m, x, k, other: m.a(x) * k * other if k > 0 else m.b(x),
        "math": lambda m, x, k, other: m.a(x) * math.sqrt(k + 1) * other,
        "numpy": lambda m, x, k, other: m.a(x) * np.exp(k) * other,
        "option": lambda m, x, k, other: F.leaky_relu(m.a(x), k) * other,
        "dropout": lambda m, x, k, other: F.dropout(m.a(x), p=k) * other,
        "tensor": lambda m, x, k, other: m.a(x) * torch.tensor([k]) * other,
    }
)
def test_a_float_that_python_reads_is_baked_in(function):
    exported = assert_exports_faithfully(Probe(function), batch(), 0.25, 2.0)
    assert list(exported.fed.values()) == [0, 2]


def test_python_division_by_a_float_that_becomes_zero_raises():
    exported = export_module(Probe(lambda m, x, k: m.a(x) * (1 / k)), batch(), 0.5)
    with pytest.raises(ZeroDivisionError):
        interpret(exported, batch(), 0.0)


def test_a_branch_on_a_buffer_is_a_premise():
    module = Probe(lambda m, x: m.a(x) if m.state.add_(1)[0, 0] > 5 else m.b(x))
    exported = assert_exports_faithfully(module, batch())
    assert exported.premises.hold(exported.captured)
    module.state += 1
    assert exported.premises.hold(exported.captured)
    module.state += 10
    assert not exported.premises.hold(exported.captured)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda m, i: F.embedding(i - 5, m.a.weight), IndexError),
        (lambda m, i: m.a.weight[i], IndexError),
        (lambda m, i: m.a.weight.gather(0, i[None]), IndexError),
        (lambda m, i: F.cross_entropy(m.a.weight[:1], i), IndexError),
        (lambda m, i: F.one_hot(i, 4) * m.a.bias, IndexError),
        (lambda m, i: (8 // (i - 4)) * m.a.bias, RuntimeError),
        (lambda m, i: F.binary_cross_entropy(m.a.bias[:1].sigmoid(), i.float()), RuntimeError),
        (lambda m, i: distributions.Normal(m.a.bias, 1 - i).entropy(), ValueError),
        (lambda m, i: distributions.Categorical(logits=m.a.bias).log_prob(i), ValueError),
        (lambda m, i: F.gaussian_nll_loss(m.a.bias, m.b.bias, (1.0 - i).expand(4)), ValueError),
    ],
)
def test_bad_values_fail_a_check(function, error):
    bad = torch.tensor([4])
    with pytest.raises(error):
        interpret(export_module(Probe(function), bad), bad)


def with_tensor_hook(m, x):
    y = m.a(x)
    y.register_hook(lambda g: g * 2)
    return y


def with_module_hook(m, x):
    with m.b.register_full_backward_hook(lambda *_: None):
        return m.b(m.a(x))


def with_a_write_to_a_chosen_row(m, x):
    y = m.a(x)
    y[x.argmax() % 3].mul_(2)
    return y


def with_a_weight_restored(m, x):
    y = m.b(m.a(x))
    m.b.weight.data.mul_(1.001)
    return y


def with_a_late_write_to_keys(m, x):
    keys = m.a(x)[None] * 1
    y = F.scaled_dot_product_attention(keys, keys, keys)
    keys.data.zero_()
    return y


def with_backward(m, x):
    m.a(x).sum().backward()
    return m.b(x)


def waiting_for_a_value(m, x):
    while x.sum() > 0:
        x = x - 1
    return m.a(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.a(x) * m.a(x).sum().item(), "value is read in Python"),
        (lambda m, x: m.a(x) * m.a.bias.tolist()[0], "values are read in Python"),
        (lambda m, x: m.a(torch.from_numpy(x.numpy())), "values are read in Python"),
        (lambda m, x: m.a(x) * m.state.add_(1).sum().item(), "which the step changes"),
        (lambda m, x: m.a(x)[x > 0], "depends on a tensor's values"),
        (lambda m, x: print(x) or m.a(x), "printed"),
        (lambda m, x: m.a(x) * torch.rand(1, generator=torch.Generator()), "torch.Generator"),
        (lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), "use_reentrant=False"),
        (lambda m, x: F.embedding(x.long().abs(), m.a.weight, sparse=True), "sparse gradients"),
        (with_a_write_to_a_chosen_row, "after a write"),
        (with_a_weight_restored, "saved for the backward pass"),
        (with_a_late_write_to_keys, "saved for the backward pass"),
        (with_tensor_hook, "hook"),
        (with_module_hook, "hook"),
        (with_backward, "backward"),
        (waiting_for_a_value, "value is read in Python"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_its_line(function, cause):
    module = Probe(function)
    with pytest.raises(UnsupportedError, match=rf"{cause}.*test_export\.py:\d+"):
        export_module(module, batch())
    assert all(parameter.grad is None for parameter in module.parameters())


def test_all_causes_are_listed_at_once():
    def function(m, x):
        scale = x.max().item()
        chosen = m.a(x).nonzero()
        return m.b(x) * scale * chosen.sum()

    with pytest.raises(UnsupportedError) as refusal:
        export_module(Probe(function), batch())
    first = function.__code__.co_firstlineno
    assert [line.rpartition(":")[2] for line in str(refusal.value).splitlines()] == [
        f"{first + i})" for i in (1, 2)
    ]


def test_history_from_before_the_step_is_refused():
    module = Probe(lambda m, x: x @ m.doubled)
    module.doubled = module.a.weight * 2
    with pytest.raises(UnsupportedError, match="history"):
        export_module(module, batch())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_traced_and_its_cache_is_left_clean(dtype):
    module = Probe(lambda m, x: F.scaled_dot_product_attention(*[m.b(m.a(x))[None]] * 3).softmax(-1))
    with torch.autocast("cpu", dtype):
        expected = module(batch())
        exported = export_module(module, batch())
        assert type(module(batch())) is torch.Tensor
    assert "Cast" in operators_in(exported)
    torch.testing.assert_close(interpret(exported, batch())[0], expected, rtol=1e-2, atol=1e-2)


SAMPLES = {
    "rand": lambda: torch.rand(4000),
    "rand_bfloat16": lambda: torch.rand(4000, dtype=torch.bfloat16),
    "uniform": lambda: torch.empty(4000).uniform_(-2, 5),
    "randn": lambda: torch.randn(4000, dtype=torch.float64),
    "normal": lambda: torch.normal(torch.ones(4000), torch.full((4000,), 3.0)),
    "bernoulli": lambda: torch.bernoulli(torch.full((4000,), 0.2)),
    "dropout": lambda: F.dropout(torch.ones(4000), 0.3),
    "native_dropout": lambda: torch.native_dropout(torch.ones(4000), 0.3, True)[0],
    "exponential": lambda: torch.empty(4000).exponential_(2),
    "randint": lambda: torch.randint(-3, 9, (4000,)),
    "multinomial": lambda: torch.multinomial(torch.tensor([0.1, 0, 0.6, 0.3]).expand(4000, 4), 1),
    "gamma": lambda: distributions.Gamma(torch.full((4000,), 2.0), 1).sample(),
    "randperm": lambda: torch.randperm(4000),
}


@cases(SAMPLES)
def test_draws_have_eagers_distribution_and_eager_can_repeat_them(function):
    def twice():
        return torch.stack([function().flatten(), function().flatten()]).double()

    state = torch.get_rng_state()
    drawn = interpret(export(twice, (), {}, device=CPU, needs_loss=False))[0]
    with same_draws(SEED):
        torch.testing.assert_close(drawn, twice(), rtol=1e-5, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.corrcoef(drawn)[0, 1].abs() < 0.06
    torch.manual_seed(0)
    ours, theirs = drawn.flatten().sort()[0], twice().flatten().sort()[0]
    distance = torch.searchsorted(ours, theirs) - torch.searchsorted(theirs, theirs)
    assert distance.abs().max() < 0.035 * len(ours)  # the Kolmogorov-Smirnov statistic


def test_reparameterized_draws_have_gradients():
    def function(m, x):
        return distributions.Beta(m.a(x).exp(), 2).rsample() + F.gumbel_softmax(m.b(x), hard=True)

    assert_exports_faithfully(Probe(function), batch())


def test_an_operator_of_the_users_own_is_a_call():
    @torch.library.custom_op("test_export::cube", mutates_args=())
    def cube(x: torch.Tensor, factor: float) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3 * factor)

    cube.register_fake(lambda x, factor: torch.empty_like(x))
    cube.register_autograd(lambda ctx, g: (g * 5, None))
    assert "Call" in operators_in(assert_exports_faithfully(Probe(lambda m, x: cube(m.a(x), 2)), batch()))


def test_tracing_works_under_a_profiler():
    cProfile.Profile().runcall(assert_exports_faithfully, Probe(lambda m, x: m.a(x)), batch())


def test_collectives_are_ordered_calls_that_run_though_unused():
    def function(m, x):
        count, rows, y = torch.tensor(3.0), [torch.empty(3, 4)], m.a(x) * 1
        torch.distributed.all_reduce(count, async_op=True).wait()
        torch.distributed.all_gather(rows, y)
        torch.distributed.all_reduce(torch.zeros(2))
        torch.distributed.all_reduce(y, torch.distributed.ReduceOp.MAX)
        return y * rows[0] / count

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        exported = assert_exports_faithfully(Probe(function), batch())
    finally:
        torch.distributed.destroy_process_group()
    calls = [node for node in exported.model.graph.node if node.op_type == "Collective"]
    assert exported.communicates
    assert [node.input[1] for node in calls[1:]] == [node.output[1] for node in calls[:3]]


def test_the_steps_of_a_python_loop_are_exported_alike():
    def function(m, x):
        h = x
        for _ in range(4):
            h = m.a(h).tanh()
        return h

    found = operators_in(export_module(copy.deepcopy(Probe(function)), batch()))
    assert found[:16] == found[:4] * 4
