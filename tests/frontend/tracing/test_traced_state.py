"""Whole steps whose objective rebinds `.data`, depends on strides or updates statistics, beside eager."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from exporting import Probe, assert_exports_faithfully, batch, cases, export_module
from helpers import Twins, compilations, sgd
from torch import nn

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError


def twins(function, **options):
    return Twins(Probe(function), engine="reference", **options)


def clamp_a_weight(m, x):
    m.a.weight.data = m.a.weight.data.clamp(max=0.1)
    return m.a(x)


def keep_older_views(m, x):
    row, old = m.state[0], m.state.data
    m.state.data = m.state.data * 0.5 + 1
    old.add_(3)
    return m.a(x) * row + m.state


def rebind_after_a_view_was_saved(m, x):
    y = m.b(m.a(x))
    m.b.weight.data = m.b.weight.data * 0.5
    return y + m.b(x)


def swap_two_weights(m, x):
    m.a.weight.data, m.b.weight.data = m.b.weight.data, m.a.weight.data
    return m.b(m.a(x).tanh())


def borrow_and_restore(m, x):
    own, m.b.weight.data = m.b.weight.data, m.a.weight.data.sign()
    y = m.b(m.a(x))
    m.b.weight.data = own
    return y


def write_through_the_new_data(m, x):
    fresh = x * 2
    m.state.data = fresh
    fresh.add_(1)
    m.state[0] = 5
    return m.a(fresh.clone())


def rebind_an_activation(m, x):
    y = m.a(x) * 1
    old = y.detach()
    y.data = y.data.round()
    return y * y + old


def rebind_with_other_strides(m, x):
    m.a.weight.data = (m.a.weight.data * 0.9).T
    return x @ m.a.weight.reshape(4, 4) + m.a.weight.reshape(-1)[:4]


def rebind_to_parts_of_one_tensor(m, x):
    m.a.bias.data, m.b.bias.data = (x.flatten()[:8] * 2).chunk(2)
    return m.b(m.a(x))


def named(*functions):
    return cases({function.__name__: function for function in functions})


@named(
    *(clamp_a_weight, keep_older_views, rebind_after_a_view_was_saved, swap_two_weights, borrow_and_restore),
    *(write_through_the_new_data, rebind_an_activation, rebind_to_parts_of_one_tensor),
)
@pytest.mark.parametrize("verify", [False, True])
def test_assigning_data_rebinds(function, verify):
    twins(function, verify=verify).train(batch())


def test_data_may_have_other_strides():
    twins(rebind_with_other_strides, verify=True).train(batch())


def test_swapped_weights_in_native_code():
    Twins(Probe(swap_two_weights), verify=False).train(batch())


def test_rebound_inputs_are_listed():
    assert export_module(Probe(clamp_a_weight), batch()).rebound == ["a.weight"]
    assert export_module(Probe(borrow_and_restore), batch()).updates == {}


@pytest.mark.parametrize("seed", range(20))
def test_random_rebindings_and_writes(seed):
    def program(m, x):
        rng = random.Random(seed)
        holders = [m.state, m.a.weight, x * 1]
        pool = [*holders]
        for _ in range(10):
            y = rng.choice(pool)
            match rng.randrange(4):
                case 0:
                    pool.append(rng.choice([y.data, y.detach()[..., 1:], y.data.flatten()]))
                case 1:
                    y.data.mul_(0.5).add_(rng.choice(pool).detach().mean())
                case 2:
                    holder = rng.choice(holders)
                    holder.data = holder.data.sin() + y.detach().mean()
                case 3:
                    holders[0].data, holders[2].data = holders[2].data, holders[0].data
        return torch.cat([y.flatten() * 1 for y in pool])

    assert_exports_faithfully(Probe(program), batch())


def tie_two_weights(m, x):
    m.b.weight.data = m.a.weight.data
    return m.b(m.a(x))


def keep_the_batch(m, x):
    m.state.data = x
    return m.a(x)


def rebind_the_batch(m, x):
    x.data = x.data * 2
    return m.a(x)


def rebind_a_saved_weight(m, x):
    y = m.a(x) * m.b.bias
    m.b.bias.data = m.b.bias.data * 2
    return y


def rebind_a_saved_activation(m, x):
    h = m.a(x)
    y = h.sin()
    h.data = h.data * 2
    return y


def write_after_other_strides(m, x):
    m.a.weight.data = (m.a.weight.data * 1).T
    m.a.weight.data.flatten().zero_()
    return m.a(x)


def read_by_other_strides(m, x):
    y = m.a(x) + m.a.weight.as_strided((4,), (1,))
    m.b.weight.data = (m.b.weight.data * 1).T
    return y + m.b.weight.as_strided((4,), (1,))


def write_through_an_expanded_buffer(m, x):
    m.state.expand(2, 3, 4)[x.argmax() % 2].mul_(2)
    return m.a(x)


def norm_in_eval_and_then_in_training(m, x):
    statistics = m.state[0], m.state[1].abs_()
    return F.batch_norm(m.a(x), *statistics) + F.batch_norm(m.b(x), *statistics, training=True)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (tie_two_weights, "b.weight.data is replaced by memory that a weight"),
        (keep_the_batch, "state.data is replaced by memory that .* the batch"),
        (rebind_the_batch, "tensor of the batch is replaced"),
        (rebind_a_saved_weight, "replaced after it was saved"),
        (rebind_a_saved_activation, "replaced after it was saved"),
        (write_after_other_strides, "other strides"),
        (read_by_other_strides, "other strides"),
        (write_through_an_expanded_buffer, "view whose place only the running step knows"),
        (norm_in_eval_and_then_in_training, "overwritten after it was saved"),
    ],
)
def test_what_a_step_cannot_repeat_falls_back(function, cause):
    pair = twins(function, strict=False, verify=False)
    with pytest.warns(match=cause):
        for _ in range(2):
            torch.testing.assert_close(pair.trainer(batch()), pair.eager_step(batch()).detach())
    pair.assert_same_state()


@pytest.mark.parametrize("use_the_row", [False, True])
def test_rebinding_a_tensor_that_another_views_is_refused(use_the_row):
    def function(m, x):
        m.state.data = m.state.data + 1
        return m.a(x) * (m.row if use_the_row else 1)

    module = Probe(function)
    module.register_buffer("row", module.state[1])
    with pytest.raises(UnsupportedError, match="shares its memory"):
        export_module(module, batch())


class TwoModes(nn.Module):
    def __init__(self, *modes):
        super().__init__()
        self.linear, self.norm, self.modes = nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.5), modes

    def forward(self, x):
        x = x.clone().requires_grad_()
        loss = 0
        for training in self.modes:
            y = self.norm.train(training)(self.linear(x)).sin()
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            loss = loss + y.square().sum() + slope.square().sum()
        return loss


@pytest.mark.parametrize("modes", [(True, True), (True, False)])
def test_statistics_that_are_updated_before_eval_mode_reads_them_compile(modes):
    model = TwoModes(*modes)
    model.norm.train(modes[-1])
    Twins(model, engine="reference", rtol=1e-3, atol=1e-4).train(batch(), steps=2)


def halve_if_a_view(m, x):
    x.flatten().div_(2)
    return m.a(x) * (2 if x.is_contiguous() else 3)


LAYOUTS = [batch, lambda: batch().T.contiguous().T, lambda: torch.cat([batch(), batch()], 1)[:, :4]]


@pytest.mark.parametrize("layouts", [LAYOUTS, LAYOUTS[::-1]], ids=["view_first", "copy_first"])
def test_a_batchs_strides_decide_what_is_a_copy(layouts):
    pair = twins(halve_if_a_view, verify=False)
    for layout in layouts * 2:
        ours, theirs = layout(), layout()
        torch.testing.assert_close(pair.trainer(ours), pair.eager_step(theirs).detach())
        torch.testing.assert_close(ours, theirs)
    assert compilations(pair.trainer) == 2  # the two layouts that are copied share a program


def test_strides_that_cannot_matter_cost_no_compilation():
    pair = twins(lambda m, x: m.b(m.a(x.flatten().view(3, 4)).relu_()))
    for layout in [*LAYOUTS[::-1], lambda: batch()[0].expand(3, 4)]:
        pair.step(layout())
    assert compilations(pair.trainer) == 1


def test_a_write_to_an_expanded_batch_is_refused():
    model = Probe(lambda m, x: m.a(x[0].zero_() + x))
    trainer = Trainer(model, optimizer=sgd(model.parameters()), strict=True)
    with pytest.raises(UnsupportedError, match="elements share memory"):
        trainer(batch()[0].expand(3, 4))


def test_whoever_holds_the_old_data_keeps_the_old_numbers():
    pair, kept = twins(clamp_a_weight), []
    for step in range(5):
        if step % 2 == 0:
            kept.append(pair.both(lambda model, _: model.a.weight.detach()))
        pair.step(batch())
    for ours, theirs in kept:
        torch.testing.assert_close(ours, theirs)
    assert compilations(pair.trainer) == 1


def test_a_batch_tensor_that_is_reshaped_in_place_is_refused():
    with pytest.raises(UnsupportedError, match="shape or strides of a tensor of the batch"):
        twins(lambda m, x: m.a(x.squeeze_())).trainer(batch()[None])


def test_a_branch_on_values_that_were_made_up_gives_no_warning():
    def function(m, x):
        if x.isnan().numpy().any():
            warnings.warn("there is a NaN", stacklevel=1)
        return m.a(x)

    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        twins(function, strict=False).train(batch())
        assert warnings.filters == filters
    assert [warning.category for warning in caught] == [FallbackWarning]


def test_anomaly_detection_is_followed_when_it_begins_and_ends():
    pair = twins(lambda m, x: m.a(x)).train(batch())
    with torch.autograd.set_detect_anomaly(True), pytest.raises(UnsupportedError, match="anomaly"):
        pair.trainer(batch())
    pair.train(batch())
