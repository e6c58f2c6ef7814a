"""Python values that an objective reads must never go stale, and ones it does not read must cost nothing."""

import collections
import dataclasses
import functools
import itertools
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Twins, compilations, labelled, mlp, sgd
from torch import nn
from torch.nn.utils import prune

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError

LEVEL = 1.0


def scaled_by(read, **options):
    """A trainer whose loss is `read()`."""
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0.0)
    options = {"strict": True, **options}
    return Trainer(lambda: weight * read(), optimizer=optimizer, engine="reference", **options)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Settings:
    shared = 1.0

    def __init__(self):
        self.own_1 = 1.0

    @property
    def derived(self):
        return self.own_1

    def computed(self, i):
        return getattr(self, f"own_{i}")


class Factories(collections.OrderedDict):
    """Gives out what its entries make, as Hugging Face's table of activations does."""

    def __getitem__(self, key):
        return super().__getitem__(key)()


class Doubling(list):
    def __getitem__(self, position):
        return 2 * super().__getitem__(position)

    def __iter__(self):
        return (self[i] for i in range(len(self)))


def holders():
    """Pairs of functions: one reads 1.0 from somewhere, and the other puts 2.0 there."""
    space, slotted = types.SimpleNamespace(inner=types.SimpleNamespace(value=1.0)), Slotted()
    yield "nested attribute", lambda: space.inner.value, lambda: setattr(space.inner, "value", 2.0)
    yield "slot", lambda: slotted.value, lambda: setattr(slotted, "value", 2.0)
    table, items, queue = {"a": [1.0]}, [object(), 1.0], collections.deque([1.0])
    yield "plain dict", lambda: table["a"][0], lambda: table["a"].insert(0, 2.0)
    yield "mixed list", lambda: items[-1], lambda: items.append(2.0)
    yield "deque", lambda: queue[0], lambda: queue.appendleft(2.0)
    made, halves = Factories(a=lambda: np.float64(1).item()), Doubling([0.5])
    yield "dict subclass", lambda: made["a"], lambda: made.__setitem__("a", lambda: 2.0)
    yield "list subclass", lambda: halves[0], lambda: halves.__setitem__(0, 1.0)
    array = np.ones(2, np.float32)
    yield "array", lambda: float(array[1]), lambda: array.fill(2.0)
    a, b, c, d, e = (Settings() for _ in range(5))
    yield "property", lambda: a.derived, lambda: setattr(a, "own_1", 2.0)
    yield "computed name", lambda: b.computed(1), lambda: setattr(b, "own_1", 2.0)
    yield "shadowed class attribute", lambda: c.shared, lambda: setattr(c, "shared", 2.0)
    yield "new attribute", lambda: getattr(d, "late", 1.0), lambda: setattr(d, "late", 2.0)
    yield "partial", functools.partial(lambda x: x.own_1, e), lambda: setattr(e, "own_1", 2.0)
    kind = type("Derived", (Settings,), {"shared": 1.0})
    yield "class attribute", lambda instance=kind(): instance.shared, lambda: setattr(kind, "shared", 2.0)  # noqa: B008
    bare = type("Defaults", (), {"value": 1.0})()
    yield "first instance attribute", lambda: bare.value, lambda: setattr(bare, "value", 2.0)
    module = types.ModuleType("settings")
    module.value = 1.0
    yield "module global", lambda: module.value, lambda: setattr(module, "value", 2.0)
    tensor = torch.ones(())
    yield "tensor data", lambda: tensor, lambda: setattr(tensor, "data", torch.tensor(2.0))
    box = [torch.ones(1)]
    yield "tensor of another shape", lambda: box[0].sum(), lambda: box.__setitem__(0, torch.ones(2))


