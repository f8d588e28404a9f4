"""Gradients of the pools that slide a window."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.gradients.reductions import norm_gradient
from tracefold.autodiff.gradients.windows import WindowGeometry, same_pool_padding
from tracefold.autodiff.registry import gradient
from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.shapes import arguments
from tracefold.shapes.arguments import Window
from tracefold.shapes.facts import Op


def _is_tiling(op: Op) -> bool:
    """Return whether a pool's windows lie side by side, wholly inside its input."""
    window = arguments.window(op)
    plain = not any(window.before + window.after) and set(window.dilations) == {1} and not op.attr("ceil_mode")
    return plain and window.kernel == window.strides and not window.auto_pad.startswith("SAME")


def _repeated(b: GradientBuilder, small: Value, window: Window) -> Value:
    """Repeat each element over its window, for windows that tile the input."""
    scales = np.array([1, 1, *window.kernel], np.float32)
    return b.Resize(small, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@gradient("AveragePool")
def average_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    geometry = WindowGeometry(op, b)
    window = geometry.window
    if _is_tiling(op):
        return geometry.cropped(_repeated(b, b.Div(g, math.prod(window.kernel)), window))
    # Pooling ones shows what each window was divided by, whatever the rules at the edges are.
    ones = b.Expand(b.like(g, 1), b.Concat([1, 1], b.Shape(op[0], start=2), axis=0))
    may_skip = window.auto_pad.startswith("SAME") and max(window.dilations) > 1
    if may_skip:  # The padding may be negative, and then onnxruntime leaves out the last elements.
        _, after = same_pool_padding(b, window, op[0])
        cut = b.Concat([0] * (geometry.rank + 2), b.Min(after, 0), axis=0)
        ones = b.Pad(b.Pad(ones, cut), b.Neg(cut))
    kernel = b.like(g, np.ones((1, 1, *window.kernel)))
    g = b.Mul(g, b.Div(b.again(op, ones), b.Max(geometry.convolve(ones, kernel), 1)))
    result = _spread_over_windows(op, b, geometry, g)
    if may_skip:
        return b.Mul(result, ones)
    return result


def _spread_over_windows(op: Op, b: GradientBuilder, geometry: WindowGeometry, g: Value) -> Value:
    """Give each element of a pool's input the sum of g over the windows that hold it."""
    planes = b.Reshape(g, b.Concat([-1, 1], b.Shape(op.out, start=2), axis=0))
    kernel = b.like(g, np.ones((1, 1, *geometry.window.kernel)))
    return b.reshape_like(geometry.spread(planes, kernel), op[0])


@gradient("MaxPool")
def max_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Scatter g to the indices of the maxima. MaxUnpool would overwrite where windows overlap, and not add."""
    if _is_tiling(op):
        return _tiling_max_pool(op, b, g)
    if op.attr("storage_order"):  # Its own indices would be column-major.
        _, indices = b.multi("MaxPool", 2, op[0], **(attrs(op.node) | {"storage_order": None}))
    else:
        indices = b.extra_output(op.node, 1)
    flat = b.scatter_add(b.Reshape(op[0], [-1]), b.Reshape(indices, [-1]), b.Reshape(g, [-1]), 0)
    return b.reshape_like(flat, op[0])


def _tiling_max_pool(op: Op, b: GradientBuilder, g: Value) -> Value:
    """Find the maxima by comparing, as asking for indices slows the pool tenfold. Tied ones share the gradient."""
    geometry = WindowGeometry(op, b)
    window = geometry.window
    is_maximum = b.Equal(geometry.padded(op[0]), _repeated(b, op.out, window))
    share = b.AveragePool(b.cast(is_maximum, g), kernel_shape=window.kernel, strides=window.strides)
    ties = b.Mul(share, math.prod(window.kernel))
    g = b.Div(g, ties)
    producer = op[0].producer
    follows_relu = producer is not None and producer.op_type == "Relu"
    if follows_relu:  # Apply the Relu's mask here, where the tensor is smaller.
        g = b.masked(g, b.Greater(op.out, 0))
    result = geometry.cropped(b.masked(_repeated(b, g, window), is_maximum))
    if follows_relu:
        b.masked_by_relu.add((result, op[0]))
    return result


@gradient("LpPool")
def norm_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return norm_gradient(op, b, g, partial(_spread_over_windows, op, b, WindowGeometry(op, b)))
