"""Runs a graph op by op in PyTorch: the oracle for generated code, and the constant folder."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import calls, composites, ops
from .ir import FLOAT_MAPS, Body, Node, rewrite, toposort

MIX_FACTORS = (0x7FEB352D, 0x846CA68B)  # with shifts of 16, 15 and 16: Chris Wellons's lowbias32


def _mix(x: Tensor) -> Tensor:
    bits = x.long() & 0xFFFFFFFF
    for shift, factor in zip((16, 15), MIX_FACTORS):
        bits = ((bits ^ (bits >> shift)) * factor) & 0xFFFFFFFF
    return (bits ^ (bits >> 16)).int()


def _division(op: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: op(a, b) if a.is_floating_point() else op(a, b.where(b != 0, 1)).where(b != 0, 0)


def _slice(node: Node, x: Tensor) -> Tensor:
    axis, start, step = (node.attrs[key] for key in ("axis", "start", "step"))
    if step == 1:
        return x.narrow(axis, start, node.shape[axis])
    return x.index_select(axis, start + step * torch.arange(node.shape[axis], device=x.device))


def _window(node: Node, x: Tensor) -> Tensor:
    axis, stride, dilation = (node.attrs[key] for key in ("axis", "stride", "dilation"))
    span = dilation * (node.shape[axis + 1] - 1) + 1
    return x.unfold(axis, span, stride)[..., ::dilation].movedim(-1, axis + 1)


def _clamped(node: Node, x: Tensor, index: Tensor) -> tuple[int, Tensor]:
    axis = node.attrs["axis"]
    return axis, index.long().clamp(0, x.shape[axis] - 1)


_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in FLOAT_MAPS},
    **{op: getattr(torch, op) for op in ("neg", "abs", "add", "sub", "mul", "maximum", "minimum")},
    **{op: getattr(torch, op) for op in ("lt", "le", "eq", "ne", "where", "matmul")},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "div": _division(lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")),
    "rem": _division(torch.fmod),
    "mix": _mix,
}


def _with_attributes(node: Node, x: Any, *others: Tensor) -> Tensor:
    match node.op:
        case "cast":
            return x.to(node.dtype)
        case "reshape":
            return x.reshape(node.shape)
        case "permute":
            return x.permute(node.attrs["order"])
        case "broadcast":
            return x.expand(node.shape)
        case "slice":
            return _slice(node, x)
        case "window":
            return _window(node, x)
        case "concat":
            return torch.cat([x, *others], node.attrs["axis"])
        case "sum":
            return x.sum(node.attrs["axes"], keepdim=True, dtype=node.dtype)
        case "max" | "min":
            return (x.amax if node.op == "max" else x.amin)(node.attrs["axes"], keepdim=True)
        case "gather":
            return x.gather(*_clamped(node, x, others[0]))
        case "scatter_add":
            return x.scatter_add(*_clamped(node, x, others[0]), others[1])
        case "get":
            return x[node.attrs["position"]]
    raise KeyError(f"{node.op} is not a primitive")


def _scan(node: Node, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    body: Body = node.attrs["body"]
    count, reverse = node.attrs["carries"], node.attrs["reverse"]
    carries = operands[:count]
    sequences = operands[count : count + node.attrs["sequences"]]
    invariants = operands[count + len(sequences) :]
    stacks = [[carries[i]] if i < count else [] for i in range(len(body.results))]
    for t in range(node.attrs["length"])[:: -1 if reverse else 1]:
        arguments = [*carries, *(sequence[t] for sequence in sequences), *invariants]
        results = run(body.results, dict(zip(body.params, arguments)), device)
        carries = results[:count]
        for stack, value in zip(stacks, results):
            stack.append(value)
    return [torch.stack(stack[::-1] if reverse else stack) for stack in stacks]


def value_of(node: Node, operands: list[Any], device: torch.device) -> Any:
    match node.op:
        case "full":
            return torch.tensor(node.attrs["value"], dtype=node.dtype, device=device).expand(node.shape)
        case "iota":
            return torch.arange(node.size, device=device).to(node.dtype)
        case "constant":
            return node.attrs["data"].tensor.to(device)
        case "input":
            raise KeyError(f"no value was given for the input {node.attrs['name']!r}")
        case "call":
            return calls.prepare(node.attrs, [x.contiguous() for x in operands], device)()
        case "scan":
            return _scan(node, operands, device)
        case op if op in _PLAIN:
            return _PLAIN[op](*operands)
    return _with_attributes(node, *operands)


def walk(
    roots: Sequence[Node], given: Mapping[Node, Tensor], value: Callable[[Node, list[Any]], Any]
) -> list[Tensor]:
    """Computes each node with `value(node, operands)`, and keeps it only until its last use."""
    values = dict(given)
    nodes = toposort(roots, stop=given)
    uses = collections.Counter([*roots, *(x for node in nodes for x in node.inputs)])
    for node in nodes:
        values[node] = value(node, [values[x] for x in node.inputs])
        for x in node.inputs:
            uses[x] -= 1
            if not uses[x]:
                del values[x]
    return [values[root] for root in roots]


def run(roots: Sequence[Node], given: Mapping[Node, Tensor], device: torch.device) -> list[Tensor]:
    """Evaluates a graph of primitives."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return walk(roots, given, lambda node, operands: value_of(node, operands, device))


def evaluate(
    roots: Sequence[Node], given: Mapping[Node, Tensor] | None = None, device: torch.device | str = "cpu"
) -> list[Tensor]:
    """The values of `roots`. They may share memory with each other and with what was given."""
    return run(rewrite(roots, composites.expand), given or {}, torch.device(device))


def folded(node: Node) -> Node:
    """A node that depends on no input, as a constant."""
    return ops.constant(evaluate([node])[0])
