"""Resampling, one axis at a time: each output is a weighted sum of a few inputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...errors import UnsupportedError
from ...graph import ops
from ...graph.ir import Node, broadcast, reshape
from .context import Context, known, sizes_in

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(mode: str, old: int, new: int, scale: float, precision: type[np.floating]) -> np.ndarray:
    """Where in the input each output lies, computed in `precision`."""
    outputs = np.arange(new, dtype=precision)
    unshifted = (outputs + 0.5) / precision(scale)
    centres = unshifted - 0.5
    match mode:
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres if new > 1 else outputs
        case "half_pixel_symmetric":
            # onnxruntime has only the offset in single precision here.
            offset = precision(old / 2) * (1 - precision(new) / (precision(scale) * precision(old)))
            return (offset + (np.arange(new) + 0.5) / precision(scale) - 0.5).astype(precision)
        case "tf_half_pixel_for_nn":
            return unshifted
        case "align_corners":
            return outputs * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return outputs / precision(scale)
    raise UnsupportedError(f"coordinate_transformation_mode={mode!r} is not supported")


def _nearest(coordinates: np.ndarray, nearest_mode: str, scale: float) -> np.ndarray:
    if nearest_mode == "before_opset_11":  # those opsets do not specify it, so as in onnxruntime
        nearest_mode = "ceil" if scale < 1 else "floor"
    return _ROUNDINGS[nearest_mode](coordinates.astype(np.float64))


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic kernel at the distances `d`."""
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _pick(x: Node, axis: int, sources: np.ndarray) -> Node:
    """The elements at `sources`, clamped to the axis. Plain repetition needs no gather."""
    old = x.shape[axis]
    sources = sources.clip(0, old - 1).astype(np.int32)
    repeats = len(sources) // old
    if np.array_equal(sources, np.arange(old).repeat(repeats)):
        repeated = broadcast(ops.unsqueeze(x, axis + 1), ops.resized(x.shape, axis, old, repeats))
        return reshape(repeated, ops.resized(x.shape, axis, len(sources)))
    return ops.take(x, ops.constant(torch.from_numpy(sources)), axis)


def _taps(
    coordinates: np.ndarray, mode: str, squeeze: float, cubic_a: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each output, a row of the inputs that it reads and a row of their weights.

    Distances are multiplied by `squeeze`, so that one below 1 widens the kernel, against aliasing.
    """
    radius = 1 if mode == "linear" else 2
    reach = math.ceil(radius / squeeze)
    taps = np.floor(coordinates)[:, None] + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - coordinates[:, None]) * squeeze
    weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, cubic_a)
    return taps, weights


def _blend(x: Node, axis: int, taps: np.ndarray, weights: np.ndarray) -> Node:
    """The weighted mean of each row of taps."""
    wide = ops.widened(x) if x.dtype.is_floating_point else ops.cast(x, torch.float32)
    weights = weights / weights.sum(1, keepdims=True)
    along_axis = (len(weights), *(1,) * (x.rank - axis - 1))
    terms = []
    for sources, shares in zip(taps.T, weights.T):
        if shares.any():
            factors = ops.constant(torch.from_numpy(shares).to(wide.dtype))
            terms.append(_pick(wide, axis, sources) * reshape(factors, along_axis))
    return sum(terms[1:], terms[0])


def _targets(
    olds: list[int], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each resized axis."""
    if scales is not None and scales.size:
        pairs = zip(known(scales), olds)
        return [(old if s == 1 else int(np.float32(s) * np.float32(int(old))), s) for s, old in pairs]
    news = sizes_in(sizes or ())
    ratios = [1.0 if new == old else int(new) / int(old) for new, old in zip(news, olds, strict=True)]
    if policy == "stretch":
        return list(zip(news, ratios))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(ratio * int(old) + 0.5), ratio) for old in olds]


def Resize(
    ctx: Context,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    chosen = [axis % x.rank for axis in axes or range(x.rank)]
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    keeps_its_shape = [new for new, _ in targets] == [x.shape[axis] for axis in chosen]
    if keeps_its_shape and coordinate_transformation_mode != "tf_crop_and_resize":
        return x  # whatever the scales, as in onnxruntime and torch
    y = x
    for axis, (new, scale) in zip(chosen, targets, strict=True):
        old = x.shape[axis]
        if new == old and scale == 1:
            continue
        old, new = int(old), int(new)
        if mode == "nearest":
            # A scale such as 0.2 is stored rounded. Only in the same precision is 1 / 0.2 exactly 5 again.
            coordinates = _coordinates(coordinate_transformation_mode, old, new, scale, np.float32)
            y = _pick(y, axis, _nearest(coordinates, nearest_mode, scale))
            continue
        coordinates = _coordinates(coordinate_transformation_mode, old, new, scale, np.float64)
        squeeze = min(scale, 1) if antialias else 1
        taps, weights = _taps(coordinates, mode, squeeze, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < old))
        y = _blend(y, axis, taps, weights)
    return ops.cast(y, x.dtype)
