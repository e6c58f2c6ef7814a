"""Guards are on what the objective reads, neither more nor less."""

import collections
import contextvars
import copy
import dataclasses
import functools
import math
import operator
import os
import random
import sys
import threading
import types
from math import cos

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from guards.watching import Remembered, traced
from helpers import compilations
from torch import nn

from nnf_trainer import Trainer
from nnf_trainer.guards.guard import Guard

Pair = collections.namedtuple("Pair", "wanted spare")


class Box:
    pass


class Doubling(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2


@dataclasses.dataclass
class Record:
    wanted: object
    spare: object


@dataclasses.dataclass(slots=True)
class Slots:
    wanted: object
    spare: object


def with_attributes(owner, wanted, spare):
    owner.wanted, owner.spare = wanted, spare
    return owner


def inherited(wanted, spare):
    return type("Child", (with_attributes(type("Parent", (), {}), wanted, spare),), {})()


# Ways to hold two values: how to make the holder, and expressions that read only `wanted` from it.
BY_NAME = (
    "{}.wanted",
    "getattr({}, 'wanted')",
    "getattr({}, ''.join(['wan', 'ted']), None)",
    "operator.attrgetter('wanted')({})",
)
BY_KEY = ("{}['wanted']", "{}.get('wanted')", "{}.get('wanted', 0)")
IN_NAMESPACE = (*BY_NAME, "vars({})['wanted']", "{}.__dict__.get('wanted')")
HOLDERS = {
    "attribute": (lambda a, b: with_attributes(Box(), a, b), IN_NAMESPACE),
    "layer": (lambda a, b: with_attributes(nn.Identity(), a, b), BY_NAME),
    "dataclass": (Record, IN_NAMESPACE),
    "slot": (Slots, BY_NAME),
    "class": (lambda a, b: with_attributes(type("Options", (), {}), a, b), BY_NAME),
    "inherited": (inherited, BY_NAME),
    "module": (lambda a, b: with_attributes(types.ModuleType("options"), a, b), BY_NAME),
    "thread": (lambda a, b: with_attributes(threading.local(), a, b), BY_NAME),
    "dict": (lambda a, b: {"wanted": a, "spare": b}, BY_KEY),
    "ordered": (lambda a, b: collections.OrderedDict(wanted=a, spare=b), BY_KEY),
    "list": (lambda a, b: [a, b], ("{}[0]", "{}[-2]")),
    "tuple": (lambda a, b: (a, b), ("{}[0]",)),
}
DIRECT = {"{}.wanted", "{}['wanted']", "{}[0]", "{}[-2]"}
SUBSCRIPTED = ("dict", "ordered", "list", "tuple")


class Nest:
    """A number inside random holders, each with a spare value too. A global or a cell has them all."""

    def __init__(self, rng):
        self.rng, self.kinds = rng, rng.choices(list(HOLDERS), k=rng.randint(1, 3))
        self.levels = self.build(0, 1.5)
        forms = [rng.choice(HOLDERS[kind][1]) for kind in self.kinds]
        self.expression = functools.reduce(lambda inner, form: form.format(inner), forms, "root")
        # A container that is fetched by a string, or by a call, counts as read in full.
        self.reads_single_entries = set(forms) <= DIRECT or len(forms) == 1
        self.scope = {"operator": operator, "root": self.levels[0]}
        self.in_cell = rng.random() < 0.5
        arithmetic = f"lambda: 3 * {self.expression}"
        self.read = eval(f"(lambda root: {arithmetic})(root)" if self.in_cell else arithmetic, self.scope)

    def build(self, depth, number):
        levels = [number]
        for kind in reversed(self.kinds[depth:]):
            levels.insert(0, HOLDERS[kind][0](levels[0], 0))
        return levels

    def put(self, depth, value, name="wanted"):
        """Writes to the holder at `depth`, where -1 is the root."""
        if depth < 0 and self.in_cell:
            self.read.__closure__[0].cell_contents = value
        elif depth < 0:
            self.scope["root"] = value
        else:
            self.put_in_holder(depth, value, name)
        if name == "wanted":
            self.levels[depth + 1] = value

    def put_in_holder(self, depth, value, name):
        kind, holder = self.kinds[depth], self.levels[depth]
        if kind == "tuple":
            self.put(depth - 1, (value, holder[1]) if name == "wanted" else (holder[0], value))
        elif kind in SUBSCRIPTED:
            holder[int(name == "spare") if kind == "list" else name] = value
        else:
            setattr(type(holder) if kind == "inherited" else holder, name, value)

    def change_number(self, number):
        self.put(len(self.kinds) - 1, number)

    def replace_holders(self, number):
        depth = self.rng.randrange(len(self.kinds))
        self.levels[depth:] = self.build(depth, number)
        self.put(depth - 1, self.levels[depth])

    def change_spare(self, value):
        depth = self.rng.randrange(len(self.kinds))
        kind = self.kinds[depth]
        if kind != "tuple" and (self.reads_single_entries or kind not in SUBSCRIPTED):
            self.put(depth, value, "spare")


@pytest.mark.parametrize("seed", range(6))
def test_nothing_goes_stale_and_what_is_not_read_is_free(seed):
    rng = random.Random(seed)
    for _ in range(12):
        nest = Nest(rng)
        remembered = Remembered(nest.read, moves=rng.random() < 0.5)
        for _ in range(5):
            traces = remembered.traces
            nest.change_spare(rng.choice([rng.random(), "text", [1], None]))
            assert remembered() == nest.read()
            assert remembered.traces == traces, (nest.kinds, nest.expression)
            rng.choice([nest.change_number, nest.replace_holders])(rng.choice([1, 1.0, rng.random(), True]))
            assert repr(remembered()) == repr(nest.read()), (nest.kinds, nest.expression)


@pytest.mark.parametrize("seed", range(3))
def test_a_number_that_keeps_changing_is_traced_twice(seed):
    rng = random.Random(seed)
    for _ in range(15):
        nest = Nest(rng)
        nest.change_number(0.5)  # which moves an inherited one to the subclass
        remembered = Remembered(nest.read, moves=True)
        for _ in range(4):
            nest.change_number(number := rng.random())
            assert remembered() == 3 * number
            assert type(nest.read()) is float
        assert remembered.traces == 2, (nest.kinds, nest.expression)


def scheduled():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(()))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return scheduler, lambda: (optimizer.step(), scheduler.step())


