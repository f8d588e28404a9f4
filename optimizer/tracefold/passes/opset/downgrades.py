"""Translations of nodes into the previous version of their op."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import make_attribute
from tracefold.ir.graph import Value
from tracefold.ir.semantics import NEGATIVE_AXES_SINCE_11
from tracefold.passes.opset.resampling import unless_empty
from tracefold.passes.opset.translator import InexpressibleError, Results, Translator, constant_ints, downgrade, upgrade
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.dims import static
from tracefold.shapes.facts import Op, known, normal_axes, normal_axis
from tracefold.weights.datatypes import DataType

RENAMED = traits.names("Resize ScatterElements")  # The oldest opsets have them under other names.
_EMPTY = np.zeros(0, np.float32)


# Axes and indices.


@downgrade(NEGATIVE_AXES_SINCE_11 - {"Gather", "Slice"}, 11)
def axes_from_the_front(op: Op, b: Translator) -> Results:
    axis, axes = op.attr("axis", 0), op.attr("axes", ())
    if min([axis, *axes]) >= 0:
        return None
    if axes:
        return b.revised(op, op[0], axes=normal_axes(axes, op.rank(op.out if op.type == "Unsqueeze" else 0)))
    op.node.set_attribute(make_attribute("axis", axis + op.rank()))
    return None


def _from_the_front(op: Op, b: Translator, indices: Value, size: Value) -> Value:
    """Return indices without negative ones."""
    constant = op.constant_of(indices)
    if constant is not None and constant.numpy().min(initial=0) >= 0:
        return indices
    indices = b.int64(indices)
    return b.Where(b.Less(indices, 0), b.Add(indices, b.Reshape(b.int64(size), [])), indices)


@downgrade("Gather", 11)
def gather(op: Op, b: Translator) -> Results:
    axis = op.attr("axis", 0) if op.attr("axis", 0) >= 0 else op.axis()
    return [b.Gather(op[0], _from_the_front(op, b, op[1], b.size(op[0], axis)), axis=axis)]


@downgrade("ScatterElements", 11)
def scatter(op: Op, b: Translator) -> Results:
    indices = _from_the_front(op, b, op[1], b.size(op[0], op.axis()))
    return [b.at(10).Scatter(op[0], indices, op[2], axis=op.axis())]


@downgrade("OneHot", 11)
def one_hot(op: Op, b: Translator) -> Results:
    axis = normal_axis(op.attr("axis", -1), op.rank() + 1)
    return [b.OneHot(_from_the_front(op, b, op[0], op[1]), op[1], op[2], axis=axis)]


@downgrade("GatherND ScatterND", 29)
def wide_indices(op: Op, b: Translator) -> Results:
    if op.attr("reduction") == "mean" or op.dtype(1) == DataType.INT64:
        return None
    return b.revised(op, op[0], b.int64(op[1]), *op.inputs[2:])


@downgrade("Slice", 11)
def slice_axes_from_the_front(op: Op, b: Translator) -> Results:
    axes = constant_ints(op, 3, "axes")
    if not axes or min(axes) >= 0:
        return None
    return [b.Slice(*op.inputs[:3], b.like(op[3], normal_axes(axes, op.rank())), op.get(4))]


@downgrade("Slice", 10)
def bounds_as_attributes(op: Op, b: Translator) -> Results:
    starts, ends, axes, steps = (constant_ints(op, index, "bounds") for index in range(1, 5))
    if set(steps or [1]) != {1}:
        raise InexpressibleError("its Slice has no steps")
    return [b.Slice(op[0], starts=starts, ends=ends, axes=axes)]


@downgrade("ReduceSum Squeeze Unsqueeze", 13)
@downgrade(traits.REDUCTIONS - {"ReduceSum"}, 18)
def axes_as_attribute(op: Op, b: Translator) -> Results:
    axes = constant_ints(op, 1, "axes")
    if not axes and op.type == "Unsqueeze":
        return [op[0]]
    if not axes and op.attr("noop_with_empty_axes"):  # A ReduceL1 still takes absolute values.
        return [b.op(op.type, b.Unsqueeze(op[0], [0]), axes=[0], keepdims=0)]
    return b.revised(op, op[0], axes=axes or None, noop_with_empty_axes=None)


@downgrade("Softmax LogSoftmax Hardmax", 13)
def softmax_over_last_axis(op: Op, b: Translator) -> Results:
    """Move the axis to the end, as the older op takes all axes from `axis` on as one."""
    if op.facts_of(op[0]).shape is None and op.attr("axis", -1) == -1:
        return [b.op(op.type, op[0], axis=-1)]
    axis, last = op.axis(-1), op.rank() - 1
    if axis == last:
        return [b.op(op.type, op[0], axis=last)]
    swap = [{axis: last, last: axis}.get(each, each) for each in range(last + 1)]
    return [b.Transpose(b.op(op.type, b.Transpose(op[0], perm=swap), axis=last), perm=swap)]


@downgrade("ArgMax ArgMin", 12)
def last_index(op: Op, b: Translator) -> Results:
    """Find the last of equal elements as the first in the reversed tensor."""
    if not op.attr("select_last_index"):
        return None
    axis = op.attr("axis", 0)
    first = b.again(op, b.Slice(op[0], [-1], [-TO_THE_END], [axis], [-1]), select_last_index=None)
    return [b.Sub(b.Reshape(b.Sub(b.size(op[0], axis), 1), []), first)]


@downgrade("TopK", 10)
def count_as_attribute(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], k=known(constant_ints(op, 1, "counts"))[0])


@downgrade("DFT", 20)
def axis_as_attribute(op: Op, b: Translator) -> Results:
    [axis] = constant_ints(op, 2, "axes") or [-2]
    return b.revised(op, op[0], op.get(1), axis=normal_axis(axis, op.rank()))


# Shapes.


@downgrade("Shape", 15)
def whole_shape(op: Op, b: Translator) -> Results:
    if not op.attr("start") and op.attr("end") is None:
        return None
    return [b.Slice(b.Shape(op[0]), [op.attr("start", 0)], [op.attr("end", TO_THE_END)])]


@downgrade("Reshape", 14)
def zeros_copy_sizes(op: Op, b: Translator) -> Results:
    """Reshape without `allowzero`, so that a 0 in the target copies the size of the input."""
    if not op.attr("allowzero"):
        return None
    items, before = op.facts_of(op[1]).values, op.facts_of(op[0]).shape
    nonzero = b.nonzero_sizes(known(op.node.graph))
    sizes = enumerate([None] if items is None else items)
    at_risk = [axis for axis, size in sizes if size is None or (size != -1 and size not in nonzero)]
    if not at_risk or (before is not None and all(size in nonzero for size in before)):
        return [b.Reshape(op[0], op[1])]
    target = _without_rest_beside_zero(op, b)
    if items and before and all(before[axis : axis + 1] == (items[axis],) for axis in at_risk):
        return [b.Reshape(op[0], target)]
    # The input is empty if there is a 0. The first becomes -1, and the others 1, which then broadcasts to 0.
    zeros = b.int64(b.Equal(op[1], 0))
    first = b.Mul(zeros, b.int64(b.Equal(b.CumSum(zeros, np.int64(0)), 1)))
    reshaped = b.Reshape(op[0], b.Sub(b.Add(target, zeros), b.Mul(first, 2)))
    return [b.Expand(reshaped, b.Sub(1, zeros))]


def _without_rest_beside_zero(op: Op, b: Translator) -> Value:
    """Return a Reshape's target with no -1 if it has a 0. Under `allowzero`, onnxruntime divides the other sizes."""
    items, after = op.facts_of(op[1]).values, op.facts_of(op.out).shape
    if items is not None and None not in items and -1 not in items:
        return op[1]
    is_rest = b.Equal(op[1], -1)
    if items and after and -1 in items and isinstance(size := after[items.index(-1)], int):
        return b.Where(is_rest, [size], op[1])
    total, taken = (b.ReduceProd(b.Add(sizes, b.int64(b.Equal(sizes, 0)))) for sizes in (b.Shape(op[0]), op[1]))
    return b.Where(b.And(is_rest, b.Equal(b.ReduceProd(op[1]), 0)), b.Div(total, b.Neg(taken)), op[1])


