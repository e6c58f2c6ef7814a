"""Eager's semantics behind backend="nnf": saved values, hooks, several passes, strides and recomputations."""

import gc
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled_twins import assert_alike, compiled, specializations, train_once, weighted_sum  # noqa: F401
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from nnf_trainer import FallbackWarning
from nnf_trainer.dynamo import dispatching
from nnf_trainer.jit.dispatcher import Dispatcher

slow = pytest.mark.slow


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


# Saved values


def many_uses(x, queue, codebook, scale, bias, matrix, both):
    codes = torch.cdist(x, codebook).argmin(1)
    terms = [
        (x @ queue.clone().detach()).logsumexp(1),
        (x - codebook[codes]).square(),
        (x * scale + bias).sin(),
        F.linear(x, matrix).tanh(),
        (x @ both + x.cos() @ both.t().contiguous()).sin(),
        (x.sin() @ (both * 1)).cos(),
        F.layer_norm(x, (4,), scale, bias).sin(),
    ]
    return sum(term.sum() for term in terms)


def write_through_data(tensor):
    tensor.data.mul_(-2)


def replace_data(tensor):
    tensor.data = tensor.data * -2


def test_a_change_before_the_backward_pass_shows_only_where_it_does_in_eager():
    def job(call, *args):
        gradients = []
        for change in (write_through_data, replace_data):
            for tensor in args[1:]:
                loss = call(*args)
                change(tensor)
                gradients += torch.autograd.grad(loss, [x for x in args if x.requires_grad])
                tensor.data.div_(-2)
        return gradients

    weights = [weight(6, 4), weight(4), weight(4), weight(4, 4), weight(4, 4)]
    assert_alike(many_uses, weight(3, 4), torch.randn(4, 8), *weights, job=job, atol=1e-4)


def labelled(x, w, labels, mean, variance, targets):
    hidden = F.batch_norm(x @ w, mean, variance).tanh()
    loss = F.cross_entropy(hidden * 3, labels) + F.mse_loss(x @ w, targets)
    return loss, hidden, (x @ w).softmax(1)


def arguments_of_labelled():
    statistics = torch.randn(4), torch.rand(4) + 1
    return weight(5, 3), weight(3, 4), torch.tensor([0, 3, 1, 1, 2]), *statistics, torch.randn(5, 4)


OVERWRITTEN = {"labels": 2, "mean": 3, "variance": 4, "targets": 5, "hidden": 7, "probabilities": 8}


@pytest.mark.parametrize("position", OVERWRITTEN.values(), ids=OVERWRITTEN)
def test_overwritten_labels_statistics_and_results_raise_as_in_eager(position):
    for call in (labelled, compiled(labelled)):
        args = arguments_of_labelled()
        results = call(*args)
        loss = weighted_sum(results)
        with torch.no_grad():
            (*args, *results)[position].fill_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("position", OVERWRITTEN.values(), ids=OVERWRITTEN)
def test_a_hidden_write_to_them_gives_eagers_gradient(position):
    def job(call, *args):
        results = call(*args)
        loss = weighted_sum(results)
        (*args, *results)[position].data.fill_(2)
        loss.backward()

    with pytest.warns(FallbackWarning, match="overwritten before the backward pass"):
        assert_alike(labelled, *arguments_of_labelled(), job=job, strict=False)


def test_a_buffer_that_the_next_call_writes_again():
    def function(x, codebook):
        codebook.data.mul_(0.5).add_(1)
        return (x @ codebook).sin().sum()

    def job(call, x, codebook):
        (call(x, codebook) + call(x * 2, codebook)).backward()

    with pytest.warns(FallbackWarning, match="overwritten before the backward pass"):
        assert_alike(function, weight(3, 4), torch.randn(4, 5), job=job, strict=False)


def test_what_only_another_loss_saved_may_be_overwritten():
    def job(call, *args):
        loss, _, probabilities = call(*args)
        probabilities.detach().zero_()
        loss.backward()

    assert_alike(labelled, *arguments_of_labelled(), job=job)


def test_what_eager_does_not_save_may_be_written_in_place():
    def function(x, queue, table, bias):
        return (x @ (queue * 1) + bias).sin().sum() + (x * table[torch.tensor([0, 2, 2])]).cos().sum()

    def job(call, x, *others):
        loss = call(x, *others)
        with torch.no_grad():
            for tensor in others:
                tensor.zero_()
        loss.backward()

    assert_alike(function, weight(3, 4), torch.randn(4, 8), weight(5, 4), weight(8), job=job)


def test_a_saved_argument_of_another_shape_is_an_error():
    x, w = weight(7, 5), weight(5)
    y = compiled(lambda x, w: (x * w).sin())(x, w)
    w.data = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"saved for the backward pass as torch.float32 \[5\]"):
        y.sum().backward()


@slow
def test_weights_are_not_copied():
    model, saved = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 65), nn.GELU(), nn.Linear(65, 64)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(model)(x := weight(3, 64))
    addresses = {tensor.data_ptr() for tensor in (x, *model.parameters())}
    assert sum(x.numel() for x in saved if x.data_ptr() not in addresses) < 4 * 3 * 65


