"""Fits the weights of the matmul's cost model to this processor: `python -m benchmarks.fit_cycles`.

It trains some random layers, and times several blockings of each of their products. An estimate is linear in
the weights, so they come from least squares on how the blockings of one product differ. Paste them into
backends/cpu/cores.py.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from scipy.optimize import nnls

from nnf_trainer.backends import cpu
from nnf_trainer.backends.base import Options
from nnf_trainer.backends.cpu import cycles, kernels, tiling
from nnf_trainer.backends.cpu.blocking import Blocking
from nnf_trainer.backends.cpu.building import Builder
from nnf_trainer.backends.cpu.compiler import find_compiler
from nnf_trainer.backends.cpu.cores import Weights, core_of
from nnf_trainer.backends.cpu.executable import Native
from nnf_trainer.backends.cpu.machine import Machine
from nnf_trainer.backends.cpu.manifest import Manifest
from nnf_trainer.graph import autodiff, convolution, ops
from nnf_trainer.graph.ir import Graph, Node, Shape
from nnf_trainer.schedule.program import Kernel

NAMES = [field.name for field in dataclasses.fields(Weights)]
_WORK = range(2_000_000, 500_000_000)  # multiply-adds of a layer's forward pass
_FURTHEST = 1.3  # a blocking is timed only if its estimate is within this factor of the best
_PULL = 0.15  # towards the present weights, which decides those that no timing does
_SMALL_WEIGHT = 0.2  # a smaller one is pulled as this would be. So give a new one a rough guess first
_SMALL_ERROR = 0.03  # larger errors count by their size and not its square, so that outliers do not decide
_REWEIGHINGS = 4
_OPTIONS = Options(torch.device("cpu"), fed=())


class Layer(NamedTuple):
    apply: Callable[[Node, Node], Node]
    x: Shape
    weight: Shape
    work: int


class Timing(NamedTuple):
    plan: Blocking
    epilogue: cycles.Epilogue
    seconds: float


def _dense(chance: random.Random) -> Layer:
    rows = chance.choice((32, 64, 200, 256, 512, 1000, 1024, 2048, 3000, 8192))
    inputs, outputs = chance.choices((32, 48, 64, 128, 192, 256, 300, 384, 512, 768, 1024, 1536, 2048), k=2)
    work = rows * inputs * outputs
    return Layer(lambda x, w: ops.matmul(x, ops.transpose(w)), (rows, inputs), (outputs, inputs), work)


def _batched(chance: random.Random) -> Layer:
    batch, (rows, depth, columns) = chance.choice((16, 48, 96)), chance.choices((32, 50, 64, 128, 256), k=3)
    return Layer(ops.matmul, (batch, rows, depth), (batch, depth, columns), batch * rows * depth * columns)


def _convolution(chance: random.Random) -> Layer:
    batch, side, stride = chance.choice((4, 8, 32)), chance.choice((8, 14, 32, 64)), chance.choice((1, 1, 2))
    inputs, outputs = chance.choices((3, 16, 32, 64, 128, 256), k=2)

    def apply(x: Node, w: Node) -> Node:
        result = convolution.conv(ops.move_axis(x, -1, 1), w, (stride, stride), (1, 1), (1, 1), 1)
        return ops.move_axis(result, 1, -1)

    work = batch * (side // stride) ** 2 * 9 * inputs * outputs
    return Layer(apply, (batch, side, side, inputs), (outputs, inputs, 3, 3), work)


def _layers() -> Iterator[Layer]:
    chance = random.Random(0)
    while True:
        for kind in (_dense, _convolution, _dense, _batched, _dense):
            while (layer := kind(chance)).work not in _WORK:
                pass
            yield layer


def _training_graph(layer: Layer) -> Graph:
    x, w = ops.placeholder("x", layer.x, torch.float32), ops.placeholder("w", layer.weight, torch.float32)
    y = layer.apply(x, w)
    g = ops.placeholder("g", y.shape, y.dtype)
    dx, dw = autodiff.gradients([y], [g], [x, w])
    results = {"y": ops.placeholder("y", y.shape, y.dtype), "dx": ops.placeholder("dx", x.shape, x.dtype)}
    inputs = {"x": x, "w": w, "g": g, **results}  # as state, results need no new memory
    return Graph(inputs, {}, {"y": y, "dx": dx, "w": w - dw * 1e-6})


class _TimedBuilder(Builder):
    """Makes only the code that a report times, and only once."""

    @functools.cached_property
    def _timed(self) -> Manifest:
        return super().manifest(one_by_one=True)

    def manifest(self, one_by_one: bool = False) -> Manifest:
        return self._timed


def _candidates(kernel: Kernel, machine: Machine, count: int) -> list[Blocking]:
    """The present choice, and others at random."""
    epilogue, weights = tiling.epilogue_of(kernel), core_of(machine).weights
    plans = tiling.plausible(*tiling.factors_of(kernel, machine), machine, in_loop=False)
    estimates = {plan: cycles.estimate(plan, machine.threads, epilogue, weights) for plan in plans}
    best, *others = sorted(estimates, key=estimates.__getitem__)
    near = [plan for plan in others if estimates[plan] <= _FURTHEST * estimates[best]]
    return [best, *random.Random(0).sample(near, min(len(near), count - 1))]


class Trial:
    """One program, which takes a layer's step again and again, with other blockings each time."""

    def __init__(self, layer: Layer, blockings: int) -> None:
        graph = _training_graph(layer)
        once = cpu.lower(graph, _OPTIONS)
        program = dataclasses.replace(once, steps=once.steps * blockings)
        self._steps, self._inputs = once.steps, graph.inputs
        self._plans: dict[int, list[Blocking]] = {}  # by the kernel's id
        uses: collections.Counter[int] = collections.Counter()

        def choose(kernel: Kernel, machine: Machine, in_loop: bool) -> Blocking:
            if id(kernel) not in self._plans:
                self._plans[id(kernel)] = _candidates(kernel, machine, blockings)
            plans = self._plans[id(kernel)]
            uses[id(kernel)] += 1
            return plans[(uses[id(kernel)] - 1) % len(plans)]

        self._builder = _TimedBuilder(lambda: program, find_compiler())
        with mock.patch.object(kernels, "choose_tiling", choose):
            self._manifest = self._builder.manifest()
        self._least = np.full((blockings, len(once.steps)), np.inf)

    def run(self) -> None:
        executable = Native(self._manifest, _OPTIONS, self._builder)
        executable.bind({name: torch.randn(x.shape) for name, x in self._inputs.items()})
        seconds = [step.seconds for step in executable.report([]).steps]
        self._least = np.minimum(self._least, np.reshape(seconds, self._least.shape))

    def timings(self) -> Iterator[list[Timing]]:
        """For each product, the least times so far."""
        for kernel, seconds in zip(self._steps, self._least.T):
            if plans := self._plans.get(id(kernel)):
                yield [Timing(plan, tiling.epilogue_of(kernel), x) for plan, x in zip(plans, seconds)]