@downgrade("Split", 18)
def listed_parts(op: Op, b: Translator) -> Results:
    """List the sizes of the parts, as the last may be smaller."""
    if op.get(1) is not None:
        return b.revised(op, *op.inputs, num_outputs=None)
    count, total = len(op.node.outputs), b.size(op[0], op.attr("axis", 0))
    part = b.Div(b.Add(total, count - 1), count)
    parts = b.Concat(*[part] * (count - 1), b.Sub(total, b.Mul(part, count - 1)), axis=0)
    return b.revised(op, op[0], parts, num_outputs=None)


@downgrade("Split", 13)
def parts_as_attribute(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], split=constant_ints(op, 1, "sizes") or None)


def _for_all_axes(b: Translator, listed: Value, axes: Sequence[int], others: Value, length: int) -> Value:
    """Return a vector with the items of `listed` at `axes`, and those of `others` elsewhere."""
    places = [length + axes.index(axis) if axis in axes else axis for axis in range(length)]
    return b.Gather(b.Concat(others, listed, axis=0), places)


@downgrade("Pad", 18)
def pads_for_all_axes(op: Op, b: Translator) -> Results:
    if op.get(3) is None:
        return None
    rank = op.rank()
    axes = b.Mod(b.Add(b.int64(op[3]), rank), rank)
    places = b.Concat(axes, b.Add(axes, rank), axis=0)
    if fixed := static(op.facts_of(places).values):
        return b.revised(op, op[0], _for_all_axes(b, op[1], fixed, b.const([0] * 2 * rank), 2 * rank), op.get(2))
    return b.revised(op, op[0], b.ScatterElements([0] * 2 * rank, places, op[1]), op.get(2))