def moving_numbers():
    """Pairs of functions: one reads a number, and the other changes it."""
    scheduler, step = scheduled()
    yield "scheduler", lambda: scheduler.get_last_lr()[0], step
    a, b, c, d, e = (Record(0.25, None) for _ in range(5))
    yield "math", lambda: math.exp(cos(a.wanted)), lambda: setattr(a, "wanted", a.wanted + 1)
    yield "numpy", lambda: b.wanted * 2, lambda: setattr(b, "wanted", np.cos(b.wanted))
    c.wanted = Pair(1, 2)
    yield "named tuple", lambda: c.wanted.wanted, lambda: setattr(c, "wanted", Pair(c.wanted[0] + 1, 2))
    d.wanted = (0.5, (1, 2))
    yield "tuples", lambda: sum([*d.wanted][1]), lambda: setattr(d, "wanted", (0.5, (d.wanted[1][0] + 1, 2)))
    e.wanted = {"f": abs, "x": 1.0}
    yield (
        "mixed dict",
        lambda: operator.call(*e.wanted.values()),
        lambda: setattr(e, "wanted", {"f": abs, "x": e.wanted["x"] - 3}),
    )
    table = Doubling(x=1.0)
    yield "dict subclass", lambda: table["x"], lambda: table.update(x=table["x"])


@pytest.mark.parametrize(("read", "change"), [pytest.param(*x, id=name) for name, *x in moving_numbers()])
def test_moving_numbers_become_inputs(read, change):
    remembered = Remembered(read, moves=True)
    for _ in range(4):
        change()
        assert remembered() == read()
    assert remembered.traces == 2
    assert cos is math.cos and isinstance(cos, types.BuiltinFunctionType)


