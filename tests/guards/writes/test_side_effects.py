"""A refusal lasts for as long as its cause, and leaves nothing of the trace behind."""

import collections
import dataclasses
import functools
import random
import types
import warnings

import pytest
import torch
from guards.watching import traced
from helpers import compilations, sgd
from torch import nn

from nnf_trainer import FallbackWarning, Trainer, UnsupportedError
from nnf_trainer.guards.guard import Guard
from nnf_trainer.guards.refusals import BUDGET, FIRST_WAIT, Retry, cheap_facts
from nnf_trainer.guards.settings import Settings


def table():
    return torch.arange(3.0)


@dataclasses.dataclass(slots=True)
class Slotted:
    rows: torch.Tensor


def caches():
    """Functions that make `table()` at their first call, and keep it."""
    state = types.SimpleNamespace(pair=None, entries={"other": ()}, items=[], size=1, rotary=(torch.ones(1),))

    def in_a_tuple():
        if state.pair is None:
            state.pair = (table(), table())
        return state.pair[1]

    def in_a_dict():
        key = str(3)
        if key not in state.entries:
            state.entries[key] = (table(),)
        return state.entries[key][0]

    def in_a_list():
        if not state.items:
            state.items.append(table())
        return state.items[0]

    def when_too_short():
        if state.size < 3:
            state.size, state.rotary = 3, (table(),)
        return state.rotary[0]

    def in_a_cell():
        nonlocal kept
        kept = table() if kept is None else kept
        return kept

    def on_a_class():
        if not hasattr(Owner, "shared"):
            Owner.shared = table()
        return Owner.shared

    def in_a_slot():
        if not hasattr(state, "record"):
            state.record = Slotted(table())
        return state.record.rows

    class Owner:
        pass

    kept = None
    yield from (in_a_tuple, in_a_dict, in_a_list, when_too_short, in_a_cell, on_a_class, in_a_slot)
    yield functools.cache(table)
    yield functools.lru_cache(2)(torch.no_grad()(table))
    wrapped = functools.cache(lambda n: types.SimpleNamespace(rows=[table()]))
    yield lambda: wrapped(3).rows[0]
    registry = functools.cache(dict)
    registry()
    yield lambda: registry().setdefault("table", (table(),))[0]


@pytest.mark.parametrize("cached", list(caches()))
def test_a_cache_is_filled_by_the_first_call_and_then_compiles(cached):
    weight = nn.Parameter(torch.ones(3))
    trainer = Trainer(lambda: (weight * cached()).sum(), optimizer=sgd([weight]), engine="reference")
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # some only eager can fill
        assert trainer() == 3
    assert type(cached()) is torch.Tensor
    trainer.strict = True
    torch.testing.assert_close([trainer().item(), trainer().item()], [2.5, 2.0])
    assert "is compiled" in str(trainer.explain())


def test_a_cache_that_only_eager_can_compute_compiles_from_the_second_call():
    state = types.SimpleNamespace(edges=None)

    def read(mask):
        if state.edges is None:
            state.edges = (torch.tensor(mask.tolist()), 1)
        return state.edges[0]

    first = traced(read, mask := torch.ones(3))
    assert isinstance(first.outcome, UnsupportedError) and Guard(first.facts).broken() is None
    read(mask)
    assert Guard(first.facts).broken() is not None
    assert not isinstance(traced(read, mask).outcome, Exception)


def test_caches_in_attributes_compile_at_once():
    class Owner:
        @functools.cached_property
        def rows(self):
            return table()

    def objective():
        if not hasattr(weight, "rows"):
            weight.rows = table()
        if not hasattr(table, "rows"):
            table.rows = table()
        if "ROWS" not in globals():
            globals()["ROWS"] = table()
        return (weight * (owner.rows + weight.rows + table.rows + 0 * globals()["ROWS"])).sum()

    owner, weight = Owner(), nn.Parameter(torch.ones(3))
    trainer = Trainer(objective, optimizer=sgd([weight]), engine="reference", strict=True)
    torch.testing.assert_close([trainer().item(), trainer().item()], [9.0, 4.5])
    for rows in (owner.rows, weight.rows, vars(table).pop("rows"), globals().pop("ROWS")):
        assert type(rows) is torch.Tensor and torch.equal(rows, table())


