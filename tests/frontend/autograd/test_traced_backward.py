"""Whole steps whose backward pass runs Python: checkpoints, custom Functions, hooks and modes."""

import contextlib
import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from exporting import Probe, Reversal, assert_exports_faithfully, batch, cases
from helpers import Twins, compilations, sgd
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError

checkpoint = functools.partial(checkpointing.checkpoint, use_reentrant=False)


def assert_falls_back_and_follows_eager(model, cause, context=contextlib.nullcontext):
    pair = Twins(model, engine="reference", strict=False, verify=False)
    with pytest.warns(match=cause), context():
        pair.train(batch(), steps=2)
    return pair


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return g * 2 * ctx.saved_tensors[0]


def local_writes(m, x):
    def region(h):
        h = m.b(h).relu_() * 1
        h[0] = 1
        return h.sin()

    return checkpoint(region, m.a(x))


def selective(m, x):
    saved = [torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, saved)
    return checkpoint(lambda h: m.b(h).sin(), m.a(x), context_fn=contexts)


def slope_through_dropout(m, x):
    h = m.a(x)
    y = checkpoint(lambda h: F.dropout(m.b(h)).sin(), h)
    return y + torch.autograd.grad(y.sum(), h, retain_graph=True)[0]


def attention(h, **options):
    return F.scaled_dot_product_attention(h[None], h[None], h[None], **options).sin()


@cases(
    {
        "local_writes": local_writes,
        "slope_through_dropout": slope_through_dropout,
        "nested": lambda m, x: checkpoint(lambda h: checkpoint(m.b, F.dropout(h).sin()).cos(), m.a(x)),
        "function_after_dropout": lambda m, x: checkpoint(lambda h: Squared.apply(F.dropout(h)), m.a(x)),
        "attention": lambda m, x: checkpoint(attention, m.a(x), is_causal=True),
        "attention_dropout": lambda m, x: checkpoint(attention, m.a(x), dropout_p=0.3),
        "norm_in_eval": lambda m, x: checkpoint(F.batch_norm, m.a(x), m.state[0], m.state[1].abs()),
        "no_draws_to_keep": lambda m, x: checkpoint(m.b, m.a(x), preserve_rng_state=False),
    }
)
def test_checkpoints_without_side_effects_are_exported(function):
    assert_exports_faithfully(Probe(function), batch())


class Checkpointed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), layer

    def forward(self, x):
        return checkpoint(lambda h: self.layer(h).sin(), self.first(x)).square().sum()


def test_a_checkpointed_transformer_layer_compiles():
    Twins(Checkpointed(nn.TransformerEncoderLayer(4, 2, 8, dropout=0)), engine="reference").train(batch())
    model = Checkpointed(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2))
    trainer = Trainer(model, optimizer=sgd(model.parameters()), engine="reference", strict=True)
    assert trainer.check(batch()).ok


def test_a_float_argument_reaches_a_checkpoint():
    model = Probe(lambda m, x, k: checkpoint(lambda h: (m.b(h) * (1 - k) * k**2).sin(), m.a(x)))
    pair = Twins(model, engine="reference")
    for k in (0.25, 0.5):
        pair.step(batch(), k)
    assert compilations(pair.trainer) == 1


def test_a_checkpoint_that_recomputes_with_another_number_is_refused():
    def function(m, x, k):
        y = m.a(x)
        for scale in (k**2, k**3):
            y = checkpoint(lambda h: (h * scale).sin(), y)  # noqa: B023
        return y

    model = Probe(function)
    with pytest.raises(UnsupportedError, match="gives other values"):
        Trainer(model, optimizer=sgd(model.parameters()), strict=True, verify=False)(batch(), 0.5)


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.count(self)
        return x


def assign(m):
    m.calls = m.calls + 1


def rebind(m):
    m.calls.data = m.calls.data + 1


def with_a_counting_hook():
    layer = Counting(lambda m: None)
    layer.register_forward_hook(lambda m, *_: m.calls.add_(1) * 0 + _[1])
    return layer


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: nn.BatchNorm1d(4), "recomputing would do again"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "recomputing would do again"),
        (lambda: Counting(lambda m: m.calls.add_(1)), "recomputing would do again"),
        (lambda: Counting(rebind), "recomputing would do again"),
        (with_a_counting_hook, "recomputing would do again"),
        (lambda: Counting(assign), "calls"),
    ],
)
def test_side_effects_in_a_checkpoint_happen_twice(layer, cause):
    assert_falls_back_and_follows_eager(Checkpointed(layer()), cause)


def write_after_the_checkpoint(m, x):
    y = checkpoint(lambda h: (h + m.state).sin(), m.a(x))
    m.state.add_(1)
    return y


def change_a_variable_after_the_checkpoint(m, x):
    y = m.a(x)
    for scale in (2, 3):
        y = checkpoint(lambda h: (h * scale).sin(), y)  # noqa: B023
    return y


@pytest.mark.parametrize("function", [write_after_the_checkpoint, change_a_variable_after_the_checkpoint])
def test_a_checkpoint_that_recomputes_other_values_falls_back(function):
    assert_falls_back_and_follows_eager(Probe(function), "gives other values")


