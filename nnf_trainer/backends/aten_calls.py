"""Matmuls and convolutions as calls to ATen, which hands them to cuBLAS, cuDNN or oneDNN.

Each function on tensors returns new ones, in the layout that its library computes them in.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph import ops
from ..graph.convolution import Geometry
from ..graph.ir import Node, Rewrite, Shape, Slot, behind_broadcast, behind_views


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.matmul(a, b, out=out)


def addmm(bias: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float, out: Tensor | None = None) -> Tensor:
    """`bias` has the shape of the result, or is one row of it."""
    if a.dim() == 2:
        return torch.addmm(bias, a, b, alpha=alpha, beta=beta, out=out)
    return torch.baddbmm(bias, a, b, alpha=alpha, beta=beta, out=out)


def _settings(geometry: Geometry) -> tuple[Any, ...]:
    """The arguments of `torch.convolution`, from `stride` on."""
    padding = [before for before, _ in geometry.padding]
    return geometry.stride, padding, geometry.dilation, False, [0] * len(padding), geometry.groups


def _channels_last(weight: Shape) -> Shape:
    return (weight[0], *weight[2:], weight[1])


def _filters(w: Tensor, geometry: Geometry) -> Tensor:
    return w.view(_channels_last(geometry.weight)).movedim(-1, 1)


def conv(x: Tensor, w: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    y = torch.convolution(x.movedim(-1, 1), _filters(w, geometry), bias, *_settings(geometry))
    return y.movedim(1, -1)


def _conv_gradient(which: int, g: Tensor, x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    """The gradient of `x` if `which` is 0, or of `w` if it is 1. Only the shape of that one is read."""
    operands = (g.movedim(-1, 1), x.movedim(-1, 1), _filters(w, geometry), None)
    wanted = [which == 0, which == 1, False]
    return torch.ops.aten.convolution_backward(*operands, *_settings(geometry), wanted)[which].movedim(1, -1)


def conv_input_grad(g: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    return _conv_gradient(0, g, g.new_empty(geometry.source), w, geometry)


def conv_weight_grad(g: Tensor, x: Tensor, geometry: Geometry) -> Tensor:
    return _conv_gradient(1, g, x, g.new_empty(geometry.weight), geometry)


def library_call(
    function: Callable[..., Any], inputs: Sequence[Node], shapes: Sequence[Shape], *args: Any
) -> list[Node]:
    return ops.call(function, inputs, [(shape, inputs[0].dtype) for shape in shapes], args, fallible=False)


def for_convolution(node: Node, bias: Node | None = None) -> Node | None:
    geometry: Geometry = node.attrs["geometry"]
    if not 1 <= len(geometry.taps) <= 3 or not node.dtype.is_floating_point:
        return None
    # The libraries pad both ends alike, and never cut.
    even = [max(0, min(pair)) for pair in geometry.padding]
    extra = [(before - pad, after - pad) for (before, after), pad in zip(geometry.padding, even)]
    sizes = [size + sum(pair) for size, pair in zip(geometry.source[1:-1], extra)]
    source = (geometry.source[0], *sizes, geometry.source[-1])
    geometry = dataclasses.replace(geometry, source=source, padding=tuple((pad, pad) for pad in even))

    def padded(x: Node, sign: int) -> Node:
        """With the padding that they cannot do, or without it again if `sign` is -1."""
        for axis, (before, after) in enumerate(extra, start=1):
            x = ops.pad(x, axis, sign * before, sign * after)
        return x

    a, b = node.inputs
    arguments = (Slot(0), Slot(1), geometry)
    if node.op == "conv_weight_grad":
        (result,) = library_call(
            conv_weight_grad, [a, padded(b, 1)], [_channels_last(geometry.weight)], *arguments
        )
        return ops.move_axis(result, -1, 1)
    filters = ops.reshape(ops.move_axis(b, 1, -1), (b.size,))  # so that one copy serves both directions
    if bias:
        return library_call(conv, [padded(a, 1), filters, bias], [node.shape], *arguments, Slot(2))[0]
    if node.op == "conv":
        return library_call(conv, [padded(a, 1), filters], [node.shape], *arguments)[0]
    return padded(library_call(conv_input_grad, [a, filters], [source], *arguments)[0], -1)


def for_matmul(node: Node) -> Node:
    return library_call(matmul, node.inputs, [node.shape], Slot(0), Slot(1))[0]


def for_biased(node: Node, library: Rewrite) -> Node | None:
    """One call for a product and its bias, if `library` would take the product by itself."""
    view, bias = node.inputs[0], behind_broadcast(node.inputs[1])
    product = behind_views(view)
    if product.op not in ("matmul", "conv") or not library(product):
        return None
    if product.op == "conv":
        is_by_channel = view is ops.move_axis(product, -1, 1) and bias.size == bias.shape[1] == view.shape[1]
        y = for_convolution(product, ops.reshape(bias, (bias.size,))) if is_by_channel else None
        return y and ops.under_views(view, y)
    if ops.reshape(view, product.shape) is not product or product.rank > 3:
        return None
    is_one_row = bias.size == bias.shape[-1] == product.shape[-1]  # which cuBLAS adds in its epilogue
    bias = ops.reshape(bias, (bias.size,)) if is_one_row else ops.reshape(node.inputs[1], product.shape)
    arguments = (Slot(0), Slot(1), Slot(2), node.attrs["alpha"], node.attrs["beta"])
    (y,) = library_call(addmm, [bias, *product.inputs], [product.shape], *arguments)
    return ops.reshape(y, node.shape)