def test_two_ways_to_a_moving_number_may_part():
    a, b = Record([1.0], None), Record(None, None)
    b.wanted = a.wanted
    remembered = Remembered(lambda: a.wanted[0] + 10 * b.wanted[-1], moves=True)
    for number in (2.0, 3.0, 4.0):
        a.wanted[0] = number
        assert remembered() == 11 * number
    assert remembered.traces == 2
    b.wanted = [4.0]
    a.wanted[0] = 5.0
    assert remembered() == 45


def test_a_moving_number_that_the_objective_keeps_or_overwrites_stays_an_input():
    record = Record(1.0, None)

    def keep():
        record.spare = record.wanted
        return record.wanted

    remembered = Remembered(keep, moves=True)
    record.wanted = 2.0
    assert (remembered(), len(remembered.traced.places), len(remembered.traced.effects)) == (2, 1, 1)
    assert (type(record.wanted), type(record.spare)) == (float, float)

    def count():
        record.wanted += 1

    assert traced(count, moving=remembered.moving).carried == ["record.wanted"]
    assert (type(record.wanted), record.wanted) == (float, 2)


def test_an_int_argument_moves_only_if_asked():
    assert traced(lambda n: n + 1, 3).outcome.leaves[1] == 4
    exported = traced(lambda n: n + 1, 3, moving=[0]).outcome
    assert exported.script and exported.leaves[1] != 4


def hidden_reads():
    """Pairs of functions: one reads something, and the other changes what it gives."""
    for name, read in {
        "asdict": lambda x: sum(dataclasses.asdict(x)["spare"].values()),
        "astuple": lambda x: sum(dataclasses.astuple(x)[1]),
        "deepcopy": lambda x: repr(copy.deepcopy(x)),
        "vars": lambda x: sum(vars([*vars(x).values()][1]).values()),
        "__dict__": lambda x: sum(x.spare.__dict__.values()),
        "a call's __dict__": lambda x: sum((lambda y: y)(x.spare).__dict__.values()),
        "format": lambda x: "{0.spare.wanted}".format(x),  # noqa: UP030, UP032
        "reduce": lambda x: functools.reduce(getattr, ["SPARE".lower(), "WANTED".lower()], x),
    }.items():
        record = Record(0, Record(1, 1))
        yield name, functools.partial(read, record), functools.partial(setattr, record.spare, "wanted", 2)
    space, default = types.SimpleNamespace(rate=1), types.SimpleNamespace(rate=1)
    yield "namespace", lambda: space == default, lambda: setattr(default, "rate", 2)
    options = types.SimpleNamespace(rate=1)
    yield "shown", lambda: f"{options}", lambda: setattr(options, "rate", 2)
    box = Box()
    yield "dir", lambda: len(dir(box)), lambda: setattr(box, "extra", 2)
    masked, error = np.ma.array([1.0, 2.0], mask=[0, 0]), ValueError(1)
    yield "mask", lambda: masked.sum(), lambda: masked.__setitem__(0, np.ma.masked)
    yield "error", lambda: error.args[0], lambda: setattr(error, "args", (2,))
    child = inherited(1, 0)
    yield "override", lambda: child.wanted, lambda: setattr(type(child), "wanted", 2)
    numbers, table = [1, 2], {"a": 0.0}
    yield "int to float", lambda: repr(numbers), lambda: numbers.__setitem__(0, 1.0)
    yield "sign of zero", lambda: repr(table), lambda: table.update(a=-0.0)
    yield "new key", lambda: table.get("b", 1), lambda: table.update(b=2)
    long = list(range(1000))
    yield "long list", lambda: sum(long), lambda: long.__setitem__(500, 0)
    module = types.ModuleType("options")
    yield "new global", lambda: getattr(module, "late", 1), lambda: setattr(module, "late", 2)
    weight = torch.ones(())
    yield "tensor attribute", lambda: getattr(weight, "late", 1), lambda: setattr(weight, "late", 2)
    variable = contextvars.ContextVar("variable", default=1)
    yield "context", lambda: variable.get(), lambda: variable.set(2)
    for size in (None, 4):
        only = functools.lru_cache(size)(lambda: Record(1, 0))
        only()
        yield f"singleton {size}", lambda f=only: f().wanted, lambda f=only: setattr(f(), "wanted", 2)
    source = Record(1, 0)
    cached = functools.cache(lambda: source.wanted)
    cached()
    yield "cleared cache", lambda: cached(), lambda: (setattr(source, "wanted", 2), cached.cache_clear())