@downgrade("Pad", 11)
def pads_as_attribute(op: Op, b: Translator) -> Results:
    value = float(op.scalar(2)) if op.get(2) else None
    return b.revised(op, op[0], pads=constant_ints(op, 1, "pads"), value=value)


# Resizing and windows.


@downgrade("Resize", 18)
def resize_all_axes(op: Op, b: Translator) -> Results:
    """Give sizes or scales for every axis."""
    if op.attr("axes") is None or op.attr("antialias") or op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    rank, shape = op.rank(), b.Shape(op[0])
    axes = normal_axes(op.attr("axes", range(rank)), rank)
    roi, scales, sizes = (unless_empty(op, index) for index in (1, 2, 3))
    if roi is not None:
        whole = b.like(roi, [0] * rank + [1] * rank)
        roi = _for_all_axes(b, roi, [*axes, *(rank + axis for axis in axes)], whole, 2 * rank)
    if scales is not None:
        scales = _for_all_axes(b, scales, axes, b.like(scales, [1] * rank), rank)
    if sizes is not None:
        sizes = _for_all_axes(b, sizes, axes, shape, rank)
    return b.revised(op, op[0], roi, scales, sizes, axes=None, antialias=None, keep_aspect_ratio_policy=None)


@downgrade("Resize", 13)
def empty_inputs(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], op.get(1) or _EMPTY, op.get(2) or _EMPTY, op.get(3))


@downgrade("Resize", 11)
def resize_from_the_corner(op: Op, b: Translator) -> Results:
    """Keep a Resize that enlarges as the older one does, which has no settings but its mode."""
    mode, coordinates = op.attr("mode", "nearest"), op.attr("coordinate_transformation_mode", "half_pixel")
    rounding = op.attr("nearest_mode", "round_prefer_floor")
    by_sizes = unless_empty(op, 3) is not None
    scales = np.divide(op.dims(op.out), op.dims(), dtype=np.float32) if by_sizes else op.weight(2).numpy()
    is_whole = (scales % 1 == 0).all()
    if mode == "nearest" and is_whole and coordinates.endswith("half_pixel") and rounding.startswith("round"):
        coordinates, rounding = "asymmetric", "floor"  # Both repeat each element.
    is_same = mode == "linear" or (mode == "nearest" and rounding == "floor" and scales.min() >= 1)
    if coordinates != "asymmetric" or not is_same or (by_sizes and not is_whole):
        raise InexpressibleError("its Resize samples only from the corner, by scales")
    return [b.Resize(op[0], scales, mode=mode)]


