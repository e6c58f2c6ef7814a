"""Seeded random graphs, and a comparison of a back end with the reference interpreter."""

import math
import random

import torch

from nnf_trainer.backends import reference
from nnf_trainer.backends.base import Options
from nnf_trainer.graph import composites, convolution, ops
from nnf_trainer.graph.autodiff import gradients
from nnf_trainer.graph.ir import Graph, apply

SIZES = (1, 2, 3, 7, 16, 17, 32, 65)


class Builder:
    """Grows a graph one random op at a time. Every value stays of order one."""

    def __init__(self, seed, dtype=torch.float32, prefix=""):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.prefix = dtype, prefix
        self.tensors, self.inputs = {}, {}
        self.values = [self.input(self.shape(self.random.randint(1, 3)))]

    def shape(self, rank):
        while math.prod(shape := [self.random.choice(SIZES) for _ in range(rank)]) > 5000:
            pass
        return shape

    def given(self, tensor):
        name = f"{self.prefix}x{len(self.inputs)}"
        self.tensors[name] = tensor
        self.inputs[name] = ops.placeholder(name, tensor.shape, tensor.dtype)
        return self.inputs[name]

    def input(self, shape):
        return self.given(torch.randn(tuple(shape), generator=self.generator).to(self.dtype))

    def like(self, x):
        same = [y for y in self.values if y.shape == x.shape]
        if self.random.random() < 0.5:
            return self.random.choice(same)
        return self.input([self.random.choice([size, size, 1]) for size in x.shape])

    def unary(self, x, axis):
        op = self.random.choice(["tanh", "sigmoid", "erf", "sin", "neg"])
        return self.random.choice([apply(op, x), composites.gelu(x), apply("log1p", x * x)])

    def binary(self, x, axis):
        y = self.like(x)
        return self.random.choice([x + y, x - y, x * apply("tanh", y), x / (y * y + 1)])

    def select(self, x, axis):
        return ops.where(self.input(x.shape) < 0, x, self.like(x))

    def permute(self, x, axis):
        return ops.permute(x, self.random.sample(range(x.rank), x.rank))

    def reshape(self, x, axis):
        factor = self.random.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        return ops.reshape(x, (factor, x.size // factor))

    def slice(self, x, axis):
        start, step = self.random.randrange(x.shape[axis]), self.random.choice([1, 1, 2, 3, -1, -2])
        return ops.narrow(x, axis, start, len(range(x.shape[axis])[start::step]), step)

    def broadcast(self, x, axis):
        return ops.broadcast(ops.unsqueeze(x, axis), (*x.shape[:axis], 3, *x.shape[axis:]))

    def concat(self, x, axis):
        return ops.concat([x, ops.broadcast(self.like(x), x.shape)], axis)

    def pad(self, x, axis):
        return ops.pad(ops.pad(x, -1, 0, 1), axis, 2, 1, self.random.choice([0, 0.5]))

    def window(self, x, axis):
        return ops.window(x, axis, min(x.shape[axis], 3), self.random.randint(1, 3))

    def reduce(self, x, axis):
        return ops.mean(x, {axis, self.random.randrange(x.rank)})

    def extreme(self, x, axis):
        return ops.reduce(self.random.choice(["max", "min"]), self.input(x.shape), [axis]) + x

    def rows(self, x, axis):
        return self.random.choice(
            [
                composites.softmax(x, axis),
                composites.log_softmax(x, axis),
                composites.normalize(x, [axis], 0.1),
            ]
        )

    def matmul(self, x, axis):
        batch = x.shape[:-2] if self.random.random() < 0.5 else ()
        w = self.input((*batch, x.shape[-1], self.random.choice(SIZES)))
        if self.random.random() < 0.5:
            w = ops.transpose(self.input(ops.transpose(w).shape))
        return ops.matmul(x, w) * x.shape[-1] ** -0.5

    def take(self, x, axis):
        count = self.random.choice([1, 5, 20])
        return ops.take(x, self.given(torch.randint(x.shape[axis], (count,), generator=self.generator)), axis)

    def gather(self, x, axis):
        shape = ops.resized(x.shape, axis, self.random.choice([1, 4]))
        return ops.gather(x, self.given(torch.randint(x.shape[axis], shape, generator=self.generator)), axis)

    def conv(self, x, axis):
        x = ops.reshape(x, (1, 1, 1, 1, *x.shape)[-4:]) if x.rank <= 4 else self.input((2, 4, 5, 5))
        groups = self.random.choice([1, x.shape[1]])
        w = self.input((groups * self.random.choice([1, 3]), x.shape[1] // groups, 3, 2))
        stride = [self.random.randint(1, 2) for _ in range(2)]
        return convolution.conv(x, w, stride, [1, 1], [1, 1], groups) * (w.size // w.shape[0]) ** -0.5

    def scan(self, x, axis):
        x = ops.reshape(
            x,
            (
                x.shape[0],
                -(-x.size // (x.shape[0] * x.shape[-1])) if x.rank > 1 else 1,
                x.shape[-1] if x.rank > 1 else 1,
            ),
        )
        w = self.input((x.shape[-1], x.shape[-1])) * x.shape[-1] ** -0.5

        def step(carries, items):
            h = apply("tanh", ops.matmul(carries[0], w) + items[0])
            return [h, carries[1] * 0.5 + h, h * carries[1]]

        start = [self.input(x.shape[1:]), ops.full(x.shape[1:], 0, x.dtype)]
        return self.random.choice(ops.scan(step, start, [x], x.shape[0], self.random.random() < 0.5))

    def grow(self, count):
        moves = [self.unary, self.binary, self.binary, self.select, self.permute, self.reshape, self.slice]
        moves += [self.broadcast, self.concat, self.pad, self.window, self.reduce, self.extreme, self.rows]
        moves += [self.matmul, self.matmul, self.take, self.gather, self.conv, self.scan]
        while len(self.values) <= count:
            x = self.random.choice(self.values[-3:])
            if x.size > 5000 or x.rank > 4 or max(x.shape) > 200:
                y = ops.narrow(
                    ops.reshape(x, (x.size // x.shape[-1], x.shape[-1])), 0, 0, min(7, x.size // x.shape[-1])
                )
                y = ops.narrow(y, 1, 0, min(65, y.shape[1]))
            else:
                y = self.random.choice(moves)(x, self.random.randrange(x.rank))
            self.values.append(y)


def random_graph(seeds, dtype=torch.float32, count=7):
    """One training graph of several random parts: each has outputs, and updates its inputs in place."""
    inputs, outputs, updates, tensors = {}, {}, {}, {}
    for seed in seeds:
        builder = Builder(seed, dtype, f"s{seed}")
        builder.grow(count)
        result = builder.values[-1]
        weights = {name: x for name, x in builder.inputs.items() if x.dtype == dtype}
        cotangent = builder.input(result.shape)
        for (name, x), g in zip(weights.items(), gradients([result], [cotangent], list(weights.values()))):
            if g is not None:
                updates[name] = x - g * 0.5
        outputs |= {f"s{seed}y": result, f"s{seed}z": builder.random.choice(builder.values)}
        inputs |= builder.inputs
        tensors |= builder.tensors
    return Graph(inputs, outputs, updates), tensors


def assert_agrees(build, graph, tensors, tolerance=2e-5, device="cpu", **options):
    """Runs `graph` once on a back end and on the reference, and compares outputs and state."""
    sides = []
    for make, where in ((build, device), (reference.build, "cpu")):
        state = {name: tensor.to(where, copy=True) for name, tensor in tensors.items()}
        executable = make(graph, Options(torch.device(where), **options))
        executable.bind(state)
        sides.append({**dict(zip(graph.outputs, executable(()))), **state})
    for name, expected in sides[1].items():
        finite = expected[expected.isfinite()].double().abs()
        scale = max(1.0, finite.max().item()) if finite.numel() else 1.0
        bounds = {"rtol": tolerance, "atol": tolerance * scale} if expected.is_floating_point() else {}
        torch.testing.assert_close(
            sides[0][name].cpu(),
            expected,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
            **bounds,
        )
