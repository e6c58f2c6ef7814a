"""The operators that training needs and ONNX lacks, and how each is imported.

| Operator | Meaning |
|---|---|
| `StopGradient` | Its inputs, through which no gradient flows. |
| `CustomGradient` | Values with a `backward` graph of their own, as `ops.custom_gradient`. |
| `Gradient` | A backward pass, as `training_ops.gradient`. |
| `Leaf` | What a `Gradient` takes for a tensor that is no input, as `training_ops.leaf`. |
| `Update` | A step of one of torch's optimizers, as `training_ops.update`. |
| `Call` | A torch operator with no rule of ours, as `torch_calls.describe` writes it. |
| `Collective` | An exchange between ranks. Its second result orders it before the next. |
| `DataParallel` | A stage of a `DistributedDataParallel` wrapper, ordered likewise: see `WrapperCall`. |
| `Check` | Unless its input is true, the program raises `error(message)` and writes nothing. |
| `Uniform` | Draws from [0, 1), given by an int32[2] seed, which is an input, and a stream number. |
| `Attention` | Scaled dot-product attention, which joined the standard after opset 21, with dropout's mask. |
| `SparseGather` | Rows of a table whose gradient torch keeps sparse, as `tables.sparse_lookup`. |
| `Log1p`, `Expm1` | Exact near zero. |

A detail that a standard op lacks, such as an exact float, is no operator: see `notes.py`.
"""

import json
from collections.abc import Callable
from typing import Any

import onnx
import torch

from ..graph import attention, ops, randomness, tables, training_ops
from ..graph.ir import Body, Node, Slot
from . import collectives, data_parallel, torch_calls
from .rules import pointwise
from .rules.context import Context, ints, torch_dtype

DOMAIN = "nnf_trainer"
_ERRORS = {
    error.__name__: error
    for error in (IndexError, ValueError, RuntimeError, AssertionError, ZeroDivisionError)
}


def as_real(type_: ops.Type) -> ops.Type:
    """A complex tensor is held as pairs of real numbers, along one more axis."""
    shape, dtype = type_
    return ((*shape, 2), dtype.to_real()) if dtype.is_complex else type_


def StopGradient(ctx: Context, *values: Node) -> list[Node]:
    return [ops.stop_gradient(x) for x in values]


def CustomGradient(ctx: Context, *inputs: Node, backward: onnx.GraphProto) -> list[Node]:
    """Its inputs are the values, one source for each result of `backward`, and what `backward` reads."""
    first_source = ctx.outputs
    first_saved = first_source + len(backward.output)
    values, sources, saved = inputs[:first_source], inputs[first_source:first_saved], inputs[first_saved:]
    # The backward graph takes what it reads, and then a cotangent of the type of each value.
    params = [ops.param(i, x.shape, x.dtype) for i, x in enumerate([*saved, *values])]
    body = Body(tuple(params), tuple(ctx.subgraph(backward, params)))
    return ops.custom_gradient(values, sources, saved, body)


def Gradient(ctx: Context, *operands: Node, sections: tuple[int, ...]) -> list[Node]:
    return training_ops.gradient(operands, sections)


def Leaf(ctx: Context, shape: Node, *, dtype: int, number: int) -> Node:
    return training_ops.leaf(number, ints(shape), torch_dtype(dtype))


def Update(
    ctx: Context, *operands: Node, optimizer: str, options: str, state: str, on_cpu: int
) -> list[Node]:
    """`options` and `state` are names with spaces between them."""
    return training_ops.update(operands, optimizer, (*options.split(),), (*state.split(),), bool(on_cpu))


def Call(ctx: Context, *inputs: Node, description: str, shapes: str, dtypes: tuple[int, ...]) -> list[Node]:
    types = [(tuple(shape), torch_dtype(dtype)) for shape, dtype in zip(json.loads(shapes), dtypes)]
    slots = tuple(Slot(position) for position in range(len(inputs)))
    call = torch_calls.TorchCall(description)
    return ops.call(call, inputs, types, slots, (("device", None),), fallible=call.fallible)


def Collective(ctx: Context, x: Node, *after: Node, kind: str, group: str, source: int) -> list[Node]:
    exchange = collectives.Exchange(kind, group, source)
    types = [(exchange.shape(x.shape), x.dtype), ((), torch.bool)]
    return ops.call(exchange, [x, *after], types, (Slot(0),))


def DataParallel(
    ctx: Context, after: Node, *tensors: Node, wrapper: int, is_backward: int, has_grad: int, averages: int
) -> list[Node]:
    call = data_parallel.WrapperCall(wrapper, bool(is_backward), bool(has_grad), bool(averages))
    types = [(x.shape, x.dtype) for x in (*tensors, after)]
    return ops.call(call, [after, *tensors], types, tuple(map(Slot, range(len(types)))))


def Check(ctx: Context, holds: Node, *, error: str, message: str) -> list[Node]:
    ctx.check(holds, _ERRORS[error], message)
    return []


def Uniform(ctx: Context, seed: Node, shape: Node, counters: Node | None = None, *, stream: int) -> Node:
    """A draw is a hash of the seed, the stream and a counter, which by default is the element's position."""
    return randomness.uniform(seed, stream, tuple(ints(shape)), counters)


def Attention(
    ctx: Context,
    q: Node,
    k: Node,
    v: Node,
    bias: Node | None = None,
    kept: Node | None = None,
    *,
    scale: float,
    causal: int,
    dropout: float = 0.0,
    fused: int = 1,
) -> Node:
    gain = 1 / (1 - dropout)
    return attention.Attention(q, k, v, scale, bool(causal), bias, kept, gain, fused=bool(fused)).node()


def SparseGather(ctx: Context, table: Node, index: Node, counted: Node) -> Node:
    return tables.sparse_lookup(table, index, counted)


_OPERATORS = StopGradient, CustomGradient, Call, Collective, Check, Uniform, Attention, SparseGather
RULES: dict[str, Callable[..., Any]] = {rule.__name__: rule for rule in _OPERATORS}
RULES |= {rule.__name__: rule for rule in (Gradient, Leaf, Update, DataParallel)}
RULES |= {"Log1p": pointwise.Log1p, "Expm1": pointwise.Expm1}  # standard only after our opset
