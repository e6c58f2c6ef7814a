"""Fake tensors and symbolic numbers answer as the real ones do, and errors are eager's."""

import contextlib
import json
import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import compilations
from test_trust import trainer_of
from torch import nn

from nnf_trainer import FallbackWarning, Trainer


def serializes(k):
    try:
        return len(json.dumps(k))
    except TypeError:
        return 0


def unwrapped(k):
    try:
        return k.value
    except AttributeError:
        return k


@pytest.mark.parametrize(
    "read",
    [
        lambda k: k if type(k) is float else 1.0,
        lambda k: {float: k}.get(type(k), 1.0),
        lambda k: k * (list(map(type, [k])) == [float]),
        lambda k: type(k)(3) * k * len(type(k).__name__),
        lambda k: k * isinstance(type(k), type) * (type(float) is type),
        lambda k: getattr(k, "value", 2 * k) + hasattr(k, "__index__") + hasattr(k, "number"),
        serializes,
        unwrapped,
    ],
)
def test_a_float_argument_passes_for_a_float(read):
    trainer = trainer_of(read, strict=True)
    assert [trainer(k) for k in (1.0, 2.0, 3.25)] == [read(k) for k in (1.0, 2.0, 3.25)]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: 1 + (type(x) is torch.Tensor) + (type(x + 1) is torch.Tensor),
        lambda x: 1 + (type(x.shape[0]) is int) + (type(x.sum().item()) is float),
        lambda x: float(x.sum()) * (type(float(x.sum())) is float) + 1,
        lambda x: 1 + (x.__class__ is torch.Tensor) + isinstance(x, nn.Parameter),
    ],
)
@pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")
def test_a_tensor_and_its_numbers_have_their_own_types(read):
    trainer = trainer_of(read, verify=False)
    for x in [*(torch.ones(n) for n in (2, 3, 4, 5)), nn.Parameter(torch.ones(2), requires_grad=False)]:
        assert trainer(x) == read(x)


REAL, OPTIONS = torch.ones(1), [1.0]


def with_weight(weight):
    tensor = torch.ones(1)
    tensor.weight = weight
    return tensor


@pytest.mark.parametrize(
    ("read", "usual", "special"),
    [
        (lambda x: 1 + (x is REAL), [torch.ones(1)], [REAL]),
        (lambda x: 1 + (id(x) == id(REAL)), [torch.ones(1)], [REAL]),
        (lambda x, known={REAL}: 1 + (x in known), [torch.ones(1)], [REAL]),
        (lambda x: 1 + (x is OPTIONS), [[1.0]], [OPTIONS]),
        (lambda a, b: 1 + (a is b), [[1.0], [1.0]], [OPTIONS, OPTIONS]),
        (lambda x: getattr(x, "weight", 1), [torch.ones(1)], [with_weight(2)]),
        (lambda x: x.as_strided((2,), (1,), 0).sum(), [torch.arange(1.0, 9.0)[:4]], [torch.arange(8.0)[4:]]),
        (lambda x: x.storage_offset() + 1, [torch.ones(8)[:4]], [torch.ones(8)[4:]]),
    ],
)
def test_an_argument_that_its_symbolic_value_would_misrepresent_runs_eagerly(read, usual, special):
    trainer = trainer_of(read)
    assert [trainer(*usual), trainer(*usual)] == [read(*usual)] * 2
    with pytest.warns(FallbackWarning):
        assert trainer(*special) == read(*special) != read(*usual)
    assert (trainer(*usual), compilations(trainer)) == (read(*usual), 1)


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
@pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")
def test_a_late_hook_on_a_weights_node_runs(register):
    weight, calls = nn.Parameter(torch.ones(())), []
    trainer = Trainer(lambda: weight * 2, optimizer=torch.optim.SGD([weight], lr=0), engine="reference")
    trainer(), trainer()
    node = torch.autograd.graph.get_gradient_edge(weight).node
    getattr(node, register)(lambda *gradients: calls.append(1))
    trainer(), trainer()
    assert len(calls) == 2


@pytest.mark.parametrize(
    "compute",
    [
        lambda k: 2**k,
        lambda k: (k * 6364136223846793005 + 1) % 1000,
        lambda k: k**30 % 97,
        lambda k: (k << 62) // 2**61 + (k & 3),
        lambda k: math.comb(abs(k) + 2, 2) + math.cos(k) + round(k / 3, 1),
        lambda k: (torch.ones((), dtype=torch.int64) * max(k, 0.5)).is_floating_point() + 1,
        lambda k: int(k * 1e18 * 4) // 10**18,
    ],
)
def test_arithmetic_on_an_item_is_pythons(compute):
    trainer = trainer_of(lambda x: compute(x.item()), strict=True)
    for k in (1, 0, -2, 3, 7, 1):
        assert trainer(torch.tensor(k)).item() == pytest.approx(compute(k), rel=1e-12)


