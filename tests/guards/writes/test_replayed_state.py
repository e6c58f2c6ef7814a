"""Python state that a step changes at every call ends up as in eager PyTorch, with few programs."""

import collections
import copy
import functools
import math
import random
import types
import weakref

import numpy as np
import pytest
import torch
from helpers import Twins, compilations
from torch import nn
from torch.optim import lr_scheduler as schedulers

import nnf_trainer
from nnf_trainer import Trainer
from nnf_trainer.binding.state import State


def strictly(function, engine="reference"):
    """Calls `function` inside the objective of a strict Trainer, and gives its result."""
    weight = nn.Parameter(torch.ones(()))

    def objective(*args):
        return {"loss": weight * 1, "result": function(*args)}

    trainer = Trainer(objective, optimizer=torch.optim.SGD([weight], 0), engine=engine, strict=True)
    return trainer, lambda *args: trainer(*args)["result"]


def from_transformers(name):
    return lambda optimizer: pytest.importorskip("transformers").get_scheduler(name, optimizer, 5, 30)


def in_sequence(optimizer):
    phases = [schedulers.LinearLR(optimizer, total_iters=7), schedulers.CosineAnnealingLR(optimizer, 30)]
    return schedulers.SequentialLR(optimizer, phases, [7])


SCHEDULERS = {
    "cosine": lambda x: schedulers.CosineAnnealingLR(x, 12),
    "step": lambda x: schedulers.StepLR(x, 5),
    "milestones": lambda x: schedulers.MultiStepLR(x, [5, 9, 20]),
    "polynomial": lambda x: schedulers.PolynomialLR(x, 12, 2.0),
    "one cycle": lambda x: schedulers.OneCycleLR(x, 0.1, total_steps=50),
    "cyclic": lambda x: schedulers.CyclicLR(x, 0.01, 0.1, 4, mode="triangular2"),
    "restarts": lambda x: schedulers.CosineAnnealingWarmRestarts(x, 4, 2),
    "noam": lambda x: schedulers.LambdaLR(x, lambda n: min((n + 1) ** -0.5, (n + 1) * 8**-1.5)),
    "sequence": in_sequence,
    "plateau": lambda x: schedulers.ReduceLROnPlateau(x, patience=2),
    **{
        f"transformers' {x}": from_transformers(x) for x in ("linear", "cosine_with_restarts", "inverse_sqrt")
    },
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_scheduler_steps_inside_the_program(name):
    def build():
        groups = [{"params": [nn.Parameter(torch.ones(2))], "lr": rate} for rate in (0.1, 0.2)]
        optimizer = torch.optim.Adam(groups)
        scheduler = SCHEDULERS[name](optimizer)

        def step(x):
            y = x * optimizer.param_groups[1]["lr"] * optimizer.param_groups[0]["betas"][0]
            scheduler.step(*([x.sum()] if name == "plateau" else []))
            return y

        return step, lambda: repr([optimizer.state_dict(), scheduler.state_dict()])

    (ours, our_state), (eager, eager_state) = build(), build()
    trainer, ours = strictly(ours)
    for x in torch.randint(9, (32, 2), generator=torch.Generator().manual_seed(0)).float():
        torch.testing.assert_close(ours(x), eager(x))
        assert our_state() == eager_state()
    assert compilations(trainer) <= (6 if name == "plateau" else 2)


class Lazy:
    """Holds a tensor in the ways that libraries do."""

    __slots__ = ("__dict__", "__weakref__", "slot")

    def __init__(self, x, owner):
        self.slot, self.memo, self.itself = x, {("size", ()): x.shape}, weakref.ref(self)
        self.readers = [lambda: x + 1, functools.partial(torch.add, other=x), self.read]
        self.owner, self.names = owner, collections.OrderedDict(x={1, 2})

    def read(self):
        return self.slot

    def shown(self):
        closure, partial, method = self.readers
        return [
            closure(),
            partial(1),
            method(),
            self.memo,
            self.itself() is self,
            self.owner.label,
            self.names,
        ]


def new_state():
    table = collections.defaultdict(float)
    lists = {"box": [0], "log": [], "features": [], "rates": [1.0, 2.0], "anchors": [torch.ones(2)]}
    numbers = {"calls": 0, "phase": 0, "total": 0.0, "pair": (0.5, 0.25), "turn": "a", "flag": False}
    return types.SimpleNamespace(label="state", memo={}, scratch={}, table=table, **lists, **numbers)


def record(s, key, value):
    s.table[key] = value


# Lines of a step, each with what its caller may do to the same state between two calls.
HABITS = [
    ("s.calls += 1; y = y + 1 if s.calls % 4 == 0 else y * math.cos(s.calls)", "s.calls = 0"),
    ("s.phase = 0 if s.phase == 2 else s.phase + 1; y = y + s.phase", "s.phase = 0"),
    ("s.box[0] += 1; y = y * (2, 3)[s.box[0] % 2]", "s.box = [5]"),
    ("s.total = 0.5 * s.total + y.sum().item()", "s.total = 0.0"),
    ("s.rates = [rate * 0.5 for rate in s.rates]; y = y * s.rates[1]", "s.rates[1] = 3.0"),
    ("s.pair = (s.pair[0] + 0.25, s.pair[1]); y = y - s.pair[0]", "s.pair = (1.0, 2.0)"),
    ("s.turn = 'b' if s.turn == 'a' else 'a'; y = y + (s.turn == 'a')", "s.turn = 'a'"),
    ("s.flag = True; y = y + s.flag", "s.flag = False"),
    ("s.log.append({'sum': y.sum().item(), 'mean': np.mean([y[0].item(), 1.0])})", "s.log = []"),
    ("record(s, 'y', y[0].item()); record(s, 'constant', 1.5)", "s.table.clear()"),
    (
        "s.features.clear(); s.features.append(y); s.features.append(x); y = sum(s.features)",
        "s.features.pop()",
    ),
    ("s.memo = {}; s.memo['y', ()] = Lazy(y * 2, s); y = s.memo['y', ()].read()", "s.memo = {}"),
    ("s.scratch[y, x] = y * 3; y = s.scratch[y, x]; s.scratch = {}", "s.held = s.scratch"),
    ("s.anchors = [a.to(x.dtype) for a in s.anchors]; y = y + s.anchors[0]", "s.anchors = [torch.zeros(2)]"),
    ("batch['y'] = y + batch.pop('extra')", "pass"),
]


def shown(value):
    """A value that `==` can compare."""
    if isinstance(value, Lazy):
        return shown(value.shown())
    if isinstance(value, dict):
        return sorted(((shown(key), shown(item)) for key, item in value.items()), key=repr)
    if isinstance(value, list | tuple):
        return [shown(item) for item in value]
    is_inexact = isinstance(value, torch.Tensor | float)
    return (
        (type(value).__name__, np.round(torch.as_tensor(value).tolist(), 3).tolist()) if is_inexact else value
    )


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 200), marks=pytest.mark.slow)])
def test_random_habits_leave_what_eager_leaves(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        habits = list(dict.fromkeys([HABITS[seed % len(HABITS)], *rng.sample(HABITS, 2)]))
        lines = [part for line, _ in habits for part in line.split("; ")]
        source = "\n    ".join(["def step(batch):", "y = x = batch['x']", *lines, "return y"])
        scopes = [{**globals(), "s": new_state()} for _ in range(2)]
        for scope in scopes:
            exec(source, scope)
        _, ours = strictly(scopes[0]["step"])
        for call in range(10):
            batch = {"x": torch.tensor([rng.randrange(4), 1.0], dtype=torch.float64), "extra": torch.ones(2)}
            twin = copy.copy(batch)
            results = [[ours(batch), batch], [scopes[1]["step"](twin), twin]]
            found, expected = (shown([x, vars(scope["s"])]) for x, scope in zip(results, scopes))
            assert found == expected, (source, call)
            if rng.random() < 0.3:
                meddling = rng.choice(habits)[1]
                for scope in scopes:
                    exec(meddling, scope)


def test_a_mode_that_the_caller_keeps_switching_back_is_traced_twice(caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).requires_grad_(False)
    twin = copy.deepcopy(model)
    trainer, ours = strictly(lambda x: model.train()(x))
    with caplog.at_level("DEBUG", "nnf_trainer"):
        for call, x in enumerate(torch.randn(12, 4, 2)):
            model.train(call % 3 == 2)
            torch.testing.assert_close(ours(x), twin(x))
            assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert compilations(trainer) == 1 and caplog.text.count("kept the program") == 1


def test_a_batch_keeps_its_own_entries():
    def add_feature(features):
        features["moved"] = features.pop("ids")
        features["embedding"] = features["moved"] * 2

    ids, options = torch.ones(2), {"n": 1}
    features = {"ids": ids, "options": options}
    strictly(add_feature)[1](features)
    assert list(features) == ["options", "moved", "embedding"] and features["embedding"].tolist() == [2, 2]
    assert features["moved"] is ids and features["options"] is options


def test_numbers_reach_generated_code():
    state = types.SimpleNamespace(calls=0)

    def step(x):
        state.calls += 1
        return x * math.sqrt(state.calls) + state.calls

    trainer, ours = strictly(step, engine="native")
    results = [ours(torch.ones((), dtype=torch.float64)) for _ in range(4)]
    assert [x.item() for x in results] == [math.sqrt(n) + n for n in (1, 2, 3, 4)]
    assert compilations(trainer) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RetinaNet", "FCOS"])
def test_a_detector_compiles_with_its_loss(name):
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    detector = getattr(detection, name)(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.detector = detector

        def forward(self, images, targets):
            return sum(self.detector(images, targets).values())

    twins = Twins(WithLoss(), optimizer=lambda x: torch.optim.SGD(x, 1e-3), rtol=1e-3, atol=1e-4)
    for _ in range(4):
        corners = 8 * torch.rand(2, 2, 2)
        boxes = torch.cat([corners, corners + 12 + 8 * torch.rand(2, 2, 2)], -1)
        twins.step(
            list(torch.rand(2, 3, 32, 32)), [{"boxes": x, "labels": torch.randint(3, (2,))} for x in boxes]
        )


def test_a_tensor_that_each_call_replaces_is_bound_alone(monkeypatch):
    state = types.SimpleNamespace(total=torch.zeros(2), sums=torch.zeros(2))

    @nnf_trainer.compile(strict=True)
    def step(x):
        state.sums.add_(x)
        state.total = state.total + state.sums

    for _ in range(3):
        step(torch.ones(2))
    with monkeypatch.context() as patch:
        patch.delattr(State, "_bind")
        step(torch.ones(2))
    assert state.total.tolist() == [10, 10]
    state.total = state.sums[:]  # which the step writes before it reads it
    step(torch.ones(2))
    assert state.total.tolist() == [10, 10]


def test_a_mean_of_items_is_verified_as_a_float():
    step = nnf_trainer.compile(lambda x: np.mean([x.exp().sum().item(), 1.0]), strict=True)
    for x in torch.randn(4, 999, generator=torch.Generator().manual_seed(0)):
        assert type(mean := step(x)) is np.float64
        assert mean == pytest.approx((x.exp().sum().item() + 1) / 2, rel=1e-5)
