"""Any torch operator as a pure function, and a call to it as text that an ONNX attribute can hold.

The results of an operator, seen this way, are the new tensors that it returns and then those that it writes.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import UnsupportedError
from ..graph.calls import storable
from ..support import trees
from ..support.private.dispatch import OpOverload, schema
from .values import Value

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# Operators that neither raise on any values nor wait for the device.
_INFALLIBLE = re.compile(
    r"aten\.(_?upsample_\w+|(_?adaptive_)?(max|avg)_pool\w+|grid_sampler_\w+|\w+_pad\dd(_backward)?"
    r"|(convolution|native_\w+_norm|unfold)_backward|sort|topk|cum(prod|max|min)|prod|im2col|col2im)\.\w+"
)
# Besides pointwise ones and views, the operators that are known not to mind their operands' strides.
_TAKES_ANY_STRIDES = re.compile(rf"(?!.*nearest)({_INFALLIBLE.pattern})")
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")


def bound(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return {**dict(zip((argument.name for argument in schema(op).arguments), args)), **kwargs}


@functools.cache
def _written_names(op: OpOverload) -> list[str]:
    return [a.name for a in schema(op).arguments if a.alias_info is not None and a.alias_info.is_write]


def written(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Any]:
    """The tensors among the arguments that `op` writes to."""
    names = _written_names(op)
    if schema(op).name in _BATCH_NORMS and bound(op, args, kwargs)["training"]:
        names = ["running_mean", "running_var", *names]  # their schemas do not say so
    if not names:
        return []
    given = bound(op, args, kwargs)
    return trees.tensors_in([given.get(name) for name in names])


def results(returned: Any, targets: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The new tensors among those returned, and then `targets`, which were written."""
    target_ids = set(map(id, targets))
    new = [x for x in trees.tensors_in(returned) if id(x) not in target_ids]
    return [*new, *targets]


def _sibling(op: OpOverload, name: str, fits: Callable[[OpOverload], bool]) -> OpOverload | None:
    """An overload of `name` that fits, and has the arguments of `op` but for `out` and `generator`."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        kept = [a for a in schema(overload).arguments if not a.is_out and a.name != "generator"]
        return [(a.name, str(a.type)) for a in kept]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if fits(o) and signature(o) == signature(op)), None)


@functools.cache
def functional(op: OpOverload) -> OpOverload | None:
    """The counterpart of an in-place or `out=` operator that returns what this one writes."""
    if not schema(op).is_mutable:
        return None
    name = op.overloadpacket.__name__
    is_augmented = name.startswith("__i")  # such as `__iand__`, whose counterpart is `__and__`
    pure_name = f"__{name[3:]}" if is_augmented else name.removesuffix("_")
    return _sibling(op, pure_name, lambda overload: not schema(overload).is_mutable)


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def seedable(op: OpOverload) -> OpOverload | None:
    """The form of a random operator that takes a generator."""

    def fits(overload: OpOverload) -> bool:
        names = [argument.name for argument in schema(overload).arguments]
        return "generator" in names and _written_names(overload) == _written_names(op)

    return _sibling(op, op.overloadpacket.__name__, fits)


def generator_from(draws: torch.Tensor) -> torch.Generator:
    """A generator that two uniform draws determine."""
    low, high = (int(draw * 2**24) for draw in draws.tolist())
    return torch.Generator(draws.device).manual_seed(high << 24 | low)


def mapped(function: Callable[[Any], Any], kind: type, argument: Any) -> Any:
    """An operator's argument, or a list or dict of them, with `function` applied to those of one kind."""
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, list | tuple):
        return [mapped(function, kind, item) for item in argument]
    if isinstance(argument, dict):
        return {key: mapped(function, kind, item) for key, item in argument.items()}
    return argument


def describe(
    op: OpOverload,
    args: Args,
    kwargs: Kwargs,
    draws: Value | None = None,
    strides: Sequence[Sequence[int]] = (),
) -> tuple[str, list[Value]]:
    """The call as JSON, and its tensor inputs. `draws` seeds a random operator.

    At run time the inputs are contiguous. An operator that may depend on strides gets copies with `strides`.
    """
    inputs: list[Value] = []
    is_indifferent = torch.Tag.pointwise in op.tags or op.is_view or _TAKES_ANY_STRIDES.fullmatch(str(op))
    wanted = iter(() if is_indifferent else strides)

    def encode(argument: Any) -> dict[str, Any]:
        if isinstance(argument, Value):
            inputs.append(argument)
            tensor = {"pairs" if argument.dtype.is_complex else "input": len(inputs) - 1}
            own = next(wanted, None)
            is_as_given = own is None or _is_contiguous(argument.shape, own)
            return tensor if is_as_given else {"tensor": tensor, "strides": own}
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(argument).removeprefix("torch.")}
        if isinstance(argument, torch.device):
            return {"device": None}
        if isinstance(argument, complex):
            return {"complex": [argument.real, argument.imag]}
        raise UnsupportedError(f"{op} takes a {type(argument).__name__}, which cannot be exported")

    return json.dumps([str(op), args, list(kwargs.items()), draws], default=encode), inputs


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = enumerate(zip(shape, strides, strict=True))
    return 0 in shape or all(size == 1 or stride == math.prod(shape[i + 1 :]) for i, (size, stride) in axes)


def _restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides)
    # An expanded axis has only one element to write.
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once] = tensor[once]
    return copy


@storable
@dataclass(frozen=True)
class TorchCall:
    """Makes the call that `describe` wrote. Complex tensors come and go as pairs of real numbers."""

    description: str

    @functools.cached_property
    def _parsed(self) -> list[Any]:
        return json.loads(self.description)

    @property
    def __name__(self) -> str:
        return self._parsed[0]

    @property
    def fallible(self) -> bool:
        """Whether it may raise on some values, or wait for the device."""
        return not _INFALLIBLE.fullmatch(self.__name__)

    @functools.cached_property
    def _op(self) -> OpOverload:
        namespace, name, overload = self.__name__.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)

    def __call__(self, *inputs: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
        """The operator's results. One that has none, and can only raise, gives a true scalar."""
        args, pairs, draws = _decoded(self._parsed[1:], inputs, device)
        kwargs = dict(pairs)
        if draws is not None:
            kwargs["generator"] = generator_from(draws)
        targets = written(self._op, args, kwargs)
        if targets:  # the inputs belong to a pure graph, so the writes go to copies
            args, kwargs = mapped(torch.clone, torch.Tensor, (args, kwargs))
            targets = written(self._op, args, kwargs)
        tensors = results(self._op(*args, **kwargs), targets)
        tensors = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
        return tensors or [torch.ones((), dtype=torch.bool, device=device)]


def _decoded(argument: Any, inputs: Sequence[torch.Tensor], device: torch.device) -> Any:
    match argument:
        case list():
            return [_decoded(item, inputs, device) for item in argument]
        case {"input": position}:
            return inputs[position]
        case {"pairs": position}:
            return torch.complex(*inputs[position].unbind(-1))
        case {"tensor": tensor, "strides": strides}:
            return _restrided(_decoded(tensor, inputs, device), strides)
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": _}:
            return device
        case {"complex": parts}:
            return complex(*parts)
    return argument