class Product(NamedTuple):
    """A row for each blocking."""

    counts: np.ndarray  # of what each weight is for
    seconds: np.ndarray

    @staticmethod
    def of(found: Sequence[Timing], threads: int) -> "Product":
        nothing = dict.fromkeys(NAMES, 0.0)
        units = [Weights(**nothing | {name: 1}) for name in NAMES]
        with mock.patch.object(cycles, "_SLOWEST_CORE", 1):  # the least times are of undisturbed cores
            counts = [[cycles.estimate(x.plan, threads, x.epilogue, unit) for unit in units] for x in found]
        return Product(np.array(counts), np.array([x.seconds for x in found]))


def fitted(products: Sequence[Product], present: np.ndarray) -> np.ndarray:
    """The clock's rate is unknown, so the weights keep the scale of the present ones."""
    rate = np.median(np.concatenate([x.counts @ present / x.seconds for x in products]))
    rows = np.vstack([(x.counts - x.counts.mean(0)) / (rate * x.seconds.mean()) for x in products])
    wanted = np.concatenate([x.seconds / x.seconds.mean() - 1 for x in products])
    pull, trust = _PULL * np.diag(1 / np.maximum(present, _SMALL_WEIGHT)), np.ones(len(wanted))
    # This one is the unit, and the blockings that are timed hardly differ in it.
    pull[NAMES.index("bottleneck")] *= 100
    for _ in range(_REWEIGHINGS):
        weights = nnls(np.vstack([rows * trust[:, None], pull]), np.append(wanted * trust, pull @ present))[0]
        trust = np.sqrt(_SMALL_ERROR / np.maximum(_SMALL_ERROR, abs(rows @ weights - wanted)))
    return weights


def regret(products: Sequence[Product], weights: np.ndarray) -> float:
    """How much slower the blocking that these weights choose is than the fastest, on average."""
    return float(np.mean([x.seconds[np.argmin(x.counts @ weights)] / x.seconds.min() for x in products])) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=50)
    parser.add_argument("--blockings", type=int, default=16)
    parser.add_argument("--sweeps", type=int, default=5)
    args = parser.parse_args()
    machine = find_compiler().machine(torch.get_num_threads())
    trials = [Trial(layer, args.blockings) for layer in itertools.islice(_layers(), args.layers)]
    for trial in trials * args.sweeps:  # minutes apart, since a shared core is slow for that long
        trial.run()
    products = [Product.of(x, machine.threads) for trial in trials for x in trial.timings()]
    present = np.array(dataclasses.astuple(core_of(machine).weights))
    print(*(f"{name}={weight:.2g}," for name, weight in zip(NAMES, fitted(products, present))), sep="\n")
    unseen, weights = products[::2], fitted(products[1::2], present)
    print(f"Slower than the best blocking: {regret(unseen, present):.1%} now,", end=" ")
    print(f"and {regret(unseen, weights):.1%} with weights that were fitted to other products")


if __name__ == "__main__":
    main()
