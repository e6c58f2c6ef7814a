"""Attention and recurrent layers, which are exported before torch picks a kernel for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...graph.ir import broadcast_shapes
from ...onnx_io.notes import Note
from ...onnx_io.values import (
    OnnxNode,
    Value,
    cast,
    concat,
    emit,
    expand,
    integers,
    permute,
    reshape,
    scalar,
    stack,
    take,
    where,
)

# For each kind of cell: its ONNX operator, and where each of ONNX's gates is among torch's.
_CELLS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    kept: Value | None,
    *,
    scale: float,
    causal: bool,
    dropout: float,
    fused: bool,
) -> Value:
    batch = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    inputs = [expand(x, batch + x.shape[-2:]) for x in (q, k, v)]
    is_boolean = mask is not None and mask.dtype == torch.bool
    bias = where(mask, scalar(0, q.dtype), -math.inf) if mask is not None and is_boolean else mask
    shape = (*batch, q.shape[-2], v.shape[-1])
    attrs = {"scale": float(scale), "causal": int(causal), "dropout": float(dropout), "fused": int(fused)}
    return emit("Attention", [*inputs, bias, kept], shape, **attrs)


def _reordered(packed: Value, order: Sequence[int], width: int) -> Value:
    """The same weights with the gates along axis 1 in ONNX's order. A bias holds two sets of them."""
    gates = len(order)
    if gates == 1:
        return packed
    starts = [(first + gate) * width for first in range(0, packed.shape[1] // width, gates) for gate in order]
    return take(packed, integers(start + row for start in starts for row in range(width)), 1)


def recurrent_layer(
    cell: str, x: Value, states: Sequence[Value], weights: Sequence[Value], lengths: Value | None = None
) -> list[Value]:
    """The outputs and last states of one layer, from time-major `x`. `weights` are in torch's order.

    Each sequence of the batch ends at its entry of `lengths`, which are int32.
    """
    op, gate_order = _CELLS[cell]
    directions, batch, width = states[0].shape
    steps = x.shape[0]

    # Each direction has an input weight, a hidden weight, and then two biases or none.
    per_direction = len(weights) // directions
    input_weight, hidden_weight, *biases = (stack(weights[i::per_direction]) for i in range(per_direction))
    stored = [input_weight, hidden_weight, concat(biases, 1) if biases else None]
    # Other runtimes read these copies. The importer follows the notes to the weights themselves.
    standard = [None if packed is None else _reordered(packed, gate_order, width) for packed in stored]
    attrs: dict[str, Any] = {
        "hidden_size": width,
        "direction": "bidirectional" if directions == 2 else "forward",
        "stored_weights": Note(stored),
        "gate_order": Note(gate_order),
    }
    if cell == "gru":
        attrs["linear_before_reset"] = 1
    if cell == "rnn_relu":
        attrs["activations"] = ["Relu"] * directions

    inputs = [x, *standard, lengths, *(cast(state, x.dtype) for state in states)]
    shapes = [(steps, directions, batch, width), *(state.shape for state in states)]
    y, *last = OnnxNode(op, inputs, [(shape, x.dtype) for shape in shapes], **attrs).outputs
    return [reshape(permute(y, (0, 2, 1, 3)), (steps, batch, directions * width)), *last]
