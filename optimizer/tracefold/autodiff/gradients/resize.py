"""The gradient of Resize."""

from __future__ import annotations

from functools import partial

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op, normal_axes


@gradient("Resize")
def resize(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Apply the transpose of each axis's linear map. Resizing an identity matrix gives that map exactly."""
    if op.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoGradientError("it crops")
    if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoGradientError("it keeps the aspect ratio")
    if op.shape() == op.shape(op.out):
        return g
    return b.sparse_product(g, partial(_resized_back, op, b))


def _resized_back(op: Op, b: GradientBuilder, g: Value) -> Value:
    """Multiply each resized axis of g by the transpose of that axis's map."""
    rank = op.rank()
    scales = None
    if not is_given_sizes(op):
        scales = op.constant_of(op[2])
    for index, axis in enumerate(normal_axes(op.attr("axes") or range(rank), rank)):
        if op.shape()[axis] == op.shape(op.out)[axis] and (scales is None or scales.numpy()[index] == 1):
            continue
        matrix = _axis_matrix(op, b, g, index, axis)
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        g = b.Transpose(b.MatMul(b.Transpose(g, perm=swap), matrix), perm=swap)
    return g


def is_given_sizes(op: Op) -> bool:
    """Return whether a Resize is given the sizes of its output, and not scales."""
    return op.get(3) is not None and op.facts_of(op[3]).shape != (0,)


def _axis_matrix(op: Op, b: GradientBuilder, g: Value, index: int, axis: int) -> Value:
    """Return the [output size, input size] matrix by which an axis is resized. `index` is that of its scale."""
    size = b.size(op[0], axis)
    # The spare last axis is doubled, as onnxruntime only copies a tensor whose shape does not change.
    identity = b.Unsqueeze(b.identity_matrix(size, b.widened(g)), [0, 3])
    scales = sizes = None
    if is_given_sizes(op):
        sizes = b.Concat([1], size, b.size(op.out, axis), [2], axis=0)
    else:
        scale = _scale_in_effect(op, b, index)
        scales = b.Concat(np.ones(2, np.float32), scale, np.full(1, 2, np.float32), axis=0)
    resized = b.again(op, identity, None, scales, sizes, axes=None)
    matrix = b.Gather(b.Squeeze(resized, [0]), np.int64(0), axis=2)
    return b.cast(b.Transpose(matrix, perm=[1, 0]), g)


def _scale_in_effect(op: Op, b: GradientBuilder, index: int) -> Value:
    """Return the scale that onnxruntime applies: 1 if the scales are so little above 1 that they change no size."""
    scale, constant = b.Gather(op[2], [index]), op.constant_of(op[2])
    if constant is not None and not all(1 <= factor < 2 for factor in constant.numpy()):
        return scale
    change = b.ReduceSum(b.Abs(b.Sub(b.Shape(op.out), b.Shape(op[0]))))
    return b.Where(b.Equal(change, 0), 1, scale)
