"""Translations of nodes into the next version of their op. Where the standard was vague, they follow onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.passes.opset.resampling import unless_empty
from tracefold.passes.opset.translator import InexpressibleError, Results, Translator, upgrade
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType


@upgrade("Add And Div Equal Greater Less Mul Or Pow Sub Xor", 7)
def numpy_broadcasting(op: Op, b: Translator) -> Results:
    """Give the second operand the trailing axes that `axis` implied."""
    second = op[1]
    if op.attr("broadcast") and op.attr("axis") is not None and op.axis() + op.rank(1) < op.rank():
        second = b.Unsqueeze(second, list(range(op.rank(1), op.rank() - op.axis())))
    return b.revised(op, op[0], second, broadcast=None, axis=None)


@upgrade("BatchNormalization Dropout Gemm GRU LSTM RNN", 7)
def without_early_flags(op: Op, b: Translator) -> Results:
    return b.revised(op, *op.node.inputs, is_test=None, broadcast=None, output_sequence=None)


@upgrade("PRelu", 7)
def slope_by_channel(op: Op, b: Translator) -> Results:
    """Align a vector of slopes with the channels, and not with the last axis."""
    if op.rank(1) != 1 or op.rank() < 3:
        return None
    return b.revised(op, op[0], b.Unsqueeze(op[1], list(range(1, op.rank() - 1))))


@upgrade("Reshape", 5)
def shape_as_input(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], op.attr("shape"), shape=None, consumed_inputs=None)


@upgrade("Cast", 6)
def type_as_number(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], to=DataType[op.attr("to").upper()].value)


@upgrade("Concat", 4)
def explicit_axis(op: Op, b: Translator) -> Results:
    return b.revised(op, *op.inputs, axis=op.attr("axis", 1))


@upgrade("Slice", 10)
def bounds_as_inputs(op: Op, b: Translator) -> Results:
    return [b.Slice(op[0], op.attr("starts"), op.attr("ends"), op.attr("axes"))]


@upgrade("TopK", 10)
def count_as_input(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], [op.attr("k")], k=None)


@upgrade("Scatter", 11)
def scatter(op: Op, b: Translator) -> Results:
    return [b.ScatterElements(*op.inputs, axis=op.attr("axis"))]


@upgrade("ReduceSum Squeeze Unsqueeze", 13)
@upgrade(traits.REDUCTIONS - {"ReduceSum"}, 18)
def axes_as_input(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], op.attr("axes") or None, axes=None)


@upgrade("Split", 13)
def parts_as_input(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], op.attr("split") or None, split=None)


@upgrade("Split", 18)
def counted_parts(op: Op, b: Translator) -> Results:
    return None if op.get(1) else b.revised(op, op[0], num_outputs=len(op.node.outputs))


@upgrade("Resize", 13)
def optional_inputs(op: Op, b: Translator) -> Results:
    """Leave out the inputs that were empty, and replace the mode `tf_half_pixel_for_nn`."""
    mode, rounding = op.attr("coordinate_transformation_mode"), op.attr("nearest_mode")
    if mode == "tf_half_pixel_for_nn":
        if op.attr("mode", "nearest") != "nearest" or rounding != "floor":
            raise InexpressibleError("it has no coordinate_transformation_mode 'tf_half_pixel_for_nn'")
        mode, rounding = "half_pixel", "round_prefer_ceil"  # floor(x) is x - 0.5, rounded half up.
    given = [unless_empty(op, index) for index in (1, 2, 3)]
    return b.revised(op, op[0], *given, coordinate_transformation_mode=mode, nearest_mode=rounding)


@upgrade("RoiAlign", 16)
def unshifted_boxes(op: Op, b: Translator) -> Results:
    return b.revised(op, *op.inputs, coordinate_transformation_mode="output_half_pixel")


@upgrade("GridSample", 20)
def modes_for_any_rank(op: Op, b: Translator) -> Results:
    return b.revised(op, *op.inputs, mode=op.attr("mode", "bilinear").removeprefix("bi"))


@upgrade("DFT", 20)
def axis_as_input(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], op.get(1), np.int64(op.attr("axis", 1)), axis=None)


@upgrade("Attention", 24)
def mask_of_full_length(op: Op, b: Translator) -> Results:
    """Broadcast a mask over the keys, as a short one is now padded."""
    if op.get(3) is None:
        return None
    mask = op.facts_of(op[3]).shape
    if mask and ((isinstance(mask[-1], int) and mask[-1] > 1) or (not op.get(4) and mask[-1] == op.shape(1)[-2])):
        return None
    length = b.size(op[1], -2)
    if op.get(4):
        length = b.Add(length, b.size(op[4], -2))
    return b.revised(op, *op.node.inputs[:3], b.Expand(op[3], length), *op.node.inputs[4:])


@upgrade("HammingWindow", 29)
def exact_coefficients(op: Op, b: Translator) -> Results:
    return b.revised(op, op[0], alpha=25 / 46, beta=21 / 46)


@upgrade("Softmax LogSoftmax Hardmax", 13)
def softmax(op: Op, b: Translator) -> list[Value]:
    """Flatten all axes from `axis` on into one, as these ops did before opset 13."""
    axis, shape = op.attr("axis", 1), op.facts_of(op[0]).shape
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return [b.op(op.type, op[0], axis=-1)]
    return [b.reshape_like(b.op(op.type, b.Flatten(op[0], axis=axis), axis=-1), op[0])]


@upgrade("Clip", 11)
def clip(op: Op, b: Translator) -> list[Value]:
    low = high = None
    if op.attr("min") is not None:
        low = b.like(op[0], op.attr("min"))
    if op.attr("max") is not None:
        high = b.like(op[0], op.attr("max"))
    return [b.Clip(op[0], low, high)]


@upgrade("Pad", 11)
def pad(op: Op, b: Translator) -> list[Value]:
    return [b.Pad(op[0], list(op.attr("pads", ())), op.attr("value") or None, mode=op.attr("mode"))]


@upgrade("Dropout", 10, 12)
def dropout(op: Op, b: Translator) -> list[Value]:
    """Pass the input through, with a mask of zeros as onnxruntime gave it. The mask is now all true."""
    mask = b.zeros(op[0])
    if op.opset >= 10:
        mask = b.Cast(mask, to=DataType.BOOL.value)
    return [op[0], mask]


@upgrade("BatchNormalization", 9, 14)
def batch_norm(op: Op, b: Translator) -> Sequence[Value]:
    """Spell out the old modes: further outputs meant training, and `spatial=0` statistics for each element."""
    x, scale, bias, mean, variance = op.inputs
    settings = attrs(op.node) | {"spatial": None}
    if any(value.name for value in op.node.outputs[1:]):
        results = b.at(15).multi(op.type, 3, *op.inputs, training_mode=1, **settings)
        return [*results, *_batch_statistics(op, b)]
    if op.attr("spatial", 1):
        return [b.op(op.type, *op.inputs, **settings)]
    deviation = b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5)))
    return [b.Add(b.Mul(b.Div(b.Sub(x, mean), deviation), scale), bias)]


def _batch_statistics(op: Op, b: Translator) -> list[Value]:
    """Return each channel's mean, and the inverse of its deviation."""
    x = b.Reshape(op[0], [0, 0, -1])
    centred = b.Sub(x, b.ReduceMean(x, [0, 2]))
    variance = b.ReduceMean(b.Mul(centred, centred), [0, 2], keepdims=0)
    return [b.ReduceMean(x, [0, 2], keepdims=0), b.Reciprocal(b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5))))]


