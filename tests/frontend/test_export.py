"""What reaches the ONNX model: layers, arguments, results and calls."""

import copy
import cProfile
import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import (
    CPU,
    Probe,
    Reversal,
    assert_exports_faithfully,
    batch,
    cases,
    export_module,
    interpret,
    operators_in,
)
from torch import nn

from nnf_trainer.export import export


class Layer(nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, *args):
        outputs = torch.utils._pytree.tree_leaves(self.layer(*args, **self.options))
        return sum((y * y.detach().cos()).sum() for y in outputs if y is not None)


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


def test_a_branch_on_a_buffer_is_an_early_guess():
    module = Probe(lambda m, x: m.a(x) if m.state.add_(1)[0, 0] > 5 else m.b(x))
    exported = assert_exports_faithfully(module, batch())
    assert exported.early_guesses.hold(exported.captured)
    module.state += 1
    assert exported.early_guesses.hold(exported.captured)
    module.state += 10
    assert not exported.early_guesses.hold(exported.captured)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_traced_and_its_cache_is_left_clean(dtype):
    module = Probe(lambda m, x: F.scaled_dot_product_attention(*[m.b(m.a(x))[None]] * 3).softmax(-1))
    with torch.autocast("cpu", dtype):
        expected = module(batch())
        exported = export_module(module, batch())
        assert type(module(batch())) is torch.Tensor
    assert "Cast" in operators_in(exported)
    torch.testing.assert_close(interpret(exported, batch())[0], expected, rtol=1e-2, atol=1e-2)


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
