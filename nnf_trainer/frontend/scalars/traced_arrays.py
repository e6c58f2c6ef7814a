"""What a step function gets in a trace for a NumPy array of its batch, or from `tensor.numpy()`."""

import dis
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...support.patches import Patch
from ..tracing.tracer import current_trace
from .symbolic_numbers import is_symbolic

_CAUSE = "a tensor's values are read in Python, by NumPy. Compute with tensors instead"
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", *(["BINARY_OP"] if sys.version_info >= (3, 14) else []))
_ARITHMETIC = ("add", "sub", "mul", "truediv")
_OTHER_OPERATORS = ("floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHER_METHODS = (
    "lt le gt ge eq ne abs invert bool int float index repr contains setitem array array_function"
)


class TracedArray:
    """It can become a tensor, and do the little that means the same in NumPy and torch. All else refuses."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return numpy.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.dim()

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> numpy.dtype[Any]:
        return numpy.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __len__(self) -> int:
        """Torch looks into any sequence that indexes a tensor, and leaves an error of an entry pending."""
        caller = sys._getframe(1)
        is_index = dis.opname[caller.f_code.co_code[caller.f_lasti]] in _SUBSCRIPTS
        return 0 if is_index else len(self.tensor)

    def astype(self, dtype: Any) -> "TracedArray":
        return TracedArray(self.tensor.to(getattr(torch, numpy.dtype(dtype).name), copy=True))

    def copy(self) -> "TracedArray":
        return TracedArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def reshape(self, *shape: Any) -> "TracedArray":
        return TracedArray(self.tensor.reshape(*shape))

    def squeeze(self) -> "TracedArray":
        return TracedArray(self.tensor.squeeze())

    def flatten(self) -> "TracedArray":
        return self.copy().reshape(-1)

    def item(self) -> Any:
        return self.tensor.item() if self.size == 1 else _refuse()

    def __getitem__(self, key: Any) -> "TracedArray":
        parts = key if type(key) is tuple else (key,)
        is_basic = all(type(x) in (int, slice) or x is None or x is ... for x in parts)
        picked = self.tensor[key] if is_basic else None
        return TracedArray(picked) if picked is not None and picked.dim() else _refuse()

    def __getattr__(self, name: str) -> Any:
        if hasattr(numpy.ndarray, name):
            current_trace().refuse(_CAUSE)
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    """The trace notes the cause too, since code in C may swallow the error."""
    current_trace().refuse(_CAUSE)
    raise UnsupportedError(_CAUSE)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., TracedArray]:
    def method(self: TracedArray, other: Any) -> TracedArray:
        is_alike = type(other) is TracedArray and other.tensor.dtype == self.tensor.dtype
        is_weak = (other.__class__ if is_symbolic(other) else type(other)) in (int, float)
        if not ((is_alike or is_weak) and self.tensor.is_floating_point() and self.ndim):
            _refuse()
        operands = self.tensor, other.tensor if is_alike else other
        return TracedArray(function(*operands[:: -1 if reflected else 1]))

    return method


for _name in (
    *_OTHER_METHODS.split(),
    *(prefix + x for x in (*_ARITHMETIC, *_OTHER_OPERATORS) for prefix in ("", "r", "i")),
):
    setattr(TracedArray, f"__{_name}__", _refuse)
for _name in _ARITHMETIC:
    setattr(TracedArray, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(TracedArray, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))


def array_of(tensor: Tensor, *, force: bool = False) -> TracedArray:
    """For `tensor.numpy()`. Where torch would raise or copy, it refuses."""
    is_shared = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    has_type = hasattr(numpy, str(tensor.dtype).removeprefix("torch."))
    if not (is_shared and has_type) or (tensor.requires_grad and torch.is_grad_enabled() and not force):
        _refuse()
    return TracedArray(tensor.detach())


def as_index(key: Any) -> Any:
    """A tensor's subscript, with tensors for arrays."""
    if type(key) is tuple:
        return tuple(map(as_index, key))
    return key.tensor if type(key) is TracedArray else key


# No function mode sees the following, so they replace torch's for the time of a trace.


@functools.wraps(_FROM_NUMPY := torch.from_numpy)
def _from_numpy(array: Any, /) -> Tensor:
    return array.tensor.detach() if type(array) is TracedArray else _FROM_NUMPY(array)


class LegacyType(type):
    """The metaclass of a replacement for `torch.FloatTensor` and its like. Torch knows those by name."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_of_array = len(args) == 1 and not kwargs and type(args[0]) is TracedArray and args[0].ndim
        return args[0].tensor.detach().to(cls.dtype) if is_of_array else cls.original(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.original)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


FROM_NUMPY = Patch("from_numpy", _from_numpy)
LEGACY_TYPES = [
    Patch(name, LegacyType(f"torch.{name}", (), {"original": getattr(torch, name)}))
    for name in ("FloatTensor", "DoubleTensor", "LongTensor", "IntTensor", "BoolTensor")
]