def test_selective_checkpointing_falls_back():
    assert_falls_back_and_follows_eager(Probe(selective), "dispatch mode")


def test_a_checkpoint_that_draws_afresh_is_refused():
    model = Probe(lambda m, x: checkpoint(F.dropout, m.a(x), preserve_rng_state=False))
    with pytest.raises(UnsupportedError, match="gives other values"):
        Trainer(model, optimizer=sgd(model.parameters()), strict=True, verify=False)(batch())


def rounding():
    return saved_tensors_hooks(lambda x: x.detach().round(), lambda x: x)


class RoundingProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result.round() if op is torch.ops.aten.addmm.default else result


class DoublingLayers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (
            function(*args, **kwargs or {}) * 2 if function is F.linear else function(*args, **kwargs or {})
        )


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        (rounding, "saved-tensor hooks"),
        (save_on_cpu, "saved-tensor hooks"),
        (RoundingProducts, "RoundingProducts"),
        (DoublingLayers, "DoublingLayers"),
        (lambda: torch.autograd.set_detect_anomaly(True), "anomaly"),
    ],
)
def test_contexts_around_the_call_fall_back(context, cause):
    assert_falls_back_and_follows_eager(Probe(lambda m, x: m.b(m.a(x))), cause, context)


@pytest.mark.parametrize(
    ("context", "cause"),
    [(rounding, "saved-tensor hooks|other values"), (RoundingProducts, "RoundingProducts")],
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_contexts_inside_the_objective_fall_back(context, cause, checkpointed):
    def function(m, x):
        h = m.a(x)
        with context():
            return checkpoint(m.b, h) if checkpointed else m.b(h)

    assert_falls_back_and_follows_eager(Probe(function), cause)


@pytest.mark.parametrize("context", [rounding, RoundingProducts, DoublingLayers])
def test_contexts_that_are_entered_after_compiling_fall_back(context):
    pair = Twins(Probe(lambda m, x: m.b(m.a(x))), engine="reference", strict=False).train(batch(), steps=2)
    with pytest.warns(FallbackWarning), context():
        pair.train(batch(), steps=2)
    pair.train(batch(), steps=1)


def test_a_default_device_and_a_function_mode_in_the_objective_compile():
    def function(m, x):
        with DoublingLayers():
            return m.b(m.a(x))

    with torch.device("cpu"):
        Twins(Probe(function), engine="reference").train(batch(), steps=2)


def hook_on_a_saved_tensor(m, x):
    y = m.a(x).sin()
    y.grad_fn._raw_saved_self.register_hooks(lambda x: x.detach().round(), lambda x: x)
    return y


def hook_on_an_older_node(m, x):
    y = m.a(x).sin().cos()
    y.grad_fn.next_functions[0][0].register_prehook(lambda gradients: (gradients[0] * 2,))
    return y


def test_a_hook_on_a_saved_tensor_falls_back():
    assert_falls_back_and_follows_eager(Probe(hook_on_a_saved_tensor), "hook")


def test_a_hook_on_an_autograd_node_compiles():
    Twins(Probe(hook_on_an_older_node), engine="reference").train(batch(), steps=2)


def test_a_hook_on_a_weights_own_node_is_refused():
    model = Probe(lambda m, x: m.a(x))
    node = torch.autograd.graph.get_gradient_edge(model.a.weight).node
    node.register_prehook(lambda gradients: (gradients[0] * 2,))
    with pytest.raises(UnsupportedError, match="AccumulateGrad has a backward hook"):
        Trainer(model, optimizer=sgd(model.parameters()), strict=True, verify=False)(batch())


class Three(torch.autograd.Function):
    """Its backward can tell what it is given for each result."""

    @staticmethod
    def forward(ctx, x, materialize):
        ctx.set_materialize_grads(materialize)
        signs, positions = x.sign(), x.argmax(0)
        ctx.mark_non_differentiable(signs)
        return x * 2, x * 3, signs, positions

    @staticmethod
    def backward(ctx, *cotangents):
        parts = [0.5 + i if g is None else g + g.numel() for i, g in enumerate(cotangents)]
        return sum(parts), None


@pytest.mark.parametrize("materialize", [False, True])
def test_unused_results_of_a_function(materialize):
    def function(m, x):
        first, _, signs, _ = Three.apply(m.a(x), materialize)
        return first * signs + Reversal.apply(Three.apply(m.b(x), materialize)[1], 2)

    Twins(Probe(function), engine="reference").train(batch(), steps=2)


FORKING = """
import os, torch, nnf_trainer
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softplus())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trainer = nnf_trainer.Trainer(model, torch.nn.MSELoss(), optimizer=optimizer, engine="reference", strict=True)
trainer(torch.ones(2), torch.ones(2))
if os.fork() == 0:
    x = torch.ones((), requires_grad=True)
    (x * 3).backward()
    print(x.grad.item(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, any backward() starts autograd's threads")
def test_a_child_that_is_forked_after_a_trace_can_differentiate():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=300)
    assert done.stdout == "3.0\n", done.stderr
