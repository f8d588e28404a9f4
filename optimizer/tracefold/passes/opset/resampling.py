"""Spells out the ops that sample images, for the forms that an opset lacks."""

from __future__ import annotations

from functools import partial, reduce
from itertools import product

import numpy as np

from tracefold.ir.graph import Value
from tracefold.passes.opset.translator import Results, Translator, decomposition
from tracefold.shapes.dims import static
from tracefold.shapes.facts import Op, known, normal_axes
from tracefold.weights.datatypes import DataType


def unless_empty(op: Op, index: int) -> Value | None:
    """Return an input of a Resize, or None if it is left out, for which opset 11 has an empty tensor."""
    value = op.get(index)
    return None if value is None or op.facts_of(value).shape == (0,) else value


def _floats(b: Translator, value: Value) -> Value:
    return b.Cast(value, to=DataType.FLOAT.value)


@decomposition("Resize")
def resize_by_axis(op: Op, b: Translator) -> Results:
    """Resize one axis after another, by gathering the nearest element or the two around a position."""
    mode, coordinates = op.attr("mode", "nearest"), op.attr("coordinate_transformation_mode", "half_pixel")
    if op.opset < 11 or mode == "cubic" or op.attr("antialias") or coordinates == "tf_crop_and_resize":
        return None
    if mode == "linear" and not op.dtype().is_floating_point():
        return None
    result, axes = op[0], normal_axes(op.attr("axes", range(op.rank())), op.rank())
    before = _floats(b, b.Gather(b.Shape(op[0]), axes))
    scales, after = _scales_and_sizes(op, b, before)
    constant = op.constant_of(scales)
    for index, axis in enumerate(axes):
        if constant is not None and constant.numpy()[index] == 1:
            continue
        old, new, scale = (b.Gather(vector, [index]) for vector in (before, after, scales))
        position = b.Min(b.Max(_source_positions(b, coordinates, old, new, scale), 0), b.Sub(old, 1))
        if mode == "nearest":
            nearest = _rounded(b, position, op.attr("nearest_mode", "round_prefer_floor"))
            result = b.Gather(result, b.int64(nearest), axis=axis)
            continue
        low, high = (b.Gather(result, b.int64(b.op(way, position)), axis=axis) for way in ("Floor", "Ceil"))
        share = b.Reshape(b.Sub(position, b.Floor(position)), [-1] + [1] * (op.rank() - 1 - axis))
        share = b.cast(share, op[0])
        result = b.Add(b.Mul(low, b.Sub(1, share)), b.Mul(high, share))
    return [result]


