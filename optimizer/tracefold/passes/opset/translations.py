"""Rewrites ops of old opsets as current ones that compute what onnxruntime did.

These are the ops that onnx's version converter refuses, or gives another meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Node, Value
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.editor import Editor
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType

# (op at its old opset, builder) -> its outputs, or None if the node means the same as it is
Translation = Callable[[Op, Editor], Sequence[Value] | None]
_TRANSLATIONS: dict[str, tuple[Translation, range]] = {}


def translation_of(node: Node, opset: int) -> Translation | None:
    if node.op_type not in _TRANSLATIONS:
        return None
    rule, opsets = _TRANSLATIONS[node.op_type]
    return rule if opset in opsets else None


def translation(ops: str, before: int) -> Callable[[Translation], Translation]:
    """Register a translation for the opsets below `before`."""

    def register(rule: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(traits.names(ops), (rule, range(before))))
        return rule

    return register


@translation("Softmax LogSoftmax Hardmax", before=13)
def softmax(op: Op, b: Editor) -> list[Value]:
    """Flatten all axes from `axis` on into one, as these ops did before opset 13."""
    axis, shape = op.attr("axis", 1), op.facts_of(op[0]).shape
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        return [b.op(op.type, op[0], axis=-1)]
    return [b.reshape_like(b.op(op.type, b.Flatten(op[0], axis=axis), axis=-1), op[0])]


@translation("Clip", before=11)
def clip(op: Op, b: Editor) -> list[Value]:
    low = high = None
    if op.attr("min") is not None:
        low = b.like(op[0], op.attr("min"))
    if op.attr("max") is not None:
        high = b.like(op[0], op.attr("max"))
    return [b.Clip(op[0], low, high)]


@translation("Pad", before=11)
def pad(op: Op, b: Editor) -> list[Value]:
    return [b.Pad(op[0], list(op.attr("pads", ())), op.attr("value"), mode=op.attr("mode"))]


@translation("Dropout", before=12)
def dropout(op: Op, b: Editor) -> list[Value]:
    """Pass the input through, with a mask of zeros as onnxruntime gave it. The mask is now all true."""
    mask = b.zeros(op[0])
    if op.opset >= 10:
        mask = b.Cast(mask, to=DataType.BOOL.value)
    return [op[0], mask]


@translation("BatchNormalization", before=14)
def batch_norm(op: Op, b: Editor) -> Sequence[Value]:
    """Spell out the old modes: further outputs meant training, and `spatial=0` statistics for each element."""
    x, scale, bias, mean, variance = op.inputs
    settings = attrs(op.node) | {"spatial": None}
    if len(op.node.outputs) > 1:
        results = b.multi(op.type, 3, *op.inputs, training_mode=1, **settings)
        return [*results, *_batch_statistics(op, b)]
    if op.attr("spatial", 1):
        return [b.op(op.type, *op.inputs, **settings)]
    deviation = b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5)))
    return [b.Add(b.Mul(b.Div(b.Sub(x, mean), deviation), scale), bias)]


def _batch_statistics(op: Op, b: Editor) -> list[Value]:
    """Return each channel's mean, and the inverse of its deviation."""
    x = b.Reshape(op[0], [0, 0, -1])
    centred = b.Sub(x, b.ReduceMean(x, [0, 2]))
    variance = b.ReduceMean(b.Mul(centred, centred), [0, 2], keepdims=0)
    return [b.ReduceMean(x, [0, 2], keepdims=0), b.Reciprocal(b.Sqrt(b.Add(variance, op.attr("epsilon", 1e-5))))]


@translation("Resize Upsample", before=13)
def resize(op: Op, b: Editor) -> list[Value] | None:
    """Sample from the corner, as up to opset 10. `nearest` rounded up on axes that shrank, and down on others."""
    if op.opset > 10:
        return None  # The converter refuses `tf_half_pixel_for_nn`, which onnxruntime still runs.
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
    return [b.Resize(op[0], None, scales, **settings)]


def _nearest_by_axis(op: Op, b: Editor, scales: Value) -> Value:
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


@translation("Scan", before=9)
def batched_scan(op: Op, b: Editor) -> Sequence[Value]:
    """Rewrite a Scan with a batch axis as a Scan over the batch, whose body holds a Scan over the steps.

    It ran once for each item of the batch, perhaps over a part of the steps, and filled up the outputs with zeros.
    """
    inner = Editor(b.shapes)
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
    pads = inner.Concat([0], inner.Sub(steps, length), axis=0)
    filled = [inner.Pad(value, pads, None, [0]) for value in results[len(states) :]]
    body = inner.body(items, [*results[: len(states)], *filled])
    return b.multi("Scan", output_count, *op.inputs, body=body, num_scan_inputs=len(items))


# The rest were experimental ops. The standard dropped them, and onnxruntime runs them in the opsets of their time.


@translation("MeanVarianceNormalization", before=9)
def standardize(op: Op, b: Editor) -> list[Value]:
    axes = [0, 1, 2, 3] if op.attr("across_channels") else [0, 2, 3]
    centred = b.Sub(op[0], b.ReduceMean(op[0], axes))
    if not op.attr("normalize_variance", 1):
        return [centred]
    return [b.Div(centred, b.Sqrt(b.ReduceMean(b.Mul(centred, centred), axes)))]


@translation("Affine", before=10)
def affine(op: Op, b: Editor) -> list[Value]:
    return [b.Add(b.Mul(op[0], op.attr("alpha", 1.0)), op.attr("beta", 0.0))]


@translation("Scale ImageScaler", before=10)
def scale(op: Op, b: Editor) -> list[Value]:
    scaled = b.Mul(op[0], op.attr("scale", 1.0))
    if not op.attr("bias"):
        return [scaled]
    return [b.Add(scaled, b.like(scaled, np.reshape(op.attr("bias"), (-1, 1, 1))))]


@translation("ScaledTanh ParametricSoftplus", before=10)
def scaled_activation(op: Op, b: Editor) -> list[Value]:
    activation = "Tanh" if op.type == "ScaledTanh" else "Softplus"
    return [b.Mul(b.op(activation, b.Mul(op[0], op.attr("beta", 1.0))), op.attr("alpha", 1.0))]


@translation("Crop", before=10)
def crop(op: Op, b: Editor) -> list[Value]:
    left, top, right, bottom = op.attr("border", ())
    ends = [-border if border else TO_THE_END for border in (bottom, right)]
    if op.attr("scale"):
        height, width = op.attr("scale")
        ends = [top + height, left + width]
    return [b.Slice(op[0], [top, left], ends, [2, 3])]


@translation("DynamicSlice", before=10)
def dynamic_slice(op: Op, b: Editor) -> list[Value]:
    return [b.Slice(*op.inputs)]
