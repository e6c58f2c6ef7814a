"""What backend="nnf" leaves to eager PyTorch, and what it says."""

import pytest
import torch
import torch.nn.functional as F
from compiled_twins import assert_alike, compiled, specializations, train_once, weighted_sum  # noqa: F401
from torch.utils.checkpoint import checkpoint

from nnf_trainer import FallbackWarning, UnsupportedError
from nnf_trainer.dynamo import backend
from nnf_trainer.graph import derivatives


def variable(*shape):
    return torch.randn(shape, requires_grad=True)


def wave(x, w):
    return (x * w).sin().cos()


def thrice(call, *args):
    return [train_once(call, *args) for _ in range(3)]


def assert_falls_back(cause, function, *args, job=thrice):
    with pytest.warns(FallbackWarning, match=cause) as caught:
        assert_alike(function, *args, job=job, strict=False)
    (warning,) = [x for x in caught if x.category is FallbackWarning]
    return str(warning.message)


def test_the_warning_names_the_users_line():
    def function(x):
        y = x.sin()
        return torch.view_as_complex(y).exp()

    message = assert_falls_back("complex", function, variable(5, 2), job=lambda f, x: f(x))
    assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in message


def test_a_cause_names_its_own_line():
    def function(x):
        y = x.sin()
        return y[y > 0].cos().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        message = assert_falls_back("depends on a tensor's values", function, variable(5, 2))
    assert f"{__file__}:{function.__code__.co_firstlineno + 2}" in message


def test_a_wrong_gradient_is_never_used(monkeypatch):
    monkeypatch.setitem(derivatives.RULES, "sin", lambda g, y, x: (g * y,))
    assert_falls_back("differs from eager PyTorch in argument_", wave, variable(7, 5), variable(5))
    with pytest.raises(UnsupportedError, match="differs from eager PyTorch"):
        compiled(wave)(variable(7, 5), variable(5))


def test_a_first_call_that_cannot_tell_does_not_settle_it(monkeypatch):
    def job(call, x, w):
        call(x * torch.nan, w)
        return thrice(call, x, w)

    monkeypatch.setitem(derivatives.RULES, "sin", lambda g, y, x: (g * y,))
    assert_falls_back("differs", wave, torch.randn(7, 5), variable(5), job=job)


def test_a_wrong_gradient_of_a_result_that_seemed_unused_is_never_used(monkeypatch):
    monkeypatch.setitem(derivatives.RULES, "sin", lambda g, y, x: (g * y,))
    assert_falls_back("differs", lambda x, w: ((x * w).sum(), wave(x, w)), variable(7, 5), variable(5))


def penalized(call, x, w):
    """A gradient penalty, on an input that derives from the weight."""
    x = x * w
    (slope,) = torch.autograd.grad(call(x, w).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def test_double_backward_is_right():
    def job(*args):
        return [penalized(*args) for _ in range(2)]

    assert_falls_back("create_graph=True", wave, variable(7, 5), variable(5), job=job)


def test_double_backward_sees_the_draws_and_buffers_of_the_forward_pass():
    x, count = variable(65, 7), torch.tensor(1.0)
    y = compiled(lambda x: F.dropout(x**3 * count.add_(1).clone(), 0.5), strict=False)(x)
    with pytest.warns(FallbackWarning, match="create_graph=True"):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.sum().backward()
    torch.testing.assert_close(x.grad, (y != 0) * 24 * x)
    assert count == 2


@pytest.mark.parametrize("through_data", [False, True])
def test_double_backward_after_an_argument_has_changed_is_an_error(through_data):
    x, w = torch.randn(7, 5), variable(5)
    y = compiled(lambda x, w: wave(x + 1, w), strict=False)(x, w)
    (x.data if through_data else x).zero_()
    with pytest.warns(FallbackWarning), pytest.raises(UnsupportedError, match="changed in place"):
        torch.autograd.grad(y.sum(), w, create_graph=True)


def test_a_write_to_an_argument_that_another_shares(specializations):
    def job(call, x):
        return call(x[:4], x[4:8]), call(x[:4], x[2:6])

    assert_falls_back("shares memory", lambda a, b: a.add_(1).sum() * b.sin(), torch.randn(8), job=job)
    assert [x.runs for x in specializations] == [1]


def test_a_piece_that_leaves_grad_mode_changed():
    def function(x):
        y = x.sin().cos()
        torch.set_grad_enabled(False)
        return y

    def job(call, x):
        with torch.enable_grad():
            return call(x), x * 2

    assert_falls_back("global setting", function, variable(5), job=job)


def test_bad_input_raises_eagers_error_and_spoils_nothing(specializations):
    call, table = compiled(lambda table, rows: F.embedding(rows, table).sin().cos()), variable(4, 3)
    for _ in range(2):  # before it is compiled, and after
        with pytest.raises(IndexError):
            call(table, torch.tensor([0, 4]))
        call(table, torch.tensor([0, 3]))
    assert len(specializations) == 1


def test_sizes_that_never_come_back_are_not_compiled(specializations):
    call, w = compiled(lambda x, w: wave(x, w).median(0).values, strict=False), variable(5)
    with pytest.warns(FallbackWarning, match="not paying.*median"):
        for rows in range(2, 100):
            train_once(call, torch.randn(rows, 5), w)
    assert len(specializations) == 2  # the first size, and the one with which a range was tried


def test_a_size_that_comes_back_is_compiled_within_the_budget(specializations):
    call, w = compiled(wave, strict=False, dynamic=True), variable(5)
    with torch.no_grad():
        for step in range(30):
            call(torch.randn(7 + step % 2, 5), w)
        assert len(specializations) == 1
        for _ in range(5000):
            call(torch.randn(8, 5), w)
    assert len(specializations) == 2 and specializations[1].runs > 1000


@pytest.mark.slow
def test_a_checkpoint_around_a_piece_recomputes_what_it_first_ran(specializations):
    def job(call, w):
        for rows in (7, 8, 9, 10, 10):
            x = torch.linspace(0, 1, rows * 5).view(rows, 5) * w
            for _ in range(4):
                x = checkpoint(call, x, w, use_reentrant=False)
            weighted_sum(x).backward()

    assert_alike(wave, variable(5), job=job, strict=False, dynamic=True)
    assert len(specializations) == 3


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"options": {"kernel_fusion": 1}}, "did you mean 'kernel_fusion_level'"),
        ({"options": {"autodiff": False}}, "autodiff is for a Trainer"),
        ({"options": {"strict": "yes"}}, "strict must be True or False"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_options(arguments, complaint):
    with pytest.raises(Exception, match=complaint):
        torch.compile(wave, backend=backend, **arguments)(variable(5), variable(5))


def test_options_are_codegen_flags(specializations):
    x, w = torch.randn(7, 5), torch.randn(5)
    for level in (0, 3):
        call = torch.compile(wave, backend=backend, options={"kernel_fusion_level": level})
        torch.testing.assert_close(call(x, w), wave(x, w))
    assert [len(x.programs._forward.executable.program.steps) > 1 for x in specializations] == [True, False]
