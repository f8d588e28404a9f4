"""Keeps onnxruntime from misjudging a step's sizes when it loads the step.

It infers sizes with the onnx package, whose answer for some nodes is not what onnxruntime's kernel gives: 6 for a
Resize of 10 by 0.7, where the kernel gives 7. A model often runs all the same. A step does not, as its backward half
has the real sizes and reads those of the forward half. So such a node gets its input with the sizes hidden.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.gradients.resize import is_given_sizes
from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.ir.model import all_nodes
from tracefold.shapes import arguments
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op, UnknownError
from tracefold.shapes.fallback import RANK_TRUSTED
from tracefold.weights.datatypes import DataType

_ON_IMAGES = traits.POOLS | traits.names("ConvTranspose MaxUnpool QLinearConv")
_FINEST_EXACT_SCALE = 2**-6  # Its multiples give the same size in float32 and float64.


def hide_misjudged_sizes(shapes: ShapeAnalysis, parameter: Value) -> None:
    """Hide the input sizes of the nodes that onnxruntime would misjudge.

    `parameter` is any float input of the step. Call this after the last fold, which would undo it.
    """
    for node in list(all_nodes(shapes.model.graph)):
        op = shapes.op(node)
        if op is None or not _may_be_misjudged(op):
            continue
        b = GradientBuilder(shapes)
        for index in _inputs_in_doubt(op):
            if op.facts_of(op[index]).shape:
                zero = _zero_at_run_time(b, parameter)
                op.node.replace_input(index, _hidden(b, op[index], _axes_in_doubt(op, index), zero))
        b.move_before(op.node)


def _may_be_misjudged(op: Op) -> bool:
    try:
        if op.type in traits.POOLS:
            return _is_misjudged_pool(op)
        if op.type == "ConvTranspose":
            return bool(op.attr("output_shape")) or arguments.window(op).auto_pad.startswith("SAME")
        if op.type == "Resize":
            return _is_misjudged_resize(op)
        if op.type == "Einsum":  # It takes each size from the first operand that has the axis, even if that is 1.
            return any(1 in op.shape(value) for value in op.inputs[:-1])
    except (UnknownError, ValueError):
        return False
    return op.type in RANK_TRUSTED


def _is_misjudged_pool(op: Op) -> bool:
    """Return whether inference and the kernel disagree on a pool's output size.

    The kernel pads for SAME as if there were no dilation, and drops a last window that starts in the padding.
    """
    window = arguments.window(op)
    if window.auto_pad.startswith("SAME"):
        return max(window.dilations) > 1 or bool(op.attr("ceil_mode"))
    axes = zip(window.strides, window.after, window.spans, strict=True)
    return bool(op.attr("ceil_mode")) and any(stride + after > span for stride, after, span in axes)


def _is_misjudged_resize(op: Op) -> bool:
    if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    if op.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        return True
    if is_given_sizes(op):
        return False
    scales = op.constant_of(op[2])  # Scales that are computed may still be constants to onnxruntime.
    return scales is None or bool(np.any(scales.numpy() % _FINEST_EXACT_SCALE))


def _inputs_in_doubt(op: Op) -> Sequence[int]:
    if op.type == "Einsum":
        return range(len(op.node.inputs))
    return [0]


def _axes_in_doubt(op: Op, index: int) -> Sequence[int]:
    """Return the axes of an input to hide. An image's channels stay known if they can, as compilers need them."""
    given, result = op.shape(index), op.facts_of(op.out).shape
    if op.type in _ON_IMAGES:
        return range(2, len(given))
    if op.type == "Resize" and result is not None:
        return [axis for axis, size in enumerate(given) if axis >= 2 or size != result[axis]]
    return range(len(given))


def _zero_at_run_time(b: GradientBuilder, parameter: Value) -> Value:
    """Return [0], computed from an input, so that it is not known on loading."""
    element = b.Slice(b.Reshape(parameter, [-1]), [0], [1])
    return b.Cast(b.Less(element, element), to=DataType.INT64.value)


def _hidden(b: GradientBuilder, value: Value, axes: Sequence[int], zero: Value) -> Value:
    """Reshape a value to its own shape, with `zero` added to the sizes of `axes`."""
    sizes = []
    for axis in range(len(b.shape(value))):
        size = b.size(value, axis)
        if axis in axes:
            size = b.Add(size, zero)
        sizes.append(size)
    return b.Reshape(value, b.Concat(*sizes, axis=0), allowzero=1)