@upgrade("Upsample", 9, 10)
@upgrade("Resize", 11)
def resize(op: Op, b: Translator) -> list[Value]:
    """Sample from the corner, as up to opset 10. `nearest` rounded up on axes that shrank, and down on others."""
    scales = op.get(1)
    if scales is None:
        scales = b.const(op.attr("scales"), np.float32)
    mode, rounding = op.attr("mode", "nearest"), "floor"
    if op.type == "Resize" and mode == "nearest":
        constant = op.constant_of(scales)
        if constant is None or constant.numpy().min() < 1 < constant.numpy().max():
            return [_nearest_by_axis(op, b, scales)]
        if constant.numpy().min() < 1:
            rounding = "ceil"
    settings = {"mode": mode, "nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    return [b.at(18).Resize(op[0], None, scales, **settings)]


def _nearest_by_axis(op: Op, b: Translator, scales: Value) -> Value:
    """Resize by a Gather for each axis, since a current Resize rounds all axes the same way."""
    result, before = op[0], b.Shape(op[0])
    after = b.Cast(b.Mul(b.cast(before, scales), scales), to=DataType.INT64.value)
    # onnxruntime only copies a tensor whose shape does not change.
    changes = b.Greater(b.ReduceL1(b.cast(b.Sub(after, before), scales)), 0)
    constant, shape = op.constant_of(scales), op.facts_of(op[0]).shape
    rank = op.dims(scales)[0] if shape is None else len(shape)
    for axis in range(rank):
        if constant is not None and constant.numpy()[axis] == 1:
            continue
        scale = b.Where(changes, b.Gather(scales, [axis]), 1)
        source = b.Div(b.cast(b.arange(b.Gather(after, [axis])), scales), scale)
        nearest = b.cast(b.Where(b.Less(scale, 1), b.Ceil(source), b.Floor(source)), before)
        result = b.Gather(result, b.Min(nearest, b.Sub(b.size(op[0], axis), 1)), axis=axis)
    return result


@upgrade("Scan", 9)
def batched_scan(op: Op, b: Translator) -> Sequence[Value]:
    """Rewrite a Scan with a batch axis as a Scan over the batch, whose body holds a Scan over the steps.

    It ran once for each item of the batch, perhaps over a part of the steps, and filled up the outputs with zeros.
    """
    inner = b.fork()
    output_count, sequence_count = len(op.node.outputs), op.attr("num_scan_inputs")
    items = [inner.body_input(value, drop_first_axis=True) for value in op.inputs]
    states, sequences = items[:-sequence_count], items[-sequence_count:]
    length = steps = inner.size(sequences[0], 0)
    if op.get(0) is not None:  # The optional first input has the lengths, and is no state.
        length = inner.Unsqueeze(states.pop(0), [0])
    taken = [inner.Slice(value, [0], length) for value in sequences]
    settings = {"body": op.attr("body"), "scan_input_directions": op.attr("directions")}
    op.node.remove_attribute("body")
    results = inner.multi("Scan", output_count, *states, *taken, num_scan_inputs=sequence_count, **settings)
    filled = []
    for value in results[len(states) :]:
        missing = inner.Concat(inner.Sub(steps, length), inner.Shape(value, start=1), axis=0)
        filled.append(inner.Concat(value, inner.Expand(inner.like(value, 0), missing), axis=0))
    body = inner.body(items, [*results[: len(states)], *filled])
    return b.multi("Scan", output_count, *op.inputs, body=body, num_scan_inputs=len(items))