def _scales_and_sizes(op: Op, b: Translator, before: Value) -> tuple[Value, Value]:
    """Return the scale and the new size of each axis that a Resize lists, as floats."""
    sizes = unless_empty(op, 3)
    if sizes is None:
        return op[2], b.Floor(b.Mul(before, op[2]))
    scales, policy = b.Div(_floats(b, sizes), before), op.attr("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return scales, _floats(b, sizes)
    common = b.op("ReduceMin" if policy == "not_larger" else "ReduceMax", scales)
    return b.Expand(common, b.Shape(scales)), b.Floor(b.Add(b.Mul(before, common), 0.5))


def _source_positions(b: Translator, coordinates: str, old: Value, new: Value, scale: Value) -> Value:
    steps = _floats(b, b.arange(b.int64(new)))
    if coordinates == "asymmetric":
        return b.Div(steps, scale)
    if coordinates == "align_corners":
        return b.Div(b.Mul(steps, b.Sub(old, 1)), b.Max(b.Sub(new, 1), 1))
    centres = b.Div(b.Add(steps, 0.5), scale)
    if coordinates == "tf_half_pixel_for_nn":  # onnxruntime leaves an axis of scale 1 as it is.
        return b.Where(b.Equal(scale, 1), steps, centres)
    if coordinates == "half_pixel_symmetric":
        centres = b.Add(centres, b.Mul(b.Div(old, 2), b.Sub(1, b.Div(new, b.Mul(scale, old)))))
    if coordinates == "pytorch_half_pixel":
        return b.Where(b.Greater(new, 1), b.Sub(centres, 0.5), steps)
    return b.Sub(centres, 0.5)


def _rounded(b: Translator, position: Value, mode: str) -> Value:
    if mode == "round_prefer_floor":
        return b.Ceil(b.Sub(position, 0.5))
    if mode == "round_prefer_ceil":
        return b.Floor(b.Add(position, 0.5))
    return b.op(mode.capitalize(), position)


@decomposition("GridSample")
def grid_sample(op: Op, b: Translator) -> Results:
    """Gather the elements around each position from the flattened image, and sum them with their weights."""
    mode = op.attr("mode", "linear").removeprefix("bi")
    if mode == "cubic" or not op.dtype().is_floating_point():
        return None
    count = op.rank() - 2
    leading = b.Shape(op[0], end=2)
    flat = b.Reshape(op[0], b.Concat(leading, b.ReduceProd(b.Shape(op[0], start=2)), axis=0))
    points = b.Shape(op[1], start=1, end=-1)
    grid = op[1] if op.dtype(1) == DataType.DOUBLE else _floats(b, op[1])
    grid = b.Reshape(grid, b.Concat([0, 1], b.ReduceProd(points), [count], axis=0))
    sizes = [b.size(op[0], 2 + axis) for axis in range(count)]
    taps = [
        _taps(op, b, b.Gather(grid, np.int64(count - 1 - axis), axis=3), size, mode) for axis, size in enumerate(sizes)
    ]
    terms, to_channels = [], b.Concat(leading, [1], axis=0)
    for corner in product(*taps):
        place, weight = corner[0]
        for size, (index, share) in zip(sizes[1:], corner[1:], strict=True):
            place, weight = b.Add(b.Mul(place, size), index), b.Mul(weight, share)
        terms.append(b.Mul(b.GatherElements(flat, b.Expand(place, to_channels), axis=2), b.cast(weight, flat)))
    return [b.Reshape(reduce(b.Add, terms), b.Concat(leading, points, axis=0))]


def _taps(op: Op, b: Translator, coordinate: Value, size: Value, mode: str) -> list[tuple[Value, Value]]:
    """Return the indices along one axis that a GridSample reads, each with its weight."""
    last = b.Sub(b.cast(size, coordinate), 1)
    padding, margin = op.attr("padding_mode", "zeros"), 0 if op.attr("align_corners") else 0.5
    if padding == "reflection":  # Mirror at -1 and 1.
        period = b.Mul(b.Floor(b.Div(b.Add(coordinate, 1), 4)), 4)
        coordinate = b.Sub(1, b.Abs(b.Sub(b.Sub(coordinate, period), 1)))
    position = b.Sub(b.Mul(b.Div(b.Add(coordinate, 1), 2), b.Add(last, 2 * margin)), margin)
    if mode == "nearest":
        pairs = [(b.Round(position), b.like(position, 1))]
    else:
        low = b.Floor(position)
        pairs = [(low, b.Sub(b.Add(low, 1), position)), (b.Add(low, 1), b.Sub(position, low))]
    taps = []
    for index, weight in pairs:
        inside = b.Min(b.Max(index, 0), last)
        kept = b.Mul(weight, b.cast(b.Equal(inside, index), weight)) if padding == "zeros" else weight
        taps.append((b.int64(inside), kept))
    return taps


@decomposition("AveragePool LpPool")
def pool_by_convolution(op: Op, b: Translator) -> Results:
    """Sum each window of a dilated pool with a kernel of ones."""
    if op.attr("ceil_mode"):
        return None
    [channels] = known(static(op.shape()[1:2]))
    kernel = b.like(op[0], np.ones((channels, 1, *op.attr("kernel_shape"))))
    settings = {name: op.attr(name) for name in ("auto_pad", "dilations", "pads", "strides")}
    window_sums = partial(b.op, "Conv", group=channels, **settings)
    if op.type == "LpPool":
        return [b.Pow(window_sums(b.Pow(b.Abs(op[0]), op.attr("p", 2)), kernel), 1 / op.attr("p", 2))]
    if op.attr("count_include_pad"):
        return [b.Div(window_sums(op[0], kernel), int(np.prod(op.attr("kernel_shape"))))]
    ones = b.Expand(b.like(op[0], 1), b.Concat([1], b.Shape(op[0], start=1), axis=0))
    return [b.Div(window_sums(op[0], kernel), window_sums(ones, kernel))]