class Chatty(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.ready, self.last = effect, False, None
        self.calls, self.log, self.by_step, self.totals = 0, [], {}, {"n": 0}

    def forward(self, x):
        self.ready = True
        return self.effect(self, x)


def count(self, x):
    self.calls += 1
    return str(self.calls)


def log_by_step(self, x):
    self.by_step[f"step {len(self.by_step)}"] = 1.0


def after_a_failure(self, x):
    self.last = x.sum().item()
    self.calls += 1
    self.totals["n"] += 1
    self.log.append(self.last)


EFFECTS = [
    count,
    log_by_step,
    after_a_failure,
    lambda self, x: self.log.insert(0, random.Random(0)),
    lambda self, x: self.log.append((len(self.log), x.sum())),
    lambda self, x: random.random(),
]


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_lasting_refusal_is_seldom_tried_again_and_keeps_its_text(effect):
    model = Chatty(effect)
    first = traced(model, torch.ones(2))
    retry, tried_at = Retry(first.facts), []
    model.ready = effect is not after_a_failure
    for call in range(1, 8 * FIRST_WAIT):
        model.effect(model, torch.randn(2))
        retry.note_call()
        if retry.reason():
            tried_at.append(call)
            retry.postpone()
    assert [call for call in tried_at if call > 1] == [FIRST_WAIT, 3 * FIRST_WAIT, 7 * FIRST_WAIT]
    assert isinstance(first.outcome, UnsupportedError)
    assert str(traced(model, torch.ones(2)).outcome) == str(first.outcome)
    assert "ready" not in str(first.outcome)


def test_a_refusal_is_cheap_for_a_long_log_and_a_big_model():
    model = Chatty(lambda self, x: self.log.append(sum(self.log[-3:]) + self.layers(x).dim()))
    model.log, model.layers = [0.5] * 10**6, nn.Sequential(*(nn.Identity() for _ in range(300)))
    facts = cheap_facts(traced(model, torch.ones(2)).facts)
    assert sum(fact.cost() for fact in facts) <= BUDGET
    assert len(model.log) == 10**6


def test_a_fallback_keeps_options_before_structure():
    model = Chatty(lambda self, x: self.layers(x) * self.calls)
    model.layers = nn.Sequential(*(nn.Identity() for _ in range(100)))
    facts = cheap_facts(traced(model, torch.ones(2)).facts)
    assert sum(fact.cost() for fact in facts) <= BUDGET
    model.calls = 1
    assert Guard(facts).broken().path.endswith("calls")


def test_a_refusal_ends_with_the_option_that_caused_it():
    model = Chatty(lambda self, x: self.log.append(len(self.log)) if self.training else None)
    retry = Retry(traced(model, torch.ones(2)).facts)
    model(torch.ones(2))
    retry.postpone()
    assert retry.reason() is None
    model.eval()
    assert "training" in retry.reason()


@pytest.mark.filterwarnings("ignore::nnf_trainer.FallbackWarning")
def test_a_counter_that_stops_ends_its_refusal():
    def objective():
        state.steps = min(state.steps + 1, 3)
        return weight * state.steps

    state, weight = types.SimpleNamespace(steps=0), nn.Parameter(torch.ones(()))
    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=0), engine="reference")
    assert [trainer().item() for _ in range(FIRST_WAIT + 6)] == [1, 2] + [3] * (FIRST_WAIT + 4)
    assert compilations(trainer) <= 2 and "is compiled" in str(trainer.explain())


def test_a_first_call_with_another_tensor_or_number_is_not_skipped():
    state = types.SimpleNamespace(first=True, tensors=(torch.tensor(5.0), torch.tensor(1.0)))
    weight = nn.Parameter(torch.ones(()))

    def objective(scale, by_tensor):
        first, state.first = state.first, False
        if by_tensor:
            return weight * state.tensors[0 if first else 1]
        return weight * scale ** (2 if first else 3)

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=0), engine="reference", strict=True)
    assert [trainer(6.0, True), trainer(6.0, True)] == [5, 1]
    state.first = True
    assert [trainer(6.0, False), trainer(6.0, False)] == [36, 216]


def test_checking_adds_nothing_to_a_defaultdict():
    table = collections.defaultdict(float, scale=2.0)
    guard = Guard(traced(lambda: table["scale"]).facts)
    table.clear()
    assert guard.broken() is not None and not table


def test_an_assignment_follows_its_dict():
    state, weight = types.SimpleNamespace(results={"last": None}), nn.Parameter(torch.ones(()))

    def objective():
        state.results["last"] = weight.detach() * 2
        return weight * 1

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], lr=0), engine="reference", strict=True)
    for _ in range(2):
        state.results = {"last": None}
        trainer()
        assert state.results["last"] == 2


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone),
        lambda: torch.device("meta"),
        Passing,
    ],
)
def test_settings_go_stale_under_what_intercepts_operators(context):
    outside = Settings(torch.device("cpu"))
    with context():
        inside = Settings(torch.device("cpu"))
        assert inside.is_current() and not outside.is_current() and outside.mismatch()
    assert outside.is_current() and not inside.is_current() and inside.mismatch()


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_layer_that_the_first_call_swaps_in_settles(rate):
    class Switching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            if not isinstance(self.layer, nn.Sequential):
                new = nn.Sequential(nn.Linear(3, 3), nn.Dropout(rate))
                new[0] = self.layer
                self.layer = new
            return self.layer(x).sum()

    model = Switching()
    weight, trainer = model.layer.weight, Trainer(model, engine="reference", strict=True)
    trainer(torch.ones(2, 3)), trainer(torch.ones(2, 3))
    assert (model.layer[0].weight is weight, compilations(trainer)) == (True, 1)