# Results from which others are computed


def scored(x, w, v):
    features = (x @ w).tanh().t()
    return features, (features * features * v).sum() + (x @ w).sum()


def watch_by_hook(features, score, seen):
    features.register_hook(lambda g: seen.append(g) or g * (g > 0))
    score.backward()


def watch_by_retaining(features, score, seen):
    features.retain_grad()
    (score + features.sum()).backward()
    seen.append(features.grad)


def watch_by_node(features, score, seen):
    features.grad_fn.register_prehook(seen.extend)
    score.backward()


def watch_by_grad(features, score, seen):
    seen += torch.autograd.grad(score, features)
    features.backward(seen[-1])


def test_a_result_gets_the_gradient_that_flows_through_it(specializations):
    def job(call, *args):
        seen = []
        for watch in (watch_by_hook, watch_by_retaining, watch_by_node, watch_by_grad):
            watch(*call(*args), seen)
        features, score = call(*args)
        features.register_hook(seen.append)
        del features
        return seen, score.backward(), torch.autograd.grad(call(*args)[1], args[1:])

    assert_alike(scored, torch.randn(3, 4), weight(4, 5), weight(3), job=job)
    assert [x.runs for x in specializations] == [6]


def test_one_program_serves_results_that_nobody_watches(specializations):
    features, score = compiled(scored)(torch.randn(3, 4), weight(4, 5), weight(3))
    score.backward()
    assert len(specializations[0]._backwards) == 1 and features.grad_fn is not None


def test_a_view_or_a_written_argument_gets_its_gradient_from_eager_pytorch():
    def function(x, w):
        x.mul_(w)
        h = x.sin()
        part, column = h[:, :2], w[1:]
        return h, part, part[0], column, (part.exp().sum() * h).sum() * column.sum()

    def job(call, x, w):
        x = x * 1
        *results, score = call(x, w)
        for result in (x, *results):
            result.retain_grad()
        (score + results[2].sum()).backward()
        return [result.grad for result in (x, *results)]

    with pytest.warns(FallbackWarning, match="a result from which another is computed"):
        assert_alike(function, weight(3, 4), weight(4), job=job, strict=False)


# Several backward passes


def test_independent_losses_are_differentiated_and_stepped_in_turn():
    def job(call, x, a, b):
        actor, critic = call(x * 1, a, b * 2)
        seen = []
        for tensor in (critic, b):
            tensor.register_hook(seen.append)
        actor.backward()
        assert not seen
        with torch.no_grad():
            a -= a.grad
        critic.backward()
        with pytest.raises(RuntimeError, match="second time"):
            actor.backward()
        return seen

    losses = lambda x, a, b: ((x * a * a).sin().sum(), (x * b).cos().sum())  # noqa: E731
    assert_alike(losses, torch.randn(4), weight(4), weight(4), job=job)


def test_a_result_for_which_eager_saves_nothing_allows_another_pass():
    def job(call, *args):
        y = call(*args)
        for _ in range(2):
            y.backward(torch.ones_like(y))

    assert_alike(lambda x, w: (x + w).t() - x.t(), weight(3, 4), weight(4), job=job)


def two_heads(x, trunk, a, b):
    h = (x @ trunk).tanh()
    return (h @ a).sin().sum(), (h @ b).cos().sum()


@slow
@pytest.mark.parametrize("wrapped", [False, True])
def test_heads_that_share_a_trunk(wrapped):
    def job(call, *args):
        def run():
            return checkpoint(call, *args, use_reentrant=False) if wrapped else call(*args)

        first, second = run()
        first.backward(retain_graph=True)
        if not wrapped:
            with torch.no_grad():
                args[2].add_(1)
        second.backward()
        with pytest.raises(RuntimeError, match=r"second time|inplace"):
            torch.autograd.grad(first, args[1])
        sum(run()).backward()

    assert_alike(two_heads, torch.randn(3, 4), weight(4, 4), weight(4, 2), weight(4, 2), job=job)


def test_a_backward_pass_frees_what_the_other_results_saved():
    call, w, v = compiled(scored), weight(4, 5), weight(3)
    call(torch.randn(3, 4), w, v)
    gc.collect()
    x = torch.randn(3, 4)
    results, memory = call(x, w, v), weakref.ref(x.untyped_storage())
    del x
    assert memory() is not None
    results[1].backward()
    assert memory() is None


