"""Each host call is made once for each call of a step, in eager's order, and sees what it would there."""

import collections
import contextlib
import copy
import logging
import random
import types
import warnings

import numpy as np
import pytest
import torch
from test_trust import trainer_of
from torch import nn

import nnf_trainer
from nnf_trainer import FallbackWarning, UnsupportedError, host

Sample = collections.namedtuple("Sample", "rows count")


class World:
    """A model, and host functions that note each of their calls."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.random = nn.Linear(3, 1), np.random.default_rng(0)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.rows = np.zeros((1000, 3), np.float32)  # it has the name of a sample's field, and keeps changing
        self.loader = iter(torch.randn(40, 4, 3))
        self.calls, self.total, self.epoch, self.events, self.pending = 0, 0.0, 1, [], []

    def _note(self, name, *values):
        self.events.append(
            (name, self.calls, *(x.detach().clone() if torch.is_tensor(x) else x for x in values))
        )

    @host
    def sample(self, count):
        self._note("sample", count)
        self.rows[:count] = self.random.normal(size=(count, 3))
        return Sample(torch.tensor(self.rows[:count]), len(self.events))

    @host
    def noise(self, *shape):
        self._note("noise")
        return self.random.normal(size=shape)

    @host
    def twice(self, array):
        self._note("twice", type(array).__name__)
        return 2 * array

    @host
    def log(self, *values, **named):
        self._note("log", *map(copy.copy, values), *named.values())

    @host
    def flush(self):
        self._note("flush", self.total, *self.pending)
        self.total = 0.0
        self.pending.clear()

    @host
    def start_a_page(self):
        self._note("page", *self.pending)
        self.pending = []

    @host
    def refill(self):
        self.rows[:4] = self.random.normal(size=(4, 3))
        return torch.from_numpy(self.rows[:4])

    @host
    def act(self):
        self._note("act", torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
        return self.model(torch.ones(4, 3)).detach().float()

    @host
    def watch(self):
        self._note("watch", *(x for weight in self.model.parameters() for x in (weight, weight.grad)))

    @host
    def project(self):
        self.model.weight.data.clamp_(-0.1, 0.1)

    @host
    def next_epoch(self):
        self.epoch += 1
        return 1.0

    def learn(self, x):
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        events = [[x for x in event if not isinstance(x, str)] for event in self.events]
        return [events, self.calls, self.total, self.epoch, self.pending, self.model.state_dict()]


def assert_like_eager(lines, calls=6, **options):
    """The lines of a step have `w`, a world, and `x`, a batch."""
    scopes, source = [{**globals(), "w": World()} for _ in range(2)], "\n    ".join(["def step(x):", *lines])
    for scope in scopes:
        exec(source, scope)
    compiled, ours, theirs = nnf_trainer.compile(scopes[0]["step"], **options), *(x["w"] for x in scopes)
    for x in torch.randn(calls, 4, 3, generator=torch.Generator().manual_seed(1)):
        results = compiled(x), scopes[1]["step"](x)
        assert [x[0] for x in ours.events] == [x[0] for x in theirs.events], source
        torch.testing.assert_close(
            *zip(results, (ours.state(), theirs.state())), rtol=1e-4, atol=1e-5, msg=f"{source}\n{{}}".format
        )
    return compiled


BEFORE = [
    "s = w.sample(4); x = x + s.rows * s.count / 50",
    "x = x + torch.from_numpy(w.noise(*x.shape) * 0.1).float()",
    "x = x + torch.as_tensor(w.twice(w.noise(3)), dtype=x.dtype)",
    "x = x + host(next)(w.loader)",
    "x = x + host(lambda: next(w.loader))()",
    "x = x + (w.sample(1)[0] if w.calls % 2 else torch.tensor(w.noise(3)).float())",
    "w.calls += 1",
    "w.log(w.calls)",
]
AFTER = [
    "w.log(w.learn(x), weight=w.model.weight); w.learn(-x)",
    "metrics = [w.learn(x).item()]; w.log(metrics); metrics.clear()",
    "w.total += w.learn(x).item(); w.pending.append(x.sum().item())",
    "w.pending.append(x.max().item()); w.flush() if w.calls % 2 else None",
    "w.log(x.sum()) if x.sum() > 0 else w.learn(x)",
    "w.calls += 1",
]


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 80), marks=pytest.mark.slow)])
def test_random_steps_with_host_calls_compile(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        lines = [BEFORE[seed % len(BEFORE)], rng.choice(BEFORE), AFTER[seed % len(AFTER)], rng.choice(AFTER)]
        assert_like_eager([*"; ".join(lines).split("; "), "return w.learn(x)"], strict=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x = w.twice(x * 2)", "arguments depend on the step's tensors"),
        ("w.log(x.sum()); x = w.sample(4).rows", "arguments depend on the step's tensors"),
        ("x = w.sample(4).rows if x.abs().sum() > 0 else x", "has to guess"),
        ("x = w.sample(4).rows; w.log(w.learn(x)); random.random()", "random"),
        ("x = x * w.epoch * w.next_epoch() / w.epoch", "changes w.epoch"),
        ("w.pending.append(2.0); w.flush(); x = x + w.sample(4).rows", "has to wait"),
        ("x = x / (1 + len(w.events)); x = x + w.sample(4).rows", "changes w.events"),
        ("w.learn(w.refill()); x = w.refill()", "overwrites the result of an earlier call"),
        ("w.learn(x); x = x + w.act()", "reaches a tensor by itself"),
        ("w.learn(x); w.watch()", "reaches a tensor by itself"),
        ("w.learn(x); w.project()", "reaches a tensor by itself"),
        ("x = x + 1; host(lambda y: y.numpy().fill(2))(x)", "changes its argument 0"),
        ("rows = [1.0]; host(list.append)(rows, 2.0); x = x * sum(rows)", "changes its argument 0"),
        ("with contextlib.suppress(OSError): w.log(w.learn(x))", "may catch an error"),
        ("w.log(len(f'{w.learn(x):.1f}'))", "printed"),
        ("w.log(len(f'{w.learn(x).item()!r:>30}'))", "read in Python"),
        ("x = x + 1; both = []; both.extend(map(w.twice, [1.0, 2.0])); x = x * both[1]", ""),
    ],
)
def test_a_step_that_falls_back_makes_each_call_once(line, cause):
    with pytest.warns(FallbackWarning, match=cause):
        assert_like_eager([*line.split("; "), "return w.learn(x)"])


@pytest.mark.parametrize(
    "line",
    [
        "w.learn(x + w.act()); w.watch(); w.project()",
        "w.learn(w.refill()); w.start_a_page(); w.pending.append(total)",
        "with torch.no_grad(), torch.autocast('cpu'): y = w.act(); w.learn(x + y)",
    ],
)
def test_a_host_function_may_use_what_the_step_does_not_meet_on_the_way(line):
    assert_like_eager(["total = x.sum().item()", *line.split("; "), "return total"], strict=True)


def test_two_calls_on_one_line_are_told_apart():
    choice = "x = x + (w.sample(1)[0] if w.calls % 2 else torch.tensor(w.noise(3)).float())"
    assert_like_eager([choice, "w.calls += 1", "return w.learn(x)"], strict=True)
    lines = ["w.calls += 1", "w.learn(x)", "w.log(1) if w.calls < 4 else w.project()", "return w.learn(x)"]
    with pytest.warns(FallbackWarning, match="reaches a tensor by itself"):
        assert_like_eager(lines)


@pytest.mark.parametrize("later", ["project", "watch"])
def test_a_site_that_goes_on_to_another_function_is_observed_again(later):
    lines = ["w.calls += 1", "w.learn(x)", f"(w.flush if w.calls < 4 else w.{later})()", "return w.learn(x)"]
    with pytest.warns(FallbackWarning, match="reaches a tensor by itself"):
        assert_like_eager(lines, 9)


def test_a_host_function_draws_the_same_beside_a_program():
    step = nnf_trainer.compile(lambda: host(torch.randn)(3) + 0, strict=True)
    torch.manual_seed(0)
    drawn = torch.stack([step() for _ in range(3)])
    torch.manual_seed(0)
    assert torch.equal(drawn, torch.stack([torch.randn(3) for _ in range(3)]))


def test_what_is_only_passed_to_a_host_function_may_be_replaced():
    state = types.SimpleNamespace()
    step = nnf_trainer.compile(lambda: 2 * host(next)(state.rows), strict=True)
    for epoch in range(20):
        state.rows = iter(torch.tensor([epoch, 1]))
        assert [step(), step()] == [2 * epoch, 2]


@pytest.mark.parametrize("calls", [1, 10])
def test_a_step_gives_up_only_if_it_changes_before_a_host_call_too_often(calls):
    memory, draw = [], host(lambda: torch.ones(()))
    step = nnf_trainer.compile(lambda: draw() if len(memory) > 1 else 0, strict=True)
    with pytest.raises(UnsupportedError, match="memory changed") if calls == 1 else contextlib.nullcontext():
        for size in range(1, 22):
            memory.append(None)
            assert [step() for _ in range(calls)] == [size > 1] * calls


def test_a_long_loop_of_host_calls_is_not_traced_for_each():
    with pytest.warns(FallbackWarning, match="over 8 host calls"):
        assert_like_eager(["for _ in range(30): w.model.bias.data += torch.tensor(w.noise(1))"], 3)


def test_numbers_are_formatted_for_messages(caplog):
    def build():
        lines, state, logger = [], types.SimpleNamespace(calls=0), logging.getLogger("formatted")
        say = host(lambda *parts, **named: lines.append((parts, named)))

        def step(x):
            state.calls += 1
            n, total = state.calls, x.sum()
            say(f"{n:>4} {total:.2f}" + " of " + str(n), {f"k{n}": [f"{[n]}"]}, best=f"{n!r}{x.argmax()}")
            host(lines.append)("{} {:+.1e}".format(n, total.item()))  # noqa: UP032
            logger.warning(f"{total.item() / n:.3f} at %d", n)
            logger.debug(f"{total}")

        return step, lines

    (plain, expected), (step, lines) = build(), build()
    compiled = nnf_trainer.compile(step, strict=True)
    for x in torch.arange(15.0).cos().mul(9).round().view(5, 3):
        compiled(x), plain(x)
    assert lines == expected and caplog.messages[::2] == caplog.messages[1::2] and len(caplog.messages) == 10
    assert len(compiled._record.compilations) == 1


def test_a_host_function_may_change_what_the_step_reads_later():
    compiled = assert_like_eager(["x = x * w.next_epoch()", "return w.learn(x / w.epoch)"], 8, strict=True)
    assert len(compiled._record.compilations) <= 2


def test_a_write_that_comes_too_late_for_the_step_is_reported():
    world = World()

    @nnf_trainer.compile
    def step(x):
        world.learn(x)
        world.flush()
        world.total += 1

    step(x := torch.ones(4, 3))
    with pytest.warns(UserWarning, match="has used an old value"):
        step(x)
    with pytest.warns(FallbackWarning, match="changes world.total"):
        step(x)
    assert world.total == 1 and len(world.events) == 3


def test_an_error_of_a_host_function_is_raised_where_it_was_called():
    state = types.SimpleNamespace(begun=0, failed=0)
    fetch = host(iter(torch.ones(4, 2)).__next__)

    @nnf_trainer.compile(strict=True)
    def step():
        state.begun += 1
        try:
            return fetch().sum()
        except StopIteration:
            state.failed += 1
            raise

    assert [step() for _ in range(4)] == [2] * 4
    with pytest.raises(StopIteration):
        step()
    assert (state.begun, state.failed) == (5, 1)


def test_an_error_in_the_step_comes_after_the_calls_before_it():
    seen = []
    fetch, log = host(iter(torch.tensor([0, 1, 9, 2])).__next__), host(seen.append)

    @nnf_trainer.compile(strict=True)
    def step(table):
        index = fetch()
        log(index + 0)
        return table.index_select(0, index[None])

    assert [step(torch.arange(3.0)) for _ in range(2)] == [0, 1]
    with pytest.raises(IndexError):
        step(torch.arange(3.0))
    assert step(torch.arange(3.0)) == 2 and seen == [0, 1, 9, 2]


def test_checking_makes_no_host_call():
    world = World()

    @nnf_trainer.compile(strict=True)
    def step():
        world.log(world.learn(world.sample(4).rows))

    with pytest.raises(UnsupportedError, match="host"):
        step.check()
    step(), step()
    assert step.check().ok and "is compiled" in str(step.explain())
    assert [event[0] for event in world.events] == ["sample", "log"] * 2


def test_a_host_function_survives_cloudpickle():
    cloudpickle = pytest.importorskip("cloudpickle")
    draw = cloudpickle.loads(cloudpickle.dumps(host(iter(range(9)).__next__)))
    step = nnf_trainer.compile(lambda x: x * draw(), strict=True)
    assert [step(torch.ones(())) for _ in range(4)] == [0, 1, 2, 3]


def test_elsewhere_it_is_the_plain_function():
    options = {"scale": 2.0}
    read = host(lambda table: table["scale"])
    trainer = trainer_of(lambda: read(options), strict=True)
    assert read(options) == trainer() == 2
    options["scale"] = 3.0
    assert trainer() == 3
    with pytest.raises(TypeError, match="takes a function"):
        host(3)


@pytest.mark.parametrize(
    ("read", "compiles"),
    [
        (lambda a: torch.from_numpy(a.astype(np.float32)[:, 1:] / 2), True),
        (lambda a: torch.tensor(a) * a.size * isinstance(a, np.ndarray) * (a.dtype == np.float64), True),
        (lambda a: torch.as_tensor(1 - a.reshape(-1) * a.copy().reshape(len(a) * a.shape[1])), True),
        (lambda a: torch.FloatTensor(a).type(torch.DoubleTensor) * torch.FloatTensor([1, 2, 3]), True),
        (lambda a: torch.arange(8.0).view(2, 4)[:, a.astype(int).flatten()], True),
        (lambda a: torch.arange(9.0)[a.astype(int)] + torch.arange(9.0)[a.astype(int)[0]], True),
        (lambda a: [torch.tensor(a).sin().numpy(), torch.tensor(a).tolist(), a[:1, :1].item()], True),
        (lambda a: torch.tensor(torch.tensor(a).numpy().mean()), False),
        (lambda a: torch.tensor(a.std()), False),
        (lambda a: torch.tensor(np.sin(a)), False),
        (lambda a: torch.Tensor(a), False),
    ],
)
def test_an_array_of_the_batch_stays_an_array(read, compiles):
    compiled = nnf_trainer.compile(lambda batch: read(batch["a"]), strict=compiles)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for array in np.random.default_rng(0).normal(size=(3, 2, 3)):
            torch.testing.assert_close(compiled({"a": array}), read(array))
