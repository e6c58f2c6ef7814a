"""Recurrent layers: one scan for each direction, after one matmul that projects every time step's input."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import UnsupportedError
from ...graph import composites, ops
from ...graph.ir import Node, SymbolicDim, apply, full, reshape
from .context import Context, is_static, sizes_in, upper_bound

_Activation = Callable[[Node], Node]
_ACTIVATIONS: dict[str, _Activation] = {
    "sigmoid": functools.partial(apply, "sigmoid"),
    "tanh": functools.partial(apply, "tanh"),
    "relu": composites.relu,
}


@dataclass(frozen=True)
class _Direction:
    """The weights and activations of one direction."""

    index: int
    input_weight: Node  # (input, gates * hidden)
    hidden_weight: Node  # (hidden, gates * hidden)
    input_bias: Node
    hidden_bias: Node
    gate_order: Sequence[int]  # where each of ONNX's gates is in the weights
    activations: Sequence[_Activation]

    def gates(self, x: Node) -> list[Node]:
        """Splits the last axis into gates, in ONNX's order."""
        chunks = _chunks(x, len(self.gate_order))
        return [chunks[position] for position in self.gate_order]


_Step = Callable[[list[Node], Node], list[Node]]  # from the state and the projected input to the next state
_Cell = Callable[[_Direction], tuple[Node, _Step]]  # also gives the bias to add to the projected input


def _chunks(x: Node, count: int) -> list[Node]:
    size = x.shape[-1] // count
    return [ops.narrow(x, -1, i * size, size) for i in range(count)]


def _before_reordering(x: Node, gates: int) -> tuple[Node, tuple[int, ...]]:
    """The tensor whose blocks of rows were rearranged to make `x`, and where each block of `x` was in it."""
    unchanged = x, tuple(range(gates))
    joins_slices = x.op == "concat" and len(x.inputs) == gates and x.inputs[0].op == "slice"
    if not joins_slices:
        return unchanged
    source = x.inputs[0].inputs[0]
    if source.shape != x.shape:
        return unchanged
    size = x.shape[0] // gates
    blocks = [ops.narrow(source, 0, i * size, size) for i in range(gates)]
    if set(blocks) != set(x.inputs):
        return unchanged
    return source, tuple(blocks.index(piece) for piece in x.inputs)


def _without_reordering(tensors: Sequence[Node], gates: int) -> tuple[Sequence[Node], Sequence[int]]:
    """A direction's weights and biases as a file stores them, and where each of ONNX's gates is in them.

    torch.onnx.export may reorder the gates in the graph itself, which would copy every weight and gradient
    each step. That can be skipped if all are reordered alike. An omitted bias is zeros, and fits any order.
    """
    found = [_before_reordering(x, gates) for x in tensors]
    orders = {order for source, order in found if source.op != "full"}
    if len(orders) != 1:
        return tensors, range(gates)
    return [source for source, _ in found], orders.pop()


def _activation(name: str) -> _Activation:
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name.lower()]


def _clipped(function: _Activation, clip: float) -> _Activation:
    return lambda x: function(apply("minimum", apply("maximum", x, -clip), clip))


def _activations(names: Sequence[str], clip: float | None) -> list[_Activation]:
    """One direction's functions. `clip` bounds what enters the gates, which are the first two.

    An LSTM's third takes its cell state, which onnxruntime leaves unbounded.
    """
    functions = [_activation(name) for name in names]
    if clip is not None:
        functions[:2] = [_clipped(function, clip) for function in functions[:2]]
    return functions


def _are_all(lengths: Node, count: int) -> bool:
    if lengths.op == "full":  # of any batch size
        return lengths.attrs["value"] == count
    return is_static(lengths) and set(sizes_in(lengths)) == {count}


def _sweep(step: _Step, initial: list[Node], inputs: Node, lengths: Node | None, reverse: bool) -> list[Node]:
    """Runs one direction. Gives the hidden state at every time, and then the last value of each state.

    Past a sequence's length its state stays as it is, and its output is zero. As in onnxruntime, the last
    states of an empty sequence are zeros, and not the initial ones.
    """
    count = inputs.shape[0]
    if isinstance(count, SymbolicDim):  # a scan has a fixed length, so the steps past the end are masked
        lengths = lengths or full(inputs.shape[1:2], count, torch.int32)
        padded = ops.take(inputs, ops.iota(upper_bound(count)), 0)
        history, *last_states = _sweep(step, initial, padded, lengths, reverse)
        return [ops.narrow(history, 0, 0, count), *last_states]
    if count == 0:
        return [full((0, *initial[0].shape), 0, inputs.dtype), *map(ops.zeros_like, initial)]
    # A scan stacks each state's initial value too: first, or last when it runs in reverse.
    first_output, last_state = (0, 0) if reverse else (1, count)
    if lengths is None or _are_all(lengths, count):
        stacks = ops.scan(lambda state, items: step(state, items[0]), initial, [inputs], count, reverse)
        history = ops.narrow(stacks[0], 0, first_output, count)
        return [history, *(ops.select(stack, 0, last_state) for stack in stacks)]

    def masked_step(state: list[Node], items: list[Node]) -> list[Node]:
        projected, is_active = items
        return [ops.where(is_active, new, old) for new, old in zip(step(state, projected), state)]

    lengths = reshape(lengths, (lengths.size, 1))
    active = ops.positions((count, 1, 1), 0, lengths.dtype) < lengths
    stacks = ops.scan(masked_step, initial, [inputs, active], count, reverse)
    history = ops.where(active, ops.narrow(stacks[0], 0, first_output, count), 0)
    return [history, *(ops.where(lengths > 0, ops.select(stack, 0, last_state), 0) for stack in stacks)]