def wrappers():
    """The same, through objects of the standard library."""
    for wrap in (collections.ChainMap, types.MappingProxyType):
        view = wrap(table := {"a": 1.0})
        yield wrap.__name__, functools.partial(view.get, "a"), functools.partial(table.update, a=2.0)
    user_dict, user_list = collections.UserDict(a=1.0), collections.UserList([1.0])
    yield "UserDict", lambda: user_dict["a"], lambda: user_dict.update(a=2.0)
    yield "UserList", lambda: user_list[-1], lambda: user_list.append(2.0)
    values = (viewed := {"a": 1.0}).values()
    yield "dict view", lambda: sum(values), lambda: viewed.update(b=1.0)
    event = threading.Event()
    yield "event", lambda: 1.0 + event.is_set(), event.set
    reference = weakref.ref(target := Settings())
    yield "weak reference", lambda: reference().own_1, lambda: setattr(target, "own_1", 2.0)
    a, b, c = (Settings() for _ in range(3))
    for name, members, member in (("set", {a}, a), ("frozenset", frozenset({b}), b), ("key", {c: 0}, c)):
        yield (
            name,
            lambda m=members: sum(x.own_1 for x in m),
            functools.partial(setattr, member, "own_1", 2.0),
        )
    rules = {abs}
    yield "set members", lambda: 1.0 if abs in rules else 2.0, lambda: rules.__ixor__({abs, round})


def first_value(table):
    first, *_ = table.values()
    return first


def rearrangements():
    """The same, where every name keeps its value."""
    ordered, plain = collections.OrderedDict(a=1.0, b=2.0), {"a": 1.0, "b": 2.0}
    yield "OrderedDict", lambda: first_value(ordered), lambda: ordered.move_to_end("a")
    yield "dict order", lambda: first_value(plain), lambda: plain.update(a=plain.pop("a"))
    space = types.SimpleNamespace(rows=[{"a": 1.0, "b": 2.0}])
    yield (
        "replaced by another order",
        lambda: first_value(space.rows[0]),
        lambda: setattr(space, "rows", [{"b": 2.0, "a": 1.0}]),
    )
    layers = nn.Sequential(nn.Hardtanh(2, 3), nn.Hardtanh(0, 1))
    yield (
        "layer order",
        lambda: layers(torch.ones(())),
        lambda: layers.add_module("0", layers._modules.pop("0")),
    )
    changeling, doubled = Settings(), type("Doubled", (Settings,), {"shared": 2.0})
    yield "class", lambda: changeling.shared, lambda: setattr(changeling, "__class__", doubled)
    reloaded, defaulted = lambda: 1.0, lambda x=1.0: x
    yield "code", reloaded, lambda: setattr(reloaded, "__code__", (lambda: 2.0).__code__)
    yield "defaults", defaulted, lambda: setattr(defaulted, "__defaults__", (2.0,))


CHANGES = [pytest.param(*pair, id=name) for name, *pair in (*holders(), *wrappers(), *rearrangements())]


@pytest.mark.parametrize(("read", "change"), CHANGES)
def test_a_changed_value_is_seen(read, change):
    trainer = scaled_by(read)
    assert [trainer(), trainer()] == [1, 1]
    change()
    assert [trainer(), trainer()] == [2, 2]


def test_a_container_subclass_is_put_back_as_it_was():
    table, halves = Factories(a=Settings), Doubling([0.5])

    def read():
        table[str(len(table))] = Settings
        halves.append(0.5)
        return table["a"].own_1

    with pytest.raises(UnsupportedError, match="table"):
        scaled_by(read)()
    assert (list(table.items()), halves) == ([("a", Settings)], [0.5])


def test_a_value_read_only_in_a_custom_backward_is_seen(monkeypatch):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * LEVEL

    pair = Twins(mlp(), lambda out, y: F.cross_entropy(Scaled.apply(out), y), engine="reference")
    pair.step(*labelled())
    monkeypatch.setitem(globals(), "LEVEL", -3.0)
    pair.step(*labelled())


def test_harmless_changes_do_not_recompile():
    model = mlp()
    model.log = []
    holder = types.SimpleNamespace(scale=1.5, shift=torch.zeros(3), weight=0)
    pair = Twins(
        model, lambda out, y: F.cross_entropy(out * holder.scale + holder.shift, y), engine="reference"
    )
    for step in range(4):
        with torch.set_grad_enabled(step != 2):
            pair.trainer(*(batch := labelled()))
        pair.eager_step(*batch)
        pair.assert_same_state()
        model.progress = holder.weight = step  # only torch's layers name `weight`
        model.log.append(step)
        model.eval().train()
        holder.scale, holder.shift = float("1.5"), torch.randn(3)
    assert compilations(pair.trainer) == 1