@pytest.mark.parametrize(("read", "change"), [pytest.param(*x, id=name) for name, *x in hidden_reads()])
def test_an_indirect_read_is_seen(read, change):
    remembered = Remembered(read)
    before = remembered()
    assert (before, remembered.traces) == (read(), 1)
    change()
    assert remembered() == read() != before
    assert not {"getattr", "vars"} & (globals().keys() | vars(dataclasses).keys())


def test_an_attribute_that_a_hot_function_adds_is_seen():
    """Python specializes its instructions, and the quick check must still notice."""

    def add(box):
        box.late = 2

    boxes = [with_attributes(Box(), 0, 0) for _ in range(200)]
    remembered = Remembered(lambda box=boxes[-1]: getattr(box, "late", 1))
    for box in boxes:
        add(box)
    assert remembered() == 2


def test_environment_variables_are_seen(monkeypatch):
    remembered = Remembered(lambda: os.getenv("NNF_TEST_LEVEL", "unset"))
    monkeypatch.setenv("NNF_TEST_OTHER", "1")
    assert (remembered(), remembered.traces) == ("unset", 1)
    monkeypatch.setenv("NNF_TEST_LEVEL", "high")
    assert remembered() == "high"


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.GELU, "forward"), (nn.ReLU6, "forward"), (F, "gelu"), (torch, "sin")]
)
def test_a_patch_to_torch_is_seen(owner, name, monkeypatch):
    model = nn.Sequential(nn.GELU(), nn.ReLU6())
    guard = Guard(traced(lambda: torch.sin(model(torch.ones(2)))).facts)
    assert guard.broken() is None
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: args[-1], raising=False)
    assert guard.broken() is not None


def test_reflection_and_namesakes_do_not_guard_other_attributes():
    class Learner(nn.Module):
        flag = True

        def forward(self):
            scale = 2 if getattr(self, "flag") and not hasattr(self, "late") else 1  # noqa: B009
            if not self.flag:
                self.history.append(0)
            return torch.log(torch.ones(())).log().dim() + scale

    model = Learner()
    model.n, model.log, model.history = 0, [], []
    remembered = Remembered(model)
    for step in range(3):
        model.n += 1
        model.log.append(step)
        model.history.append(step)
        assert (remembered(), remembered.traces) == (2, 1)


def test_an_import_is_not_part_of_the_step(tmp_path, monkeypatch):
    (tmp_path / "late_import.py").write_text("def start():\n    print()\n\nstart()\nVALUE = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    record = Record(1, 0)

    def read():
        from late_import import VALUE

        return VALUE * (lambda: record.wanted)()

    try:
        remembered = Remembered(read)
        record.wanted = 2
        assert remembered() == 6
        del sys.modules["late_import"]
        remembered = Remembered(read)
        sys.modules["late_import"].VALUE = 4
        assert remembered() == 8
    finally:
        del sys.modules["late_import"]


def test_a_trainer_takes_moving_numbers_from_their_places():
    scheduler, step = scheduled()
    weight, options = nn.Parameter(torch.ones(())), {"angle": 0, "log": []}

    def objective(kept):
        options["kept"] = kept
        return weight * scheduler.get_last_lr()[0] * cos(options["angle"])

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=0), engine="reference", strict=True)
    for _ in range(5):
        torch.testing.assert_close(trainer(1.5), objective(1.5).detach())
        step()
        options["angle"] += 0.5
        options["log"].append(None)
    assert compilations(trainer) == 2
    trainer(2.5)
    assert (type(options["kept"]), options["kept"]) == (float, 2.5)