def _direction(
    index: int, w: Node, r: Node, bias: Node, gate_order: Sequence[int], activations: Sequence[_Activation]
) -> _Direction:
    """One direction's share of the op's inputs. With no `gate_order`, they are in ONNX's own."""
    tensors: Sequence[Node] = [ops.select(packed, 0, index) for packed in (w, r, *_chunks(bias, 2))]
    if not gate_order:
        tensors, gate_order = _without_reordering(tensors, gates=r.shape[1] // r.shape[2])
    input_weight, hidden_weight, input_bias, hidden_bias = tensors
    weights = ops.transpose(input_weight), ops.transpose(hidden_weight)
    return _Direction(index, *weights, input_bias, hidden_bias, gate_order, activations)


def _layer(
    ctx: Context,
    cell: _Cell,
    default_activations: Sequence[str],
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None,
    lengths: Node | None,
    initial: Sequence[Node | None],
    *,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    stored_weights: tuple[Node, Node, Node | None] | None = None,
    gate_order: Sequence[int] = (),
    **others: object,
) -> list[Node]:
    """What the three ops share. `stored_weights` and their `gate_order` are notes of our own exporter."""
    if others:
        raise UnsupportedError(f"{', '.join(others)} is not supported")
    if stored_weights is not None:
        w, r, bias = stored_weights
    batch_first = layout == 1
    if batch_first:
        x = ops.move_axis(x, 0, 1)
        initial = [None if state is None else ops.move_axis(state, 0, 1) for state in initial]
    if lengths is not None:
        message = f"a sequence length is out of range: the input has {x.shape[0]} steps"
        ctx.check((lengths >= 0) & (lengths <= x.shape[0]), ValueError, message)
    directions, all_gates, width = r.shape
    zeros = full((directions, x.shape[1], width), 0, x.dtype)
    bias = bias or full((directions, 2 * all_gates), 0, x.dtype)
    names = activations or [*default_activations] * directions
    per_direction = len(default_activations)

    sweeps = []
    for index in range(directions):
        own_names = names[index * per_direction : (index + 1) * per_direction]
        own = _direction(index, w, r, bias, gate_order, _activations(own_names, clip))
        offset, step = cell(own)
        projected = ops.matmul(x, own.input_weight) + offset
        states = [ops.select(state or zeros, 0, index) for state in initial]
        sweeps.append(_sweep(step, states, projected, lengths, reverse=direction == "reverse" or index == 1))

    histories, *last_states = zip(*sweeps)
    history = ops.stack(histories, 1)  # (time, direction, batch, hidden)
    if batch_first:
        return [ops.move_axis(history, 2, 0), *(ops.stack(state, 1) for state in last_states)]
    return [history, *(ops.stack(state, 0) for state in last_states)]


def RNN(
    ctx: Context,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    **attributes: Any,
) -> list[Node]:
    def cell(own: _Direction) -> tuple[Node, _Step]:
        def step(state: list[Node], projected: Node) -> list[Node]:
            (h,), (activation,) = state, own.activations
            return [activation(projected + ops.matmul(h, own.hidden_weight))]

        return own.input_bias + own.hidden_bias, step

    return _layer(ctx, cell, ["Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


def GRU(
    ctx: Context,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Node]:
    def cell(own: _Direction) -> tuple[Node, _Step]:
        gate, squash = own.activations

        def step(state: list[Node], projected: Node) -> list[Node]:
            (h,) = state
            xz, xr, xn = own.gates(projected)
            hz, hr, hn = own.gates(ops.matmul(h, own.hidden_weight) + own.hidden_bias)
            update, reset = gate(xz + hz), gate(xr + hr)
            if linear_before_reset:
                recalled = reset * hn
            else:
                weight, offset = own.gates(own.hidden_weight)[2], own.gates(own.hidden_bias)[2]
                recalled = ops.matmul(reset * h, weight) + offset
            new = squash(xn + recalled)
            return [new + update * (h - new)]

        return own.input_bias, step

    return _layer(ctx, cell, ["Sigmoid", "Tanh"], x, w, r, bias, lengths, [initial_h], **attributes)


def LSTM(
    ctx: Context,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Node]:
    def cell(own: _Direction) -> tuple[Node, _Step]:
        gate, squash_input, squash_output = own.activations

        def peeping_gate(total: Node, position: int, c: Node) -> Node:
            """The input, output or forget gate, for `position` 0, 1 or 2. A peephole lets it see `c`."""
            if peepholes is None:
                return gate(total)
            peephole = _chunks(ops.select(peepholes, 0, own.index), 3)[position]
            return gate(total + peephole * c)

        def step(state: list[Node], projected: Node) -> list[Node]:
            h, c = state
            i, o, f, g = own.gates(projected + ops.matmul(h, own.hidden_weight))
            admitted = peeping_gate(i, 0, c)
            retained = 1 - admitted if input_forget else peeping_gate(f, 2, c)
            c = retained * c + admitted * squash_input(g)
            return [peeping_gate(o, 1, c) * squash_output(c), c]

        return own.input_bias + own.hidden_bias, step

    return _layer(
        ctx, cell, ["Sigmoid", "Tanh", "Tanh"], x, w, r, bias, lengths, [initial_h, initial_c], **attributes
    )
