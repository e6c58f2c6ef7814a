"""Whatever an objective reads or does in Python, every call equals eager PyTorch's.

This file needs only torch and NumPy, so that it can be run on each version of Python.
"""

import array
import collections
import contextlib
import contextvars
import csv
import ctypes
import decimal
import enum
import functools
import heapq
import inspect
import io
import itertools
import logging
import multiprocessing
import operator
import os
import queue
import random
import sqlite3
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import compilations
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")


def trainer_of(read, **options):
    """A trainer whose loss is `read(*batch)`."""
    weight = nn.Parameter(torch.ones((), dtype=torch.float64))
    optimizer = torch.optim.SGD([weight], lr=0.0)
    return Trainer(lambda *batch: weight * read(*batch), optimizer=optimizer, engine="reference", **options)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Tagged(float):
    pass


def member(number):
    only = enum.Enum("Kind", "ONLY").ONLY
    only.weight = number
    return only


def tagged(number):
    value = Tagged(7)
    value.weight = number
    return value


def database(number):
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t as select ? as weight", [number])
    return connection


def proxied(number):
    box = Box(weight=number)
    return Box(proxy=weakref.proxy(box), kept=box)


def cached(number):
    box = Box(weight=number)
    return Box(get=functools.lru_cache(4)(lambda: box.weight), source=box)


def refill(holder, number):
    holder.source.weight = number
    holder.get.cache_clear()
    holder.get()


def swap_attributes(holder, number):
    vars(holder).pop("spare", None)
    holder.weight = number


def rewrite(file, number):
    file.seek(0)
    file.write(str(int(number)))


def set_first(holder, number):
    holder[0] = type(holder[0])(number)


def set_weight(holder, number):
    holder.weight = number


def set_value(holder, number):
    holder.value = number


ROWS = ("{}[0]", "{}[INDEX]", "{}[:2][0]", "sum({})", "[x for x in {}][0]", "operator.getitem({}, 0)")
# Ways to hold a number: how to make the holder, how to change the number, and expressions that read it.
# The guards have a rule for the first kind, and the objective compiles.
GUARDED = {
    "list": (lambda n: [n, 0], set_first, ROWS),
    "long list": (lambda n: [n] + [0] * 300, set_first, ROWS),
    "deque": (lambda n: collections.deque([n]), set_first, ("{}[0]", "max({})")),
    "ndarray": (lambda n: np.array([n, 0.0]), set_first, (*ROWS, "{}.mean()", "{}.item(0)")),
    "array": (lambda n: array.array("d", [n, 0]), set_first, ROWS),
    "bytearray": (lambda n: bytearray([int(n), 0]), set_first, ROWS),
    "long dict": (
        lambda n: dict.fromkeys(range(300), 0) | {0: n},
        set_first,
        ("{}[INDEX]", "{}.get(INDEX)", "sum({}.values())"),
    ),
    "set": (lambda n: {int(n)}, lambda x, n: (x.clear(), x.add(int(n))), ("max({})", "1 + (2 in {})")),
    "enum member": (member, set_weight, ("{}.weight", "getattr({}, 'weight')")),
    "float with attributes": (tagged, set_weight, ("{}.weight",)),
    "attribute to come": (lambda n: Box(spare=0), swap_attributes, ("getattr({}, 'weight', 1)",)),
    "cached function": (cached, refill, ("{}.get()",)),
    "counter": (lambda n: collections.Counter({0: n}), set_first, ("{}[0]", "{}.total()")),
    "context variable": (
        lambda n: contextvars.ContextVar("weight", default=n),
        contextvars.ContextVar.set,
        ("{}.get()",),
    ),
}
OPAQUE = {
    "ctypes": (ctypes.c_double, set_value, ("{}.value",)),
    "ctypes array": (lambda n: (ctypes.c_double * 2)(n), set_first, ROWS),
    "shared value": (functools.partial(multiprocessing.Value, "d"), set_value, ("{}.value",)),
    "memoryview": (lambda n: memoryview(bytearray([int(n), 0])), set_first, ROWS),
    "array of objects": (
        lambda n: np.array([Box(weight=n)]),
        lambda x, n: set_weight(x[0], n),
        ("{}[0].weight",),
    ),
    "file": (lambda n: io.StringIO(str(int(n))), rewrite, ("int({}.getvalue())",)),
    "database": (
        database,
        lambda x, n: x.execute("update t set weight = ?", [n]),
        ("{}.execute('select * from t').fetchone()[0]",),
    ),
    "weak proxy": (proxied, lambda x, n: set_weight(x.kept, n), ("{}.proxy.weight",)),
    "decimal context": (
        lambda n: decimal.Context(int(n)),
        lambda x, n: setattr(x, "prec", int(n)),
        ("{}.prec",),
    ),
}