def random_piece(seed):
    """Values that are each computed from two earlier ones, of which some are returned."""
    choose = random.Random(seed)
    plan = [(choose.randrange(n), choose.randrange(n), choose.randrange(4)) for n in range(3, 10)]
    returned = choose.sample(range(3, 10), 3)

    def function(*weights):
        values = list(weights)
        for i, j, kind in plan:
            a, b = values[i], values[j]
            values.append([a * b, (a + b).tanh(), (a @ b).sin(), a.t() - b.detach()][kind])
        return [values[i] for i in returned]

    def job(call, *weights):
        choose, seen = random.Random(seed), {}
        results = call(*weights)
        for i, tensor in enumerate([*results, *weights]):
            if choose.random() < 0.6:
                tensor.register_hook(lambda g, i=i: seen.setdefault(i, []).append(g) or g * 0.5)
        for last in (False, True):
            weighted_sum(choose.sample(results, choose.randint(1, 2))).backward(retain_graph=not last)
        return [seen[i] for i in sorted(seen)]

    return function, job


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 30))])
def test_random_pieces_with_random_hooks(seed):
    function, job = random_piece(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*a result from which another", FallbackWarning)
        assert_alike(function, weight(3, 3), weight(3, 3), weight(3, 3), job=job, strict=False, atol=1e-4)


# Transforms


def wave(x, w):
    return (x * w).sin().cos()


def with_tangent(call, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones_like(x)), w)).tangent


def with_tangent_of_cotangent(call, x, w):
    with forward_ad.dual_level():
        cotangent = forward_ad.make_dual(torch.ones_like(x), x.detach())
        return forward_ad.unpack_dual(torch.autograd.grad(call(x, w), w, cotangent)[0]).tangent


def with_batched_cotangents(call, x, w):
    return torch.autograd.grad(call(x, w), w, torch.stack([x, x * x]).detach(), is_grads_batched=True)


@pytest.mark.parametrize("transformed", [with_tangent, with_tangent_of_cotangent, with_batched_cotangents])
def test_forward_mode_and_vmap_are_left_to_eager_pytorch(transformed):
    def job(call, x, w):
        """Dynamo compiles nothing for a dual tensor, but its guards let one into what it has compiled."""
        return call(x, w), transformed(call, x, w)

    with pytest.warns(FallbackWarning, match="forward.mode"):
        assert_alike(wave, torch.randn(7, 5), weight(5), job=job, strict=False)


# Strides and aliases


def test_a_lone_result_has_eagers_strides():
    def function(x, w):
        ys = [(x * w + i).sin() for i in range(5)]
        narrow = ys[4][:, :1].clone(memory_format=torch.contiguous_format).t()
        return ys[0][:, 0], ys[1][::2, 1:3].t(), ys[2].sum(0).expand(3, -1), ys[3].unfold(1, 3, 1), narrow

    def job(call, *args):
        results = call(*args)
        for result in results:
            result.contiguous().mul_(2)
        results[2][0].add_(1)
        weighted_sum(results).backward()
        return results

    ours, expected = assert_alike(function, weight(7, 4), weight(4), job=job)
    assert [x.stride() for x in ours] == [x.stride() for x in expected]


def test_an_item_of_a_written_argument_is_read_after_the_write():
    def function(counts, first, x):
        y = x.sin()
        counts.add_(1)
        return (y * first.item()).cos() * counts.mul_(2)

    def job(call, counts, x):
        return [train_once(call, counts, counts[0], x) for _ in range(2)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_alike(function, torch.ones(5), weight(5), job=job)


# Recomputations


def dropped(x):
    return F.dropout(x.sin(), 0.5) * x


def replayed(call, x):
    """As gradient caching does: once with no history, and later again with the same draws."""
    state = torch.get_rng_state()
    with torch.no_grad():
        first = call(x)
    torch.set_rng_state(state)
    again = call(x)
    assert torch.equal(first != 0, again != 0)
    return again


RECOMPUTATIONS = {
    "reentrant": lambda call, x: checkpoint(call, x, use_reentrant=True),
    "hooks": lambda call, x: checkpoint(call, x, use_reentrant=False),
    "replayed": replayed,
}


@pytest.mark.parametrize("way", ["reentrant", *(pytest.param(x, marks=slow) for x in ("hooks", "replayed"))])
def test_a_recomputation_takes_the_route_of_the_first_pass(way, monkeypatch, specializations):
    """The budget changes its mind at random, and Dynamo goes over to changing sizes between two passes."""
    choose = random.Random(0)
    monkeypatch.setattr(Dispatcher, "_will_pay", lambda *_: choose.random() < 0.4)
    monkeypatch.setattr(dispatching, "_MOST_UNDER_HOOKS", 1)
    call = compiled(dropped, strict=False)
    for _ in range(4):
        xs = [weight(rows, 7) for rows in (5, 6, 9)]
        ys = [RECOMPUTATIONS[way](call, x) for x in xs]
        sum(y.sum() for y in ys).backward()
        for x, y in zip(xs, ys):
            torch.testing.assert_close(x.grad, 2 * (y != 0) * (x.sin() + x * x.cos()))
    assert len(specializations) > 1


def test_a_recomputation_that_cannot_be_compiled_repeats_the_draws(monkeypatch):
    def refusing(*arguments):
        raise dispatching.UnsupportedError("no")

    x = weight(9, 7)
    y = checkpoint(compiled(dropped, strict=False), x, use_reentrant=True)
    monkeypatch.setattr(dispatching, "CompiledPiece", refusing)
    with pytest.warns(FallbackWarning):
        y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * (y != 0) * (x.sin() + x * x.cos()))