def test_a_tensor_rebound_in_one_of_two_places_recompiles():
    holder = types.SimpleNamespace()
    holder.a = holder.b = torch.ones(())
    trainer = scaled_by(lambda: holder.a + 10 * holder.b)
    assert trainer() == 11
    holder.b = torch.tensor(2.0)
    assert trainer() == 21


def test_module_hooks_and_patched_methods_are_seen():
    pair, batch = Twins(mlp(), F.cross_entropy, engine="reference"), labelled()
    pair.step(*batch)
    handles = pair.both(lambda model, _: model[0].register_forward_hook(lambda module, args, out: out * 2))
    pair.step(*batch)
    for handle in handles:
        handle.remove()
    pair.step(*batch)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] + 1):
        pair.step(*batch)
    pair.both(lambda model, _: setattr(model[1], "forward", torch.sin))
    pair.step(*batch)


def test_a_table_of_hooks_that_is_replaced_is_followed():
    layer = nn.Identity()
    trainer = scaled_by(lambda: layer(1.0))
    assert trainer() == 1
    layer._forward_hooks = collections.OrderedDict()
    assert (trainer(), compilations(trainer)) == (1, 1)
    layer.register_forward_hook(lambda *call: 2.0)
    assert trainer() == 2


def test_floats_recompile_only_where_python_reads_them():
    weight = nn.Parameter(torch.ones(()))
    options = {"optimizer": torch.optim.SGD([weight], lr=0.0), "engine": "reference", "strict": True}
    trainer = Trainer(lambda beta, power: weight * beta * 2**power, **options)
    assert [trainer(beta, 1) for beta in (0.5, 1.5, 2.5)] == [1, 3, 5]
    assert compilations(trainer) == 1
    assert trainer(0.5, 3) == 4
    branching = Trainer(lambda beta: weight * (1 if beta < 1 else 2), **options)
    assert [branching(beta) for beta in (0.5, 1.5, 0.5)] == [1, 2, 1]


def test_an_object_argument_is_watched():
    weight, settings = nn.Parameter(torch.ones(())), Settings()
    trainer = Trainer(
        lambda x: weight * x.own_1, optimizer=torch.optim.SGD([weight], lr=0.0), engine="reference"
    )
    assert trainer(settings) == 1
    settings.own_1 = 2.0
    assert trainer(settings) == 2


def side_effects():
    """Functions that return 1, 2, 3 on successive calls."""
    log, counter, array, count = [], itertools.count(1), np.zeros(1), 0

    def append():
        log.append(None)
        return len(log)

    def cell():
        nonlocal count
        count += 1
        return int(str(count))

    def in_array():
        array[0] += 1
        return float(array[0])

    turns = collections.OrderedDict.fromkeys([1, 2, 3, 4, 5])

    def rotate():
        first, *_ = turns
        turns.move_to_end(first)
        return first

    return [append, cell, in_array, rotate, lambda: next(counter)]


@pytest.mark.parametrize("read", side_effects())
def test_side_effects_happen_once_a_step(read):
    with pytest.raises(UnsupportedError):
        scaled_by(read)()
    trainer = scaled_by(read, strict=False)
    with pytest.warns(FallbackWarning):
        assert [trainer() for _ in range(3)] == [1, 2, 3]


GENERATOR = np.random.default_rng(0)


def test_seeding_inside_the_objective_falls_back():
    def read():
        torch.manual_seed(5)
        return torch.rand(())

    before = torch.get_rng_state()
    with pytest.raises(UnsupportedError, match=r"random state .*test_guards\.py"):
        scaled_by(read)()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_buffer_that_python_reads_is_guarded():
    enabled = torch.tensor(True)
    trainer = scaled_by(lambda: 1.0 if enabled else 2.0)
    for value in (True, False, True):
        enabled.data.fill_(value)
        assert [trainer(), trainer()] == [2 - value] * 2
    assert compilations(trainer) == 2


@pytest.mark.parametrize(
    "read", [lambda: np.random.rand(), lambda: GENERATOR.random(), lambda: time.time(), lambda: print() or 1]
)
def test_impure_calls_are_refused(read):
    with pytest.raises(UnsupportedError, match=r"test_guards\.py:\d+"):
        scaled_by(read)()