def written_lines():
    return Box(file=(file := io.StringIO()), seen=file.getvalue, writer=csv.writer(file))


def log_lines():
    logger, file = logging.Logger("effects"), io.StringIO()
    logger.addHandler(logging.StreamHandler(file))
    return Box(logger=logger, file=file, seen=file.getvalue)


def advancing(iterator):
    return Box(iterator=iterator, seen=lambda: next(iterator))


def filled(container, seen=list):
    return Box(items=container, seen=lambda: seen(container))


# Ways to have an effect: how to make its target, whose `seen()` tells what has happened, and statements.
REPEATED = {
    "nothing": (lambda: Box(seen=int), ("pass", "if INDEX: print()", "INDEX and print()")),
    "log": (
        log_lines,
        ("{}.logger.info('x')", "{}.logger.warning('%s and %d', 'x', total.item())", "{}.logger.log(1, 'x')"),
    ),
    "append": (lambda: filled([]), ("{}.items.append(total.item())", "{}.items.extend([1, 2])")),
    "count": (lambda: filled({"n": 0}, dict), ("{}.items['n'] += 1",)),
}
EAGER = {
    "file": (
        written_lines,
        (
            "{}.file.write('x')",
            "print('x', file={}.file)",
            "functools.partial({}.file.write, 'x')()",
            "list(map({}.file.write, 'xy'))",
            "{}.writer.writerow([total.item()])",
        ),
    ),
    "iterator": (
        lambda: advancing(itertools.count()),
        ("next({}.iterator)", "{}.iterator.__next__()", "[*zip('x', {}.iterator)]"),
    ),
    "generator": (lambda: advancing(x for x in range(999)), ("for _ in {}.iterator: break",)),
    "queue": (lambda: filled(queue.SimpleQueue(), queue.SimpleQueue.qsize), ("{}.items.put(1)",)),
    "queue in Python": (lambda: filled(queue.Queue(), queue.Queue.qsize), ("{}.items.put(1)",)),
    "heap": (lambda: filled([]), ("heapq.heappush({}.items, -len({}.items))",)),
    "draw": (
        lambda: filled(random.Random(0), random.Random.random),
        ("{}.items.random()", "{}.items.seed(1)"),
    ),
    "numpy draw": (lambda: filled(np.random.default_rng(0), lambda x: x.random()), ("{}.items.random()",)),
    "bytes": (lambda: filled(bytearray(1)), ("{}.items[0] += 1", "{}.items.append(1)")),
    "array": (lambda: filled(np.zeros(2)), ("{}.items[INDEX] += 1", "torch.from_numpy({}.items).add_(1)")),
}
# Ways to get at a holder, and ways to surround a statement.
ROUTES = {
    "{}": lambda x: x,
    "{}.inner": lambda x: Box(inner=x),
    "{}['a']": lambda x: {"a": x},
    "{}[INDEX]": lambda x: (x,),
    "{}()": lambda x: lambda: x,
    "getattr({}, 'in' + NER)": lambda x: Box(inner=x),
}
BLOCKS = (
    "if True:",
    "try:\n  {}\n except Exception:\n  pass",
    "try:\n  pass\n finally:",
    "with torch.no_grad():",
)


