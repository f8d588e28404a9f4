"""Shapes of the ops that measure a tensor, or that are told what size to make one."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, InvalidNodeError, low
from tracefold.shapes.facts import FLOATS, Op, normal_axis
from tracefold.shapes.rules.table import Sizes, listed_sizes, shape_rule


def selected_axes(op: Op) -> slice:
    """Return the axes that a Shape node gives."""
    return slice(op.attr("start", 0), op.attr("end"))


@shape_rule("Shape")
def shape(op: Op) -> list[Sizes]:
    given = op.facts_of(op[0]).shape
    if given is None:
        return [[None]]
    return [[len(given[selected_axes(op)])]]


@shape_rule("Size")
def size(op: Op) -> list[Sizes]:
    return [()]


@shape_rule("ConstantOfShape")
def constant_of_shape(op: Op) -> list[Sizes]:
    return [listed_sizes(op, 0)]


@shape_rule("Expand")
def expand(op: Op) -> list[Sizes]:
    given, target = op.shape(), listed_sizes(op, 1)
    rank = max(len(given), len(target))
    padded_target = [1] * (rank - len(target)) + target
    return [list(map(_expanded, dims.padded(given, rank), padded_target))]


def _expanded(size: Dim, target: Dim | None) -> Dim | None:
    if target is not None:
        return dims.broadcast(size, target)
    if low(size) > 1:  # Only an axis of size 1 can be stretched.
        return size
    return None


@shape_rule("Tile")
def tile(op: Op) -> list[Sizes]:
    pairs = zip(op.shape(), listed_sizes(op, 1), strict=True)
    return [[None if repeats is None else size * repeats for size, repeats in pairs]]


@shape_rule("Range")
def range_(op: Op) -> list[Sizes]:
    if op.facts_of(op[0]).values is None and all(map(op.constant_of, op.inputs)):
        return [[_rounded_count(op.scalar(0), op.scalar(1), op.scalar(2))]]
    start, end, step = (_first_value(op, index) for index in range(3))
    if start is None or end is None or not isinstance(step, int) or step == 0:
        return [[None]]
    if step > 0:
        return [[dims.count_steps(end - start, step)]]
    return [[dims.count_steps(start - end, -step)]]


def _first_value(op: Op, index: int) -> Dim | None:
    values = op.facts_of(op[index]).values
    if not values:
        return None
    return values[0]


def _rounded_count(start: Any, end: Any, step: Any) -> int | None:
    """Return the length of a Range of floats, unless it depends on the precision in which it is worked out."""
    with np.errstate(all="ignore"):
        narrow, wide = end - start, np.float64(end) - np.float64(start)
        counts = np.ceil([narrow / step, narrow / np.float64(step), wide / np.float64(step)], dtype=np.float64)
    if not np.isfinite(counts).all() or len(set(counts)) > 1:
        return None
    return max(int(counts[0]), 0)


@shape_rule("Resize Upsample")
def resize(op: Op) -> list[Sizes]:
    sizes: list[Dim | None] = list(op.shape())
    axes = [normal_axis(axis, len(sizes)) for axis in op.attr("axes") or range(len(sizes))]
    for axis, size in zip(axes, _resized(op, axes), strict=True):
        sizes[axis] = size
    return [sizes]


def _resized(op: Op, axes: list[int]) -> Sizes:
    """Return the new sizes of the axes that a Resize changes."""
    unknown = [None] * len(axes)
    if op.get(3) is not None and op.facts_of(op[3]).shape == (len(axes),):
        if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
            return unknown
        return listed_sizes(op, 3)
    if op.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        return unknown
    scales = _scales(op)
    if not scales:
        return unknown
    return [_scaled(op.shape()[axis], scale) for axis, scale in zip(axes, scales, strict=True)]


def _scales(op: Op) -> Any:
    value = op.get(1)
    if op.type == "Resize" and op.opset > 10:
        value = op.get(2)
    if value is None or op.constant_of(value) is None:
        return op.attr("scales")
    if op.dtype(value) not in FLOATS:
        raise InvalidNodeError("the scales are not floats")
    return op.weight(value).numpy().ravel().tolist()


def _scaled(size: Dim, scale: float) -> Dim | None:
    if not float(scale).is_integer():  # Fractional scales round differently in float32 and float64.
        return None
    return size * int(scale)
