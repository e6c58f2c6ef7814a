"""A module from `load_onnx` takes a range of sizes, through the arithmetic that a file does on shapes."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import SeededTwins, Twins
from torch import nn

from nnf_trainer import Trainer, load_onnx

pytest.importorskip("onnxscript")
WIDTH = 8
slow = pytest.mark.slow


class Around(nn.Module):
    """A function of `[batch, length, WIDTH]`, after a layer whose gradient comes through it."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.first, self.function, self.layer = nn.Linear(WIDTH, WIDTH), function, layer
        self.table = nn.Parameter(torch.randn(64, WIDTH))

    def forward(self, x):
        return self.function(self, self.first(x))


def attention(m, x):
    batch, length, _ = x.shape
    heads = (x + m.table[:length]).view(batch, length, 2, -1).transpose(1, 2)
    positions = torch.arange(length)
    scores = heads @ heads.transpose(2, 3) / heads.shape[-1] ** 0.5
    scores = scores.masked_fill((positions[:, None] < positions).expand(batch, 1, -1, -1), -1e9)
    return F.layer_norm((scores.softmax(-1) @ heads).transpose(1, 2).reshape(batch, length, -1), [WIDTH])


def channels(m, x):
    return m.layer(x.transpose(1, 2))


def recurrent(m, x):
    outputs, (h, c) = m.layer(x)
    return outputs.sum(1) + (h * c).transpose(0, 1).flatten(1)


MODELS = {
    "heads": lambda: Around(lambda m, x: x.reshape(x.shape[0], x.shape[1], 2, 4).softmax(-1).flatten(2)),
    "attention": lambda: Around(attention),
    "fused attention": lambda: Around(
        lambda m, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)
    ),
    "slices": lambda: Around(lambda m, x: (x[:, 1:] * x[:, :-1]).flip(1)[:, ::2] + x[:, -1:] * x[:, 0, None]),
    "a size as a number": lambda: Around(lambda m, x: x.sum(1) / x.shape[1] + x.mean((0, 1)) + x.amax(1)),
    "running positions": lambda: Around(
        lambda m, x: F.embedding((x[..., 0] > 0).long().cumsum(1), m.table) * x.cumsum(1)
    ),
    "a first token": lambda: Around(
        lambda m, x: torch.cat([m.table[:1].expand(x.shape[0], 1, -1), x, x.new_ones(x.shape)], 1).tanh()
    ),
    "repeats and padding": lambda: Around(lambda m, x: F.pad(x.repeat(1, 2, 1), (0, 0, 1, 2)).tril()),
    "custom gradients": lambda: Around(lambda m, x: x.atan() * x.sign() + x.tanh().asin()),
    "gathers": lambda: Around(
        lambda m, x: x.gather(1, x.argmax(1, keepdim=True)) * x[:, x.shape[1] // 2, None]
    ),
    "convolutions": lambda: Around(
        channels, nn.Sequential(nn.Conv1d(WIDTH, 4, 3, 2, 1), nn.InstanceNorm1d(4), nn.MaxPool1d(3, 2, 1))
    ),
}
QUICK = {("heads", True), ("attention", False)}


def loaded(model, path, dynamo):
    if dynamo:
        options = {"dynamic_shapes": ({0: "batch", 1: "length"},), "verbose": False, "optimize": False}
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.randn(3, 11, WIDTH),), path, dynamo=dynamo, **options)
        return load_onnx(path)


def loss(y, _):
    return y.sin().mean()


def explanation_after(module, sizes, engine="reference"):
    """Each step is compared with the module's own, for which the file is imported with plain sizes."""
    twins = Twins(module, loss, engine=engine)
    for batch, length in sizes:
        x = torch.randn(batch, length, WIDTH)
        twins.step(x, x)
    return twins.trainer.explain(x, x)


# Some lengths equal a fixed size of the model, or the batch's.
SIZES = [(6, 31), (4, 20), (5, 27), (6, 8), (3, 30), (5, 16), (4, 21), (6, 6)]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[] if (name, dynamo) in QUICK else slow)
        for name in MODELS
        for dynamo in (False, True)
    ],
)
def test_one_program_takes_every_batch_size_and_length(name, dynamo, tmp_path):
    explanation = explanation_after(loaded(MODELS[name](), tmp_path / "m.onnx", dynamo), SIZES)
    assert explanation.summary.count("any size") == 2, explanation.summary
    assert len(explanation.compilations) <= 3, explanation.compilations


