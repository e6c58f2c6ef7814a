"""Samplers: random operators in terms of uniform draws, for the tracer and for `eager_draws`.

Each random operator of a program, in order, has one stream. A sampler takes that stream, a tensor of the
result's type and the operator's arguments by name. Any other random operator runs in torch, on a generator
that its stream seeds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...support.private.dispatch import OpOverload, assert_later, schema

Uniform = Callable[[Sequence[int]], Tensor]  # float32 multiples of 2 ** -24 in [0, 1); call it once
Given = Mapping[str, Any]
Sampler = Callable[[Uniform, Tensor, Given], Tensor | Sequence[Tensor]]

_RARE = 2**-12  # 24 bits would give a smaller chance with an error of more than that share of it


def _doubles(uniform: Uniform, shape: Sequence[int], count: int = 1) -> Tensor:
    """[count, *shape] multiples of 2 ** -53 in [0, 1). The first begin with the bits of `uniform(shape)`."""
    high, middle, low = uniform((3 * count, *shape)).double().chunk(3)
    return high + middle * 2**-24 + (low * 2**5).floor() * 2**-53


def _uniform(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    draws = _doubles(uniform, like.shape)[0] if like.dtype == torch.float64 else uniform(like.shape)
    low, high = given.get("from", 0), given.get("to", 1)
    if (low, high) == (0, 1) and draws.dtype == like.dtype:
        return draws
    rounded = (draws * (high - low) + low).to(like.dtype)
    return rounded.masked_fill(rounded == high, low)  # as in torch, which keeps the upper end open


def _normal(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    """The Box-Muller transform."""
    radius, angle = (
        _doubles(uniform, like.shape, 2) if like.dtype == torch.float64 else uniform((2, *like.shape))
    )
    mean, deviation = given.get("mean", 0), given.get("std", 1)
    if isinstance(deviation, Tensor):
        assert_later((deviation >= 0).all(), "normal expects all elements of std >= 0.0")
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos() * deviation + mean


def _bernoulli(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    chance = given.get("p", 0.5)
    if isinstance(chance, Tensor):
        assert_later(((chance >= 0) & (chance <= 1)).all(), "bernoulli expects chances from 0 to 1")
        is_fine = chance.dtype == torch.float64 and chance.dim() > 0
    else:
        is_fine = 0 < min(chance, 1 - chance) < _RARE
    return (_doubles(uniform, like.shape)[0] if is_fine else uniform(like.shape)) < chance


def _bernoulli_of_self(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    return _bernoulli(uniform, like, {"p": given["self"]})


def _dropout(uniform: Uniform, like: Tensor, given: Given) -> list[Tensor]:
    keep = 1 if given["train"] is False else 1 - given["p"]
    mask = uniform(like.shape) < keep
    return [given["input"] * mask * (1 / keep if keep else 0), mask]


def _exponential(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    """Small results keep their precision, for their logarithm is the upper tail of Gumbel's distribution."""
    if like.dtype == torch.float64:
        draws = _doubles(uniform, like.shape)[0]
    else:
        high, low = uniform((2, *like.shape))
        draws = (high + low * 2**-24).clamp(max=1 - 2**-24)
    draws = draws.clamp(min=2**-54)  # a result of zero would have no logarithm
    return -(-draws).log1p() / given.get("lambd", 1)


def _integers(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    """Two draws make 48 bits, which is enough for an even choice among 2 ** 32."""
    coarse, fine = uniform((2, *like.shape)).double()
    low = given.get("low", 0)
    return ((coarse + fine * 2**-24) * (given["high"] - low)).long() + low


def _category(uniform: Uniform, like: Tensor, given: Given) -> Tensor:
    """Draws a waiting time at each category's rate. The chance of being shortest is that rate's share."""
    rates = given["self"]
    valid = ((rates >= 0) & (rates < math.inf)).all() & (rates.sum(-1) > 0).all()
    assert_later(valid, "probability tensor contains either inf, nan or element < 0, or sums to 0")
    return (rates / _exponential(uniform, rates, {})).argmax(-1, keepdim=True)


_SAMPLERS: dict[str, Sampler] = {
    **dict.fromkeys(("rand", "rand_like", "uniform", "uniform_"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), _normal),
    **dict.fromkeys(("exponential", "exponential_"), _exponential),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "bernoulli_": _bernoulli,
    "native_dropout": _dropout,
}
SAMPLED = (*_SAMPLERS, "bernoulli", "multinomial")  # the names of the operators that may have a sampler
FOREIGN: set[OpOverload] = set()  # the random operators from outside ATen that have been met


def find(op: OpOverload, given: Given, like: Tensor) -> Sampler | None:
    """The sampler for this call, or None if it has to run in torch."""
    namespace, name = schema(op).name.split("::")
    if namespace != "aten":
        FOREIGN.add(op)
    if namespace != "aten" or like.is_complex():
        return None
    if name == "bernoulli":
        return _bernoulli if "p" in given else _bernoulli_of_self
    if name == "multinomial":
        return _category if given["num_samples"] == 1 else None
    if name.startswith("randint") and (
        isinstance(given["high"], Tensor) or given["high"] - given.get("low", 0) > 2**32
    ):
        return None
    return _SAMPLERS.get(name)