class Program:
    """A random objective. Two that are made from one seed are alike, and share nothing."""

    def __init__(self, seed, holders, effects):
        rng = random.Random(seed)
        self.scope = {"INDEX": 0, "NER": "ner", "operator": operator, "functools": functools}
        self.scope |= {"heapq": heapq, "torch": torch}
        make, self._change, reads = holders[rng.choice(sorted(holders))]
        make_target, statements = effects[rng.choice(sorted(effects))]
        self.holder, self.target = make(1.0), make_target()
        read = rng.choice(reads).format(self._route(rng, "holder", self.holder))
        effect = rng.choice(statements).format(*[self._route(rng, "target", self.target)] * 2)
        block = rng.choice(BLOCKS)
        block = block.format(effect) if "{}" in block else f"{block}\n  {effect}"
        lines = [f"number = float({read})", block]
        rng.shuffle(lines)
        self.source = "\n ".join(["def objective(x):", "total = x.sum()", *lines, "return total * number"])
        exec(self.source, self.scope)
        self.objective = self.scope["objective"]

    def _route(self, rng, name, value):
        forms = rng.choices(list(ROUTES), k=rng.randint(0, 2))
        self.scope[name] = functools.reduce(lambda inner, form: ROUTES[form](inner), reversed(forms), value)
        return functools.reduce(lambda inner, form: form.format(inner), forms, name)

    def change(self, number):
        self._change(self.holder, number)


def assert_equals_eager(seed, holders, effects, **options):
    ours, twin = Program(seed, holders, effects), Program(seed, holders, effects)
    trainer = trainer_of(ours.objective, **options)
    print(ours.source)  # shown if the test fails
    for step in range(6):
        if step in (2, 5):
            ours.change(float(step)), twin.change(float(step))
        x = torch.full((2,), step + 1.0)
        assert trainer(x) == twin.objective(x)
        assert ours.target.seen() == twin.target.seen()


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)])
def test_what_can_be_guarded_or_repeated_compiles(seeds):
    for seed in seeds:
        assert_equals_eager(seed, GUARDED, REPEATED, strict=True)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("holders", "effects"), [(OPAQUE, REPEATED), (GUARDED, EAGER)], ids=["state", "effect"]
)
def test_the_rest_runs_eagerly_and_has_each_effect_once(holders, effects, seeds):
    for seed in seeds:
        assert_equals_eager(seed, holders, effects)


def global_state():
    """Functions that read a number that only a library holds, and functions that set it."""
    thread, logger = threading.current_thread(), logging.getLogger("levels")
    yield "thread", lambda: threading.current_thread().level, functools.partial(setattr, thread, "level")
    yield "sys", lambda: sys.level, functools.partial(setattr, sys, "level")
    yield "torch", lambda: torch.level, functools.partial(setattr, torch, "level")
    yield "aliased", lambda module=np: module.level, functools.partial(setattr, np, "level")
    yield "builtin", lambda: level, functools.partial(operator.setitem, __builtins__, "level")  # noqa: F821
    yield (
        "globals",
        lambda: globals()["LEVEL".lower()],
        functools.partial(operator.setitem, globals(), "level"),
    )
    yield "logger", lambda: 1 + (not logger.isEnabledFor(10)), lambda n: logger.setLevel(10 * n)
    yield "named logger", lambda: logging.getLogger("levels").getEffectiveLevel(), logger.setLevel
    yield "limit", lambda: sys.getswitchinterval() * 200, lambda n: sys.setswitchinterval(n / 200)
    cudnn = torch.backends.cudnn
    yield "cudnn", lambda: 1 + cudnn.benchmark, lambda n: torch._C._set_cudnn_benchmark(n > 1)
    yield (
        "tensor method",
        lambda: torch.ones(()).level(),
        lambda n: setattr(torch.Tensor, "level", lambda x: x * n),
    )
    yield (
        "environment",
        lambda: sum(name.startswith("NNF_LEVEL") for name in os.environ),
        lambda n: os.environ.update({f"NNF_LEVEL_{n}": ""}),
    )
    module = types.ModuleType("levels")
    yield (
        "sys.modules",
        lambda: sys.modules["levels"].level,
        lambda n: setattr(sys.modules.setdefault("levels", module), "level", n),
    )