def parsed(text, path):
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text), path)
    return load_onnx(path)


@slow
def test_a_recurrent_layer_stops_at_the_real_length(tmp_path):
    model = Around(recurrent, nn.LSTM(WIDTH, 3, batch_first=True, bidirectional=True))
    sizes = [(4, 6), (2, 3), (3, 5), (4, 2), (2, 6)]
    summary = explanation_after(loaded(model, tmp_path / "m.onnx", dynamo=False), sizes).summary
    assert summary.count("any size") == 2, summary


@slow
def test_generated_code_takes_the_range(tmp_path):
    module = loaded(MODELS["attention"](), tmp_path / "m.onnx", dynamo=False)
    assert explanation_after(module, SIZES, engine="native").summary.count("any size") == 2


@slow
def test_batch_statistics_and_dropout_see_only_the_real_elements(tmp_path):
    text = """g (float[b, 2, n] x) => (float[b, 2, n] y)
        <float[2] scale = {1, 2}, float[2] bias = {0, 1}, float[2] mean = {0, 0}, float[2] variance = {1, 1},
         float ratio = {0.5}, bool on = {1}> {
        a, next_mean, next_variance = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
        y = Dropout(a, ratio, on)
    }"""
    twins = SeededTwins(parsed(text, tmp_path / "m.onnx"), loss, engine="reference")
    for batch, length in SIZES:
        x = torch.randn(batch, 2, length)
        twins.step(x, x)
    assert twins.trainer.explain(x, x).summary.count("any size") == 2


def test_a_node_that_needs_a_fixed_size_is_named_and_other_axes_keep_their_range(tmp_path):
    text = """g (float[b, n, 8] x) => (float[b, m, 8] y) <float[1] w = {2}, float[3] scales = {1, 1.5, 1}> {
        a = Mul(x, w)
        y = Resize<mode = "linear">(a, "", scales)
    }"""
    summary = explanation_after(parsed(text, tmp_path / "m.onnx"), SIZES[:4]).summary
    assert summary.count("any size") == 1 and "the ONNX node Resize needs a fixed size" in summary


@slow
@pytest.mark.parametrize("compare", ["Equal", "Less"])
def test_a_branch_on_a_size_is_taken_for_each_batch(compare, tmp_path):
    text = f"""g (float[b, n, 8] x) => (float[b, n, 8] y) <float[1] w = {{2}}, int64[1] limit = {{16}}> {{
        n = Shape<start = 1, end = 2>(x)
        holds = {compare}(n, limit)
        y = If(holds) <
            then_branch = a () => (float[b, n, 8] p) {{ p = Mul(x, w) }},
            else_branch = b () => (float[b, n, 8] q) {{ q = Add(x, w) }}>
    }}"""
    assert "any size" in explanation_after(parsed(text, tmp_path / "m.onnx"), SIZES).summary


@slow
def test_bad_input_raises_within_a_range(tmp_path):
    text = """g (float[n] x, int64[k] index, float[m] other) => (float[k] y) <float[1] w = {2}> {
        a = Add(x, other)
        b = Mul(a, w)
        y = Gather(b, index)
    }"""
    trainer = Trainer(parsed(text, tmp_path / "m.onnx"), loss, engine="reference", strict=True)
    for n in (31, 20, 27, 9):
        x = torch.randn(n)
        trainer(x, torch.tensor([-n, n - 1]), x + 1, x)
    with pytest.raises(IndexError, match="out of range"):
        trainer(x, torch.tensor([0, n]), x + 1, x)  # which the capacity would hold
    with pytest.raises(ValueError, match="do not broadcast"):
        trainer(x, torch.tensor([0, 1]), torch.randn(n + 2), x)


class Selecting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x[:, x[0, :, 0] > -0.5][:, 1:])


@slow
def test_a_size_may_come_from_values_and_from_arithmetic(tmp_path):
    module = Selecting(loaded(MODELS["attention"](), tmp_path / "m.onnx", dynamo=False))
    explanation = explanation_after(module, [(2, 40)] * 6)
    assert len(explanation.compilations) == 1, explanation.compilations
