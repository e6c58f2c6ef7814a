"""What the exporter refuses, and the checks that it adds."""

import pytest
import torch
import torch.nn.functional as F
from exporting import (
    Probe,
    batch,
    export_module,
    interpret,
)
from torch import distributions
from torch.utils.checkpoint import checkpoint

from nnf_trainer.errors import UnsupportedError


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


def with_a_write_to_a_chosen_repetition(m, x):
    y = m.a(x)
    y.expand(2, 3, 4)[x.argmax() % 2].mul_(2)
    return y + 1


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
        (lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True) * 2, "use_reentrant=False"),
        (lambda m, x: F.embedding(x.long().abs(), m.a.weight * 2, sparse=True), "sparse gradients"),
        (with_a_write_to_a_chosen_repetition, "after a write"),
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
    with pytest.raises(UnsupportedError, match=rf"{cause}.*test_export_refusals\.py:\d+"):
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
