"""Random numbers. Each is a hash of a counter under two keys, which come from the seed and a stream."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from . import ops
from .ir import Node, Shape, apply, behind_broadcast, full, toposort
from .op_table import MAPS

_BITS = 24


def uniform(seed: Node, stream: int, shape: Shape, counter: Node | None = None) -> Node:
    """float32 draws from [0, 1). `seed` is int32[2], and each random op of a graph has its own stream."""
    salt = apply("mix", full((), stream + 1, torch.int32))
    first = apply("mix", ops.select(seed, 0, 0) ^ salt)
    second = apply("mix", ops.select(seed, 0, 1) ^ first)
    return _hashed(counter or ops.reshape(ops.iota(math.prod(shape), torch.int32), shape), first, second)


def _hashed(counter: Node, first_key: Node, second_key: Node) -> Node:
    bits = apply("mix", apply("mix", counter ^ first_key) ^ second_key)
    return ops.cast(bits & (2**_BITS - 1), torch.float32) * 2.0**-_BITS


@dataclass(frozen=True)
class RandomMask:
    """`uniform(...) < chance`, taken apart for a kernel that makes the draws itself."""

    counters: Node  # of the first element of each row. They go up by one along the row
    first_key: Node
    second_key: Node
    threshold: int  # an element is true if its bits are less than this

    @property
    def stream(self) -> int:
        (salt,) = (x for x in toposort([self.first_key]) if x.op == "full")
        return salt.attrs["value"] - 1

    @staticmethod
    def of(mask: Node) -> RandomMask | None:
        if mask.op == "reshape" and mask.inputs[0].shape[-1:] == mask.shape[-1:]:
            found = RandomMask.of(mask.inputs[0])
            return found and replace(found, counters=ops.reshape(found.counters, (*mask.shape[:-1], 1)))
        if mask.op != "lt" or mask.inputs[1].op != "full":
            return None
        draws, chance = mask.inputs
        keys, counter = [], draws
        for op in ("mul", "cast", "and", "mix", "xor", "mix", "xor"):
            if counter.op != op:
                return None
            keys += [behind_broadcast(counter.inputs[1])] if op == "xor" else []
            counter = counter.inputs[0]
        second, first = keys
        is_hash = first.size == second.size == 1 and _hashed(counter, first, second) is draws
        if not is_hash or (_step(counter) != 1 and counter.shape[-1] > 1):
            return None
        threshold = math.ceil(chance.attrs["value"] * 2**_BITS)
        # A gather is computed by itself, where a slice would be read from all of the counters, stored.
        counters = ops.gather(counter, full((1,) * counter.rank, 0, torch.int32), -1)
        return RandomMask(counters, first, second, threshold)


def _step(x: Node) -> int | None:
    """By how much an integer grows from one element to the next along the last axis, if that is known."""
    if x.op == "full" or not x.rank or x.shape[-1] == 1:
        return 0
    if x.op == "iota":
        return 1
    if x.op in MAPS:
        steps = list(map(_step, x.inputs))
        if x.op in ("add", "cast") and None not in steps:
            return sum(filter(None, steps))
        if x.op == "mul" and x.inputs[1].attrs.get("value") == 1:
            return steps[0]
        return 0 if set(steps) == {0} else None
    keeps_rows = (
        x.op == "broadcast"
        or (x.op == "slice" and x.attrs["step"] == 1)
        or (x.op == "reshape" and x.inputs[0].shape[-1] % x.shape[-1] == 0)
    )
    return _step(x.inputs[0]) if keeps_rows else None