@downgrade("Resize", 10)
def upsample(op: Op, b: Translator) -> Results:
    if op.weight(1).numpy().min() < 1:
        raise InexpressibleError("its Upsample cannot shrink")
    return [b.at(9).Upsample(*op.inputs, mode=op.attr("mode"))]


@downgrade("Upsample", 9)
def scales_as_attribute(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], scales=op.weight(1).numpy().tolist())


@downgrade("GridSample", 20)
def grid_sample_of_images(op: Op, b: Translator) -> Results:
    if op.rank() != 4:
        raise InexpressibleError("its GridSample takes only images")
    mode = op.attr("mode", "linear")
    return b.revised(op, *op.inputs, mode=mode if mode == "nearest" else f"bi{mode}")


@downgrade("RoiAlign", 16)
def unshifted_boxes(op: Op, b: Translator) -> Results:
    if op.attr("coordinate_transformation_mode") != "output_half_pixel":
        raise InexpressibleError("it has no coordinate_transformation_mode 'half_pixel'")
    return b.revised(op, *op.inputs, coordinate_transformation_mode=None)


@downgrade(traits.POOLS, 22)
def no_window_in_the_padding(op: Op, b: Translator) -> Results:
    """Keep `ceil_mode` from adding a window that starts in the padding, which only opset 22 leaves out."""
    if not op.attr("ceil_mode") or op.attr("auto_pad", "NOTSET").startswith("SAME"):
        return None
    count = len(op.attr("kernel_shape"))
    strides = np.array(op.attr("strides", [1] * count))
    spans = (np.array(op.attr("kernel_shape")) - 1) * op.attr("dilations", 1) + 1
    before, after = np.reshape(op.attr("pads", [0] * 2 * count), (2, count))
    at_risk = after + strides > spans
    if at_risk.any() and (sizes := static((op.facts_of(op[0]).shape or [None] * 3)[2:])):
        room = before + sizes + after - spans
        at_risk = -(-room // strides) * strides >= before + sizes
        if at_risk.any() and (at_risk == (room % strides > 0)).all():
            return b.revised(op, op[0], ceil_mode=None)
    if not at_risk.any():
        return None
    if not op.attr("count_include_pad") or not (before.any() or after.any()):
        settings = {"auto_pad": None, "count_include_pad": None}
        if (spans >= strides)[at_risk].all():
            return b.revised(op, op[0], pads=[*before, *np.where(at_risk, spans - strides, after)], **settings)
        if at_risk.all():
            return b.revised(op, op[0], pads=[*before, *(spans - 1)], ceil_mode=None, **settings)
    raise InexpressibleError("its ceil_mode adds a window that starts in the padding")


# Arithmetic and layers.


@downgrade("Cast CastLike", 24)
@upgrade("Cast CastLike", 24)
def saturated_infinity(op: Op, b: Translator) -> Results:
    """Refuse a cast that turns infinity into NaN before opset 24, and into the largest number since."""
    if op.facts_of(op.out).dtype.name.endswith("FNUZ") and op.attr("saturate", 1):
        raise InexpressibleError("it saturates infinity differently")
    return None


@downgrade("Clip", 11)
def limits_as_attributes(op: Op, b: Translator) -> Results:
    if op.dtype() not in (DataType.FLOAT, DataType.FLOAT16):
        raise InexpressibleError("its Clip has float32 limits")
    lowest, highest = (float(op.scalar(index)) if op.get(index) else None for index in (1, 2))
    return [b.Clip(op[0], min=lowest, max=highest)]


@downgrade("Pow", 12)
def power_of_one_type(op: Op, b: Translator) -> Results:
    if op.dtype().is_floating_point():
        return [b.Pow(op[0], b.cast(op[1], op[0]))]
    return [b.cast(b.Pow(*(b.Cast(value, to=DataType.DOUBLE.value) for value in op.inputs)), op[0])]


@downgrade("Max Mean Min Sum", 8)
def operands_of_one_shape(op: Op, b: Translator) -> Results:
    if len(set(map(op.shape, op.inputs))) > 1:
        raise InexpressibleError(f"its {op.type} does not broadcast")
    return None


@downgrade("Mod", 28)
def floored_remainder(op: Op, b: Translator) -> Results:
    """Give a remainder of floats the sign of the divisor."""
    if op.attr("fmod") or op.dtype().is_integer():
        return None
    rest = b.Mod(*op.inputs, fmod=1)
    is_opposite = b.Less(b.Mul(b.Sign(rest), b.Sign(op[1])), 0)
    return [b.Where(is_opposite, b.Add(rest, op[1]), rest)]


@downgrade("BitShift", 28)
def unsigned_shift(op: Op, b: Translator) -> Results:
    """Shift unsigned bits, and never by their whole width. A negative number is shifted right as its complement."""
    dtype = op.dtype()
    unsigned = b.const(0, f"uint{dtype.bitwidth}")
    fits = b.And(b.Less(b.int64(op[1]), dtype.bitwidth), b.Greater(b.int64(op[1]), -1))
    x, is_negative = op[0], None
    if op.attr("direction") == "RIGHT" and dtype.name.startswith("INT"):
        is_negative = b.cast(b.Less(x, 0), x)
        x = b.Sub(b.Mul(x, b.Sub(1, b.Mul(is_negative, 2))), is_negative)
    amount = b.cast(b.Mul(op[1], b.cast(fits, x)), unsigned)
    shifted = b.Mul(b.cast(b.again(op, b.cast(x, unsigned), amount), x), b.cast(fits, x))
    if is_negative is None:
        return [shifted]
    return [b.Sub(b.Mul(shifted, b.Sub(1, b.Mul(is_negative, 2))), is_negative)]


@downgrade("Gemm", 29)
def product_of_matrices(op: Op, b: Translator) -> Results:
    if op.rank() != 2:
        raise InexpressibleError("its Gemm takes only matrices")
    return b.revised(op, *op.inputs[: 3 if op.attr("beta", 1) else 2])


@downgrade("Gemm", 11)
def explicit_bias(op: Op, b: Translator) -> Results:
    return None if op.get(2) else b.revised(op, op[0], op[1], b.like(op[0], [0]))


@downgrade("Dropout", 12)
def inference_dropout(op: Op, b: Translator) -> Results:
    if op.get(2) is not None and (op.constant_of(op[2]) is None or op.scalar(2)):
        raise InexpressibleError("its Dropout has no training mode")
    return [op[0], b.Expand(np.True_, b.Shape(op[0]))]


@downgrade(traits.RECURRENT, 14)
def sequence_first(op: Op, b: Translator) -> Results:
    """Transpose the inputs and outputs of a layer that has the batch first."""
    if not op.attr("layout"):
        return None
    inputs = [
        b.Transpose(value, perm=[1, 0, 2]) if value is not None and index in (0, 5, 6) else value
        for index, value in enumerate(op.node.inputs)
    ]
    results = zip(b.revised(op, *inputs, layout=None), ([2, 0, 1, 3], [1, 0, 2], [1, 0, 2]), strict=False)
    return [b.Transpose(value, perm=perm) if value.name else None for value, perm in results]


@downgrade("Attention", 24)
def unpadded_mask(op: Op, b: Translator) -> Results:
    if op.get(3) is not None and op.shape(3)[-1] != op.shape(1)[-2] + (op.shape(4)[-2] if op.get(4) else 0):
        raise InexpressibleError("its Attention does not pad a short mask")
    return None


@downgrade("MeanVarianceNormalization", 29)
def listed_axes(op: Op, b: Translator) -> Results:
    """List the axes, as onnx's shape inference fails on the older op without them."""
    if op.dtype().bitwidth < 32:
        raise InexpressibleError("its MeanVarianceNormalization does not compute in float32")
    op.node.set_attribute(make_attribute("axes", op.attr("axes", [0, 2, 3]) or range(op.rank())))
    return None


@downgrade("If", 11)
def branches_of_one_shape(op: Op, b: Translator) -> Results:
    first, second = ([op.shape(value) for value in branch.outputs] for branch in op.node.subgraphs)
    if first != second:
        raise InexpressibleError("the branches of its If must give equal shapes")
    return None


@downgrade("Scan", 11)
def scan_axes_from_the_front(op: Op, b: Translator) -> Results:
    if min([0, *op.attr("scan_input_axes", ()), *op.attr("scan_output_axes", ())]) < 0:
        raise InexpressibleError("its Scan has no negative axes")
    return None