def random_expression(rng, depth):
    if not depth:
        return rng.choice(["k", "k", "x", "2", "-3", "0.5", "2**61"])
    if rng.random() < 0.25:
        return (
            f"{rng.choice(['abs', 'round', 'math.floor', 'math.sqrt'])}({random_expression(rng, depth - 1)})"
        )
    a, b = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    return f"({a} {rng.choice(['+', '-', '*', '*', '/', '//', '%'])} {b})"


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 150), marks=pytest.mark.slow)])
def test_random_arithmetic_on_items_has_pythons_results_and_errors(seeds):
    for seed in seeds:
        rng, scope = random.Random(seed), {"math": math}
        source = f"""def read(a, b):
            k, x = a.item(), b.item()
            try:
                return {random_expression(rng, 3)} % 1000
            except (ArithmeticError, ValueError):
                return -1"""
        exec(source, scope)
        trainer = trainer_of(scope["read"], strict=True)
        for _ in range(5):
            batch = torch.tensor(rng.choice([0, 1, -2, 5, 2**40])), torch.tensor(rng.choice([0.0, 1.5, -4.0]))
            assert trainer(*batch).item() == pytest.approx(scope["read"](*batch), rel=1e-12), (source, batch)


@pytest.mark.parametrize(
    ("metric", "error"),
    [
        (operator.truediv, ZeroDivisionError),
        (lambda a, b: math.log10(b), ValueError),
        (lambda a, b: b**-1, ZeroDivisionError),
    ],
)
def test_an_error_in_a_metric_comes_before_the_update(metric, error):
    weight = nn.Parameter(torch.ones(2))

    def objective(mask):
        total = (weight * mask).sum()
        return {"loss": total / mask.sum(), "metric": metric(total.item(), mask.sum().item())}

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=1), strict=True)
    assert trainer(torch.ones(2))["metric"] == pytest.approx(metric(2.0, 2.0))
    with pytest.raises(error):
        trainer(torch.zeros(2))
    assert weight.tolist() == [0.5, 0.5]


TABLE = torch.arange(4.0)
FAILING = {
    "validation": (lambda x: torch.distributions.Normal(0, x).stddev.sum(), ValueError, 0.0),
    "linalg": (lambda x: torch.linalg.cholesky(x.view(1, 1)).sum(), torch.linalg.LinAlgError, -1.0),
    "unused result": (lambda x: (torch.linalg.inv(x.view(1, 1)), x.sum())[1], RuntimeError, 0.0),
    "index": (lambda x: TABLE[x.long()].sum(), IndexError, 9.0),
    "gather": (lambda x: TABLE.gather(0, x.long()).sum(), RuntimeError, 9.0),
    "label": (lambda x: F.cross_entropy(TABLE[None], x.long()), IndexError, 9.0),
    "assertion": (lambda x: (torch._assert((x > 0).all(), "no"), x.sum())[1], AssertionError, 0.0),
    "division": (lambda x: 1 / x.item(), ZeroDivisionError, 0.0),
}


@contextlib.contextmanager
def forgiving(error):
    try:  # noqa: SIM105
        yield
    except error:
        pass


def by_try(compute, error, x):
    try:
        try:
            return compute(x)
        finally:
            pass
    except KeyError:
        return -2.0
    except (TypeError, error):
        return -1.0


def by_manager(compute, error, x, manager=contextlib.suppress):
    with manager(error):
        return compute(x)
    return -1.0


@pytest.mark.parametrize(
    ("catch", "name"),
    [
        *((by_try, name) for name in FAILING),
        (by_manager, "index"),
        (lambda *x: by_manager(*x, forgiving), "label"),
    ],
)
def test_a_handler_in_the_objective_runs(catch, name):
    compute, error, bad = FAILING[name]
    trainer = trainer_of(lambda x: catch(compute, error, x), strict=True)
    for number in (1.0, bad, 2.0, bad):
        x = torch.tensor([number])
        assert trainer(x).item() == pytest.approx(-1 if number == bad else float(compute(x)))
    assert compilations(trainer) == 2


def test_a_handler_that_reads_the_error_gets_eagers():
    seen = []

    def read(index):
        try:
            return TABLE[index].sum()
        except IndexError as error:
            seen.append(str(error))
            return -1.0

    trainer = trainer_of(read)
    with pytest.warns(FallbackWarning):
        assert [trainer(torch.tensor([i])) for i in (1, 7, 2, 8)] == [1, -1, 2, -1]
    assert [text.split()[1] for text in seen] == ["7", "8"]


def test_an_error_that_no_handler_takes_reaches_the_caller():
    trainer = trainer_of(lambda x: by_try(FAILING["index"][0], ValueError, x), strict=True)
    assert trainer(torch.ones(1)) == 1
    with pytest.raises(IndexError):
        trainer(torch.tensor([9.0]))


def test_a_try_around_the_trainer_is_not_the_objectives():
    trainer = trainer_of(FAILING["index"][0], strict=True)
    assert by_try(trainer, IndexError, torch.ones(1)) == 1
    assert not trainer._main.specializer.latest.guesses


def test_the_grad_of_an_argument_is_not_taken_to_be_none():
    x, trainer = torch.ones((), requires_grad=True), trainer_of(lambda x: x * (2 if x.grad is None else 3))
    with pytest.warns(FallbackWarning, match=r"\.grad"):
        assert [trainer(x), trainer(x)] == [2, 3]
