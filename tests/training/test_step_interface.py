"""`nnf_trainer.compile` as users call it: decorators, fallbacks, errors and the result's own methods."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, mlp, sgd
from step_twins import StepTwins, assert_alike, observed, world
from torch import nn

import nnf_trainer
from nnf_trainer import FallbackWarning, UnsupportedError
from nnf_trainer.graph import autodiff
from nnf_trainer.jit import budget


def descend(w, loss):
    w.optimizer.zero_grad()
    loss.backward()
    w.optimizer.step()
    return loss


def plain(w):
    return lambda x, y: descend(w, F.cross_entropy(w.model(x), y))


class Learner:
    def __init__(self):
        self.model = mlp()
        self.optimizer = sgd(self.model.parameters())

    @nnf_trainer.compile(strict=True)
    def step(self, x, *, labels):
        """Takes one step."""
        return descend(self, F.cross_entropy(self.model(x), labels))


def test_each_object_and_each_copy_has_a_compiled_method_of_its_own():
    first, (x, y) = Learner(), labelled()
    twin = copy.deepcopy(first)
    for _ in range(3):
        loss, expected = first.step(x, labels=y), Learner.step.__wrapped__(twin, x, labels=y)
        torch.testing.assert_close(loss, expected)
        assert not loss.requires_grad
    before = copy.deepcopy(first.model.state_dict())
    for other in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        losses = [other.step(x, labels=y) for _ in range(3)]
        assert losses[2] < losses[1] < losses[0] < loss
    torch.testing.assert_close(first.model.state_dict(), before, rtol=0, atol=0)
    assert first.step.__doc__ == "Takes one step." and len(first.step.explain(x, labels=y).compilations) == 1


def test_check_and_explain_change_nothing_even_before_the_first_call():
    twins, batch = StepTwins(plain), labelled()
    for _ in range(2):
        parity = twins.compiled.check(*batch)
        assert parity.ok and parity.conclusive and "is compiled" in str(twins.compiled.explain(*batch))
        twins.assert_same()
        twins.train(labelled, calls=2)
    twins.compiled.close()
    assert twins.train(labelled, calls=3).runs >= 2


def test_a_compiled_function_inside_another_is_a_part_of_it():
    def build(w):
        inner = nnf_trainer.compile(plain(w), strict=True)
        return lambda x, y: [inner(x, y), inner(-x, y)]

    twins = StepTwins(build).train(labelled, calls=3)
    for optimizer in twins.both(lambda w: w.optimizer):
        optimizer.param_groups[0]["eps"] = 1.0
    assert twins.train(labelled, calls=2).runs == 4


def test_a_module_goes_to_the_back_end():
    model, (x, y) = mlp(), labelled()
    twin = copy.deepcopy(model)
    F.cross_entropy(nnf_trainer.compile(model, strict=True)(x), y).backward()
    F.cross_entropy(twin(x), y).backward()
    assert_alike(observed(model), observed(twin))


def test_what_is_no_plain_function_is_refused():
    with pytest.raises(TypeError, match="a function or a module, not int"):
        nnf_trainer.compile(3)
    with pytest.raises(TypeError, match="generator"):
        nnf_trainer.compile(lambda: (yield))
    with pytest.raises(ValueError, match="training_optimizer"):
        nnf_trainer.compile(print, codegen_flags={"training_optimizer": {"optimizer": "SGD"}})


# Errors


def late_errors(w):
    """Each way to fail comes after an update, and after other effects."""
    w.calls = 0

    def step(x, y, z):
        w.calls += 1
        w.log.append(descend(w, w.model(x).square().mean()).item())
        if x[0, 0] > 100:
            raise KeyError("too large")
        F.cross_entropy(w.model(x), y).backward()
        return torch.linalg.cholesky(z) @ x[:2]

    return step


def test_an_error_leaves_what_eager_leaves_at_any_call():
    (x, y), z = labelled(), torch.eye(2)
    twins = StepTwins(late_errors, engine="native")
    for _ in range(3):  # before anything has run, while a program is verified, and after
        for batch in ((x, y + 3, z), (x, y, -z), (x + 200, y, z), (x, y[:3], z), (x, y, None)):
            twins.fail(*batch)
        twins.call(x, y, z)
    assert twins.runs == 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w, loss: (loss.backward(), loss.backward()),
        lambda w, loss: (loss * torch.ones(2)).backward(),
        lambda w, loss: loss.detach().backward(),
        lambda w, loss: (loss.backward(retain_graph=True), w.optimizer.step(), loss.backward()),
        lambda w, loss: setattr(w.model[0].bias, "grad", torch.ones(2)),
    ],
)
def test_a_misuse_of_autograd_raises_as_in_eager(mistake):
    def build(w):
        def step(x, y, errs):
            descend(w, F.cross_entropy(w.model(x), y))
            if errs:
                mistake(w, F.cross_entropy(w.model(x), y))

        return step

    twins = StepTwins(build).train(lambda: (*labelled(), False), calls=2)
    twins.fail(*labelled(), True)
    assert twins.train(lambda: (*labelled(), False), calls=1).runs == 2


# Fallbacks


def writes_a_file(w):
    file = io.StringIO()

    def step(x, y):
        w.log.append(plain(w)(x, y).item())
        file.write("step")
        w.written = file.getvalue()

    return step


def sparse_table(w):
    w.model = nn.Embedding(9, 3, sparse=True)
    w.optimizer = sgd(w.model.parameters())
    return lambda x, y: descend(w, (w.model(y) * x[:, :3]).sum())


def wider_gradient(w):
    w.model[0].bias.grad_dtype = torch.float64
    return lambda x, y: F.cross_entropy(w.model(x), y).backward()


def moved_gradient(w):
    def step(x, y):
        F.cross_entropy(w.model(x), y).backward()
        w.model[0].bias.grad.data = w.model[0].bias.grad / 2

    return step


def line_search(w):
    w.optimizer = torch.optim.LBFGS(w.model.parameters(), max_iter=2, history_size=2)

    def step(x, y):
        def closure():
            w.optimizer.zero_grad()
            loss = F.cross_entropy(w.model(x), y)
            loss.backward()
            return loss

        return w.optimizer.step(closure)

    return step


@pytest.mark.parametrize("build", [writes_a_file, sparse_table, wider_gradient, moved_gradient, line_search])
def test_a_function_that_cannot_be_compiled_has_each_effect_once(build):
    with pytest.warns(FallbackWarning, match="runs in eager PyTorch"):
        assert StepTwins(build, strict=False, rtol=0, atol=0).train(labelled, calls=12).runs == 0


def test_a_result_that_could_be_differentiated_still_can():
    w, (x, y) = world(), labelled()
    forward = nnf_trainer.compile(lambda x: w.model(x))
    with pytest.warns(FallbackWarning, match=r"nnf_trainer.compile\(module\)"):
        for _ in range(3):
            F.cross_entropy(forward(x), y).backward()
    gradient = torch.autograd.grad(F.cross_entropy(w.model(x), y), w.model[0].bias)[0]
    torch.testing.assert_close(w.model[0].bias.grad, 3 * gradient)
    strict = nnf_trainer.compile(lambda x: w.model(x), strict=True)
    with torch.no_grad():
        torch.testing.assert_close([strict(x), strict(x)], [w.model(x)] * 2)
    with pytest.raises(UnsupportedError, match="could still be differentiated"):
        strict(x), strict(x)


def test_a_gradient_reaches_a_history_from_outside():
    def build(w):
        w.encoder = mlp(5, 5)
        return plain(w)

    twins = StepTwins(build, strict=False)
    with pytest.warns(FallbackWarning, match="history from outside"):
        for x, y in (labelled(), labelled(), labelled()):
            twins.compiled(twins.ours.encoder(x), y), twins.plain(twins.theirs.encoder(x), y)
            twins.assert_same()


def test_a_weight_that_is_also_an_argument_is_one_tensor():
    def build(w):
        def step(x, bias):
            descend(w, (w.model(x) * bias).square().sum())
            return bias.sum().item()

        return step

    twins, x = StepTwins(build, strict=False), labelled()[0]
    with pytest.warns(FallbackWarning):
        for _ in range(3):
            ours, theirs = twins.both(lambda w: w.model[2].bias)
            twins.assert_same(twins.compiled(x, ours), twins.plain(x, theirs))


def test_gradients_that_are_views_of_one_buffer_stay_so():
    def build(w):
        w.flat = torch.zeros(10)

        def step(x, y):
            w.flat.mul_(0.5)
            F.cross_entropy(w.model(x), y).backward()
            return w.flat.sum()

        return step

    def share(w):
        w.model[0].bias.grad, w.model[2].bias.grad = w.flat.split([7, 3])

    twins = StepTwins(build, strict=False).train(labelled, calls=3)
    twins.both(share)
    with pytest.warns(FallbackWarning, match="share memory"):
        twins.train(labelled, calls=3)


def test_a_hook_on_a_weight_that_only_the_step_unfreezes_is_noticed():
    def build(w):
        def step(x, y):
            w.model[0].bias.requires_grad_(True)
            plain(w)(x, y)
            w.model[0].bias.requires_grad_(False)

        return step

    def add_hook(w):
        w.model[0].bias.requires_grad_(True).register_hook(torch.neg)
        w.model[0].bias.requires_grad_(False)

    twins = StepTwins(build).train(labelled, calls=3)
    twins.both(add_hook)
    twins.train(labelled, calls=2)


def test_the_closure_of_a_line_search_compiles():
    def build(w):
        def closure():
            w.optimizer.zero_grad()
            loss = F.cross_entropy(w.model(x), y)
            loss.backward()
            return loss

        w.optimizer = torch.optim.LBFGS(w.model.parameters(), max_iter=4)
        return closure

    x, y = labelled()
    twins = StepTwins(build, rtol=1e-3, atol=1e-4)
    twins.ours.optimizer.step(twins.compiled), twins.theirs.optimizer.step(twins.plain)
    twins.assert_same()
    assert twins.runs == 3


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adamax"])
def test_verification_finds_a_wrong_gradient_that_is_never_stored(name, monkeypatch):
    def build(w):
        w.optimizer = getattr(torch.optim, name)(w.model.parameters(), lr=0.01)

        def step(x, y):
            F.cross_entropy(w.model(x), y).backward()
            w.optimizer.step()
            w.optimizer.zero_grad()

        return step

    def wrong(*arguments, correct=autodiff.gradients):
        first, *others = correct(*arguments)
        return [first * 1.05, *others]

    monkeypatch.setattr(autodiff, "gradients", wrong)
    with pytest.warns(FallbackWarning, match="differs from eager PyTorch"):
        assert StepTwins(build, strict=False, rtol=0, atol=0).train(labelled, calls=3).runs == 0


@pytest.mark.filterwarnings("error::nnf_trainer.FallbackWarning")
def test_a_branch_on_a_counter_is_compiled_once_it_has_come_back_often_enough(monkeypatch):
    def build(w):
        w.calls = 0

        def step(x, y):
            F.cross_entropy(w.model(x), y).backward()
            w.calls += 1
            if w.calls % 4 == 0:
                w.optimizer.step()
                w.optimizer.zero_grad()

        return step

    monkeypatch.setattr(budget, "_MOST_CHANGES_AT_ONCE", 0)  # as for a large model
    monkeypatch.setattr(budget, "EVIDENCE", 0.05)
    twins = StepTwins(build, strict=False).train(labelled, calls=80)
    assert twins.runs + 4 == twins.train(labelled, calls=4).runs and len(twins.compilations) == 2


def test_a_refusal_leaves_sparse_state_as_it_was():
    def build(w):
        step = sparse_table(w)
        w.optimizer = torch.optim.SGD(w.model.parameters(), 0.1, momentum=0.9)
        return step

    twins = StepTwins(build).train(labelled, calls=1)
    with pytest.raises(UnsupportedError, match="sparse"):
        twins.compiled(*labelled())
    twins.assert_same()