@pytest.fixture
def clean_process():
    interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(interval)
    torch._C._set_cudnn_benchmark(False)
    for namespace in (vars(sys), vars(torch), vars(np), __builtins__, globals()):
        namespace.pop("level", None)
    for name in ("NNF_LEVEL_1", "NNF_LEVEL_2"):
        os.environ.pop(name, None)
    with contextlib.suppress(AttributeError):
        del torch.Tensor.level


@pytest.mark.parametrize(("read", "put"), [pytest.param(*x, id=name) for name, *x in global_state()])
def test_what_a_library_holds_is_not_stale(read, put, clean_process):
    trainer = trainer_of(read)
    for number in (1, 2):
        put(number)
        assert [trainer(), trainer()] == [number] * 2


def test_a_series_is_not_stale():
    weights = pytest.importorskip("pandas").Series({"kl": 1.0})
    trainer = trainer_of(lambda: float(weights["kl"]))
    with pytest.warns(FallbackWarning, match=r"test_trust\.py:\d+"):
        assert trainer() == 1
    weights["kl"] = 2.0
    assert trainer() == 2


def test_an_enum_argument_is_guarded():
    kind, trainer = member(1.0), trainer_of(lambda kind: kind.weight, strict=True)
    assert trainer(kind) == 1
    kind.weight = 2.0
    assert trainer(kind) == 2


def test_an_equal_entry_of_another_type_is_seen():
    long, members = [1] * 300, {1}
    trainer = trainer_of(lambda: len(repr(long)) + len(repr(members)), strict=True)
    before = trainer()
    long[7] = 1.0
    assert trainer() == before + 2
    members.clear(), members.add(True)
    assert trainer() == before + 5


def test_a_read_in_another_thread_falls_back():
    box, found = Box(weight=1.0), []

    def read():
        thread = threading.Thread(target=lambda: found.append(box.weight))
        thread.start(), thread.join()
        return found.pop()

    trainer = trainer_of(read)
    assert trainer() == 1
    box.weight = 2.0
    assert trainer() == 2


def custom_function(scale):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * scale()

    return Scaled.apply


NAMES = (f"trust::scaled_{i}" for i in itertools.count())