def test_a_write_that_settles_is_harmless():
    holder = types.SimpleNamespace(kind=None)

    def read():
        holder.kind = holder.kind or "plain"
        return 1.0

    trainer = scaled_by(read)
    assert [trainer(), trainer()] == [1, 1]
    assert (holder.kind, compilations(trainer)) == ("plain", 1)


def test_a_special_first_call_compiles():
    holder = types.SimpleNamespace(first=True)

    def read():
        value, holder.first = 5.0 if holder.first else 1.0, False
        return value

    trainer = scaled_by(read)
    assert trainer.check().ok
    assert [trainer(), trainer(), trainer()] == [5, 1, 1]
    holder.first = True
    assert [trainer(), trainer(), compilations(trainer)] == [5, 1, 2]


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.ramp = nn.RNNCell(5, 3), None, None
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        if self.ramp is None:
            self.ramp = torch.arange(3.0)
        hidden = self.cell(x, self.hidden)
        self.hidden, self.penalty = hidden.detach(), hidden.square().mean()
        self.average = 0.5 * self.average + self.penalty.detach()
        return hidden * self.ramp * (self.average + self.penalty)


def test_tensors_that_the_objective_assigns_are_delivered():
    pair = Twins(Assigning(), F.cross_entropy, engine="reference")
    for step in range(6):
        pair.step(*labelled())
        torch.testing.assert_close(*pair.both(lambda model, _: (model.hidden, model.penalty, model.ramp)))
        if step == 3:
            pair.both(lambda model, _: setattr(model, "hidden", torch.ones(4, 3)))
    assert compilations(pair.trainer) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda x: prune.l1_unstructured(x, "weight", 0.5)]
)
def test_hooks_that_recompute_a_weight(wrap):
    def build():
        torch.manual_seed(0)
        return wrap(nn.Linear(5, 3))

    model, twin = build(), build()
    trainer, optimizer = (
        Trainer(model, F.cross_entropy, engine="reference", strict=True),
        sgd(twin.parameters()),
    )
    trainer.optimizer = sgd(model.parameters())
    for _ in range(3):
        x, y = labelled()
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()
        trainer(x, y)
    torch.testing.assert_close((model.state_dict(), model.weight), (twin.state_dict(), twin.weight))
    assert compilations(trainer) == 1


@pytest.mark.parametrize("derive", [torch.t, torch.Tensor.detach, torch.neg])
def test_a_cached_tensor_that_stays_tied_to_a_weight_falls_back(derive):
    def objective():
        if holder.cache is None:
            holder.cache = derive(weight)
        return (holder.cache * weight).sum()

    holder, weight = types.SimpleNamespace(cache=None), nn.Parameter(torch.ones(2, 2))
    with pytest.raises(UnsupportedError, match=r"holder\.cache"):
        Trainer(objective, optimizer=sgd([weight]), engine="reference", strict=True)()
    assert holder.cache is None


def test_a_first_call_that_cannot_be_repeated_runs_eagerly_and_the_rest_compile():
    seen = []

    def read():
        if seen:
            return 1.0
        seen.append(True)
        return 5.0

    trainer = scaled_by(read, strict=False)
    with pytest.warns(FallbackWarning):
        assert [trainer(), trainer(), trainer()] == [5, 1, 1]
    assert "is compiled" in str(trainer.explain())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_falls_back():
    with pytest.raises(UnsupportedError, match="TorchScript"):
        Trainer(torch.jit.script(mlp()), F.cross_entropy, strict=True)(*labelled())


def test_autocast_and_threads_are_guarded():
    trainer, (x, _) = Trainer(mlp(), F.cross_entropy, engine="reference", strict=True), labelled()
    assert trainer.predict(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert trainer.predict(x).dtype == torch.bfloat16
    assert trainer.predict(x).dtype == torch.float32
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        trainer.predict(x)
    finally:
        torch.set_num_threads(threads)
    assert "number of threads" in trainer._record.compilations[2]


def test_a_running_profiler_is_put_back():
    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        scaled_by(lambda: 1.0)()
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
