"""The backward of a custom `autograd.Function` whose operands or results are padded.

Its forward is ordinary torch code, which the `Padder` follows. Autograd's engine knows only capacities, so
the backward is wrapped: each cotangent gets the axes of its result, and each gradient those of its operand.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...onnx_io.values import Value
from ...support.private.autograd import AccumulateGrad, result_types
from ..autograd.saved_tensors import GradFn
from .axes import Axis
from .mode import Padder
from .padded import Padded


def wrap_backward(padder: Padder, ctx: GradFn, operands: Mapping[int, Value]) -> None:
    """`operands` are by their positions in `ctx.next_functions`."""
    if not (by_edge := padder.by_edge()):
        return
    results = [by_edge.get((ctx, position)) for position in range(len(result_types(ctx)))]

    def axes_of(position: int) -> Sequence[Axis] | None:
        node, output = ctx.next_functions[position]
        if position not in operands:  # its gradient goes nowhere
            return None
        known = (
            padder.padded(node.variable) if isinstance(node, AccumulateGrad) else by_edge.get((node, output))
        )
        return known.axes if known else list(map(Axis.of, operands[position].shape))

    axes = [axes_of(i) for i, (node, _) in enumerate(ctx.next_functions) if node is not None]

    def backward(*cotangents: Tensor | None) -> tuple[Any, ...]:
        with padder.trace.recording():
            for cotangent, result in zip(cotangents, results):
                if cotangent is not None:
                    _give_axes(padder, cotangent, result)
        returned = type(ctx).apply(ctx, *cotangents)
        gradients = list(returned) if isinstance(returned, tuple) else [returned]
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
        for i, operand_axes in zip(wanted, axes, strict=True):
            if i < len(gradients) and isinstance(gradients[i], Tensor):
                fit = functools.partial(_for_the_engine, operand_axes)
                gradients[i] = None if operand_axes is None else padder.run(fit, gradients[i])
        return tuple(gradients)

    ctx.apply = backward


def _give_axes(padder: Padder, cotangent: Tensor, result: Padded | None) -> None:
    if result is not None:
        padder.hold(result.holding(cotangent))
    elif padder.trace.value_of(cotangent).node.op != "Input":
        # These are the engine's zeros for a result that has no history. It may have been any such tensor.
        alike = [x.tensor for x in padder.padded_tensors() if x.tensor.shape == cotangent.shape]
        padder.forbid(cotangent, alike, "a custom backward uses the zero gradient of an unused result")


def _for_the_engine(axes: Any, gradient: Padded) -> Tensor:
    """The gradient, laid out as `axes` say. Where those broadcast the engine sums it, so it is masked."""
    added = gradient.rank - len(axes)
    summed = [dim for dim in range(gradient.rank) if dim < added or axes[dim - added].is_one]
    for dim in set(range(gradient.rank)).difference(summed):
        gradient = gradient.fitted(dim, axes[dim - added])
    return gradient.masked(summed).clone()  # a new tensor, which the `Padder` does not know