def custom_operator(scale):
    scaled = torch.library.custom_op(
        next(NAMES), lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    scaled.register_fake(torch.empty_like)
    scaled.register_autograd(lambda ctx, gradient: gradient * scale())
    return scaled


@pytest.mark.parametrize("make", [custom_function, custom_operator])
@pytest.mark.parametrize("holder", [Box(value=0.0), ctypes.c_double()], ids=["guarded", "opaque"])
def test_what_only_the_backward_pass_reads_is_not_stale(make, holder):
    weight, scaled = nn.Parameter(torch.ones(())), make(lambda: holder.value)
    options = {"engine": "reference", "strict": isinstance(holder, Box)}
    trainer = Trainer(lambda: scaled(weight), optimizer=torch.optim.SGD([weight], lr=0), **options)
    for holder.value in (1.0, 2.0, 3.0):
        weight.grad = None
        trainer.backward()
        assert weight.grad == holder.value


def test_a_refusal_names_the_line_and_comes_before_the_effect(tmp_path, capsys):
    def read():
        try:
            (tmp_path / "log").write_text("x")
        except:  # noqa: E722
            print("failed")
        finally:
            print("done")
        return 1.0

    with pytest.raises(
        UnsupportedError, match=rf"write_text .*test_trust\.py:{read.__code__.co_firstlineno + 2}"
    ):
        trainer_of(read, strict=True)()
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


@pytest.mark.parametrize(
    "effect",
    [
        lambda: torch.set_default_dtype(torch.float32),
        lambda: torch.save(torch.ones(1), io.BytesIO()),
        lambda: os.environ.update(NNF_LEVEL_1=""),
        lambda: list(map(print, "x")),
        lambda: io.FileIO(os.devnull),
        lambda: random.Random().random(),
        lambda: np.random.default_rng().random(),
        lambda: np.random.seed(0),
        lambda: logging.getLogger("levels").setLevel(1),
        lambda variable=contextvars.ContextVar("left"): variable.set(1),  # noqa: B008
        lambda lock=threading.Lock(): (lock.acquire(), lock.release()),  # noqa: B008
    ],
)
def test_an_effect_on_the_process_is_refused(effect):
    with pytest.raises(UnsupportedError):
        trainer_of(lambda: (effect(), 1.0)[1], strict=True)()


@pytest.mark.parametrize(
    "read",
    [
        lambda: random.Random(0).random(),
        lambda: np.random.RandomState(0).rand(),
        lambda: np.random.default_rng(0).random(),
        lambda: sum(next(iter(zip(itertools.count(1), heapq.nsmallest(1, [2]))))),
        lambda: io.StringIO().write("abc") + len(os.path.join("a", "b")),
        lambda: float(decimal.Decimal("0.5") * 3),
        lambda: (
            torch.finfo(torch.float32).eps + torch.cuda.is_available() + torch.distributed.is_initialized()
        ),
        torch.backends.cudnn.flags(enabled=False)(lambda: 1.0),
        lambda: sdpa_kernel([SDPBackend.MATH])(lambda: 1.0)(),
        lambda: len(inspect.signature(trainer_of).parameters),
    ],
)
def test_what_the_objective_makes_for_itself_compiles(read):
    trainer = trainer_of(read, strict=True)
    assert [trainer(), trainer(), compilations(trainer)] == [read(), read(), 1]


def test_messages_are_sent_at_each_step_with_real_values(caplog):
    logger = logging.getLogger("messages")

    def read(x):
        logger.debug("unheard")
        if x < 0:
            logger.warning("%(sign)s %(x).1f", {"sign": "minus", "x": -x.item()}, extra={"kind": "data"})
            warnings.warn("negative", RuntimeWarning, stacklevel=1)
        return x

    trainer = trainer_of(read, strict=True)
    with pytest.warns(RuntimeWarning) as caught:
        for x in (1.0, -2.0, 3.0, -4.0):
            trainer(torch.tensor(x))
    assert [(x.getMessage(), x.kind, x.funcName) for x in caplog.records if x.name == "messages"] == [
        (f"minus {x}", "data", "read") for x in (2.0, 4.0)
    ]
    assert [x.lineno for x in caught] == [read.__code__.co_firstlineno + 4] * 2
    with caplog.at_level(logging.DEBUG, "messages"):
        trainer(torch.tensor(1.0))
    assert caplog.messages.count("unheard") == 1


def test_a_warning_that_has_become_an_error_comes_before_the_update():
    weight = nn.Parameter(torch.ones(()))

    def objective():
        from warnings import warn

        warn("careful", stacklevel=1)
        return weight * 1

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=1), engine="reference", strict=True)
    with pytest.warns(UserWarning, match="careful"):
        trainer()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="careful"):
        trainer()
    assert weight == 0


@pytest.mark.parametrize("by_flag", [False, True])
def test_an_effect_that_is_made_once_settles(by_flag):
    target, state = log_lines(), Box(warned=False)
    once = functools.cache(lambda text: target.file.write(text + "\n"))

    def read():
        if not by_flag:
            once("once")
        elif not state.warned:
            state.warned = True
            target.logger.warning("once")
        return 1.0

    trainer = trainer_of(read, strict=True)
    assert [trainer(), trainer(), trainer(), compilations(trainer), target.seen()] == [1, 1, 1, 1, "once\n"]


@pytest.mark.parametrize("bad", [-1, 9], ids=["raised by the objective", "raised by the step"])
def test_what_is_logged_before_an_error_goes_out_once(bad):
    target, table = log_lines(), torch.ones(3)

    def read(index):
        target.logger.warning("index %d", index.item())
        assert index >= 0
        return table[index[None]].sum()

    trainer = trainer_of(read, strict=True)
    trainer(torch.tensor(0))
    with pytest.raises((AssertionError, IndexError)):
        trainer(torch.tensor(bad))
    assert target.seen() == f"index 0\nindex {bad}\n"
