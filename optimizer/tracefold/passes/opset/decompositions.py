"""Spells ops out in other ops, where the standard gives no function body, or one that rounds badly."""

from __future__ import annotations

from functools import reduce
from itertools import pairwise

import numpy as np

from tracefold.ir.graph import Value
from tracefold.passes.opset.translator import InexpressibleError, Results, Translator, constant_ints, decomposition
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.conformance import type_name
from tracefold.shapes.facts import Op, known, normal_axis
from tracefold.weights.datatypes import DataType


def _stashed(op: Op, b: Translator, value: Value) -> Value:
    """Return a value in the type in which a normalization takes its statistics."""
    return b.cast(value, b.const(0, DataType(op.attr("stash_type", 1)).numpy()))


@decomposition("LayerNormalization")
def layer_norm(op: Op, b: Translator) -> Results:
    """Centre before squaring. The standard's body subtracts two squares, which loses a small variance."""
    axis, x = op.attr("axis", -1), _stashed(op, b, op[0])
    axes = list(range(axis, 0 if axis < 0 else op.rank()))
    mean = b.ReduceMean(x, axes)
    centred = b.Sub(x, mean)
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2), axes), op.attr("epsilon", 1e-5)))
    scaled = b.Mul(b.cast(b.Div(centred, deviation), op[0]), op[1])
    return [b.Add(scaled, op[2]) if op.get(2) else scaled, mean, b.Reciprocal(deviation)]


@decomposition("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(op: Op, b: Translator) -> Results:
    axis, x = op.attr("axis", -1), _stashed(op, b, op[0])
    axes = list(range(axis, 0 if axis < 0 else op.rank()))
    root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2), axes), op.attr("epsilon", 1e-5)))
    return [b.Mul(b.cast(b.Div(x, root), op[1]), op[1]), b.Reciprocal(root)]


@decomposition("GroupNormalization")
def group_norm(op: Op, b: Translator) -> Results:
    """Normalize each group as an instance. Scale and bias were by group before opset 21, and are by channel since."""
    groups = op.attr("num_groups")
    x = _stashed(op, b, op[0])
    count = b.Div(b.ReduceProd(b.Shape(x, start=1)), groups)  # A -1 would fail on an empty batch.
    grouped = b.Reshape(x, b.Concat([0, groups], count, axis=0))
    neutral = [b.like(x, np.full(groups, number)) for number in (1, 0)]
    y = b.cast(b.InstanceNormalization(grouped, *neutral, epsilon=op.attr("epsilon")), op[0])
    if op.opset < 21:
        return [b.Reshape(b.Add(b.Mul(y, b.Unsqueeze(op[1], [1])), b.Unsqueeze(op[2], [1])), b.Shape(x))]
    scale, bias = (b.Reshape(value, [-1] + [1] * (op.rank() - 2)) for value in op.inputs[1:])
    return [b.Add(b.Mul(b.Reshape(y, b.Shape(x)), scale), bias)]


@decomposition("BatchNormalization")
def batch_norm_in_training(op: Op, b: Translator) -> Results:
    if not op.attr("training_mode"):
        return None
    x, scale, bias, *running = op.inputs
    axes, by_channel = [0, *range(2, op.rank())], [-1] + [1] * (op.rank() - 2)
    mean = b.ReduceMean(x, axes, keepdims=0)
    centred = b.Sub(x, b.Reshape(mean, by_channel))
    variance = b.ReduceMean(b.Mul(centred, centred), axes, keepdims=0)
    y = b.BatchNormalization(x, scale, bias, mean, variance, epsilon=op.attr("epsilon"))
    kept, pairs = op.attr("momentum", 0.9), zip(running, (mean, variance), strict=True)
    return [y, *(b.Add(b.Mul(old, kept), b.Mul(b.cast(new, old), 1 - kept)) for old, new in pairs)]


@decomposition("Max Min")
def extreme_of_integers(op: Op, b: Translator) -> Results:
    if not op.dtype().is_integer() or op.dtype() == DataType.UINT64:
        return None
    comparison = "Greater" if op.type == "Max" else "Less"
    operands = [value if op.dtype() == DataType.INT32 else b.int64(value) for value in op.inputs]
    return [b.cast(reduce(lambda x, y: b.Where(b.op(comparison, x, y), x, y), operands), op[0])]


@decomposition("Clip Relu")
def clip(op: Op, b: Translator) -> Results:
    result, lowest = op[0], b.like(op[0], 0) if op.type == "Relu" else op.get(1)
    if lowest is not None:
        result = b.Max(result, lowest)
    return [b.Min(result, op[2]) if op.get(2) else result]


@decomposition("Log1p")
def log1p(op: Op, b: Translator) -> Results:
    """Correct log(1 + x) by how the sum was rounded, which keeps the digits of a small x."""
    total = b.Add(op[0], 1)
    logarithm, rounded = b.Log(total), b.Sub(total, 1)
    corrected = b.Where(b.Equal(rounded, op[0]), logarithm, b.Mul(logarithm, b.Div(op[0], rounded)))
    return [b.Where(b.Equal(total, 1), op[0], corrected)]


@decomposition("Expm1")
def expm1(op: Op, b: Translator) -> Results:
    """Correct exp(x) - 1 near 0 by how the power was rounded."""
    power = b.Exp(op[0])
    plain = b.Sub(power, 1)
    corrected = b.Where(b.Less(b.Abs(op[0]), 1), b.Mul(plain, b.Div(op[0], b.Log(power))), plain)
    return [b.Where(b.Equal(power, 1), op[0], corrected)]


@decomposition("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor")
def bitwise(op: Op, b: Translator) -> Results:
    """Find the bits that two numbers share. Or and Xor follow from those and the sum."""
    x = b.int64(op[0])
    if op.type == "BitwiseNot":
        return [b.cast(b.Sub(-1, x), op[0])]
    y, places = b.int64(op[1]), np.arange(op.dtype().bitwidth, dtype=np.uint64)

    def bits(value: Value) -> Value:
        unsigned = b.Cast(b.Unsqueeze(value, [-1]), to=DataType.UINT64.value)
        return b.int64(b.Mod(b.BitShift(unsigned, places, direction="RIGHT"), 2))

    shared = b.MatMul(b.Mul(bits(x), bits(y)), (2**places).astype(np.int64))
    if op.type == "BitwiseAnd":
        return [b.cast(shared, op[0])]
    return [b.cast(b.Sub(b.Add(x, y), b.Mul(shared, 1 if op.type == "BitwiseOr" else 2)), op[0])]


@decomposition("CumProd")
def running_product(op: Op, b: Translator) -> Results:
    axis, direction = normal_axis(known(constant_ints(op, 1, "axes"))[0], op.rank()), [op.attr("reverse", 0)]
    others = [each for each in range(op.rank()) if each != axis]
    ones = b.Expand(b.like(op[0], 1), b.Gather(b.Shape(op[0]), others))
    inner = b.fork()
    before, factor = inner.body_input(ones), inner.body_input(ones)
    after = inner.Mul(before, factor)
    body = inner.body([before, factor], [after, before if op.attr("exclusive") else after])
    settings = {"scan_input_axes": [axis], "scan_input_directions": direction}
    settings |= {"scan_output_axes": [axis], "scan_output_directions": direction}
    return b.multi("Scan", 2, ones, op[0], body=body, num_scan_inputs=1, **settings)[1:]


@decomposition("Trilu")
def triangle(op: Op, b: Translator) -> Results:
    rows, columns = (b.arange(b.size(op[0], axis)) for axis in (-2, -1))
    diagonal = b.Unsqueeze(b.Add(rows, op[1]) if op.get(1) else rows, [1])
    outside = b.op("Less" if op.attr("upper", 1) else "Greater", columns, diagonal)
    if op.dtype() == DataType.BOOL:
        return [b.And(op[0], b.Not(outside))]
    return [b.Where(outside, b.like(op[0], 0), op[0])]


@decomposition("ConstantOfShape")
def fill(op: Op, b: Translator) -> Results:
    element = op.attr("value").numpy() if op.attr("value") else np.float32(0)
    return [b.Expand(np.reshape(element, ()), op[0])]


@decomposition("OptionalGetElement OptionalHasElement")
def not_optional(op: Op, b: Translator) -> Results:
    """Answer for an input that is left out, or is no optional."""
    if op.inputs and not type_name(op.facts_of(op[0])).startswith(("tensor", "seq")):
        return None
    return [op[0] if op.type == "OptionalGetElement" else b.const(bool(op.inputs))]


@decomposition("Bernoulli")
def bernoulli(op: Op, b: Translator) -> Results:
    """Refuse, as the standard's text draws 1 with probability p, and its function body with 1 - p."""
    raise InexpressibleError("it has no Bernoulli")


@decomposition("Split")
def slices(op: Op, b: Translator) -> Results:
    """Cut parts whose sizes are not constant."""
    axis, ends = op.attr("axis", 0), b.CumSum(op[1], np.int64(0))
    bounds = [b.const([0], np.int64), *(b.Gather(ends, [index]) for index in range(len(op.node.outputs)))]
    return [b.Slice(op[0], start, end, [axis]) for start, end in pairwise(bounds)]


@decomposition("Pad")
def wrap_around(op: Op, b: Translator) -> Results:
    if op.attr("mode") != "wrap":
        return None
    result, axes = op[0], op.ints(3) or range(op.rank())
    for index, axis in enumerate(axes):
        places = [index, index + len(axes)]
        if all(known(op.vector(1))[place] == 0 for place in places):
            continue
        size, (before, after) = b.size(op[0], axis), (b.Gather(op[1], [place]) for place in places)
        added = [b.Max(pad, 0) for pad in (before, after)]  # Negative pads crop first.
        length = b.Add(b.Add(before, size), after)
        positions = b.Mod(b.Sub(b.arange(length), added[0]), b.Sub(length, b.Add(*added)))
        result = b.Gather(result, b.Add(positions, b.Sub(added[0], before)), axis=axis)
    return [result]


@decomposition("Einsum")
def einsum(op: Op, b: Translator) -> Results:
    """Align the operands' axes by letter, and contract two operands with one MatMul."""
    terms, result = _einsum_terms(op)
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise InexpressibleError("it has no Einsum, and this one has a diagonal or more than two operands")

    def arranged(index: int, letters: str) -> Value:
        """Return an operand with one axis for each letter, and summed over its others."""
        value, term = op[index], terms[index]
        if summed := [axis for axis, letter in enumerate(term) if letter not in letters]:
            value = b.ReduceSum(value, summed, keepdims=0)
        kept = [letter for letter in term if letter in letters]
        if len(kept) > 1:
            value = b.Transpose(value, perm=[kept.index(letter) for letter in letters if letter in kept])
        missing = [axis for axis, letter in enumerate(letters) if letter not in kept]
        return b.Unsqueeze(value, missing) if missing else value

    if len(terms) == 1:
        return [arranged(0, result)]
    inner = "".join(letter for letter in terms[0] if letter in terms[1] and letter not in result)
    if not inner:
        return [b.Mul(arranged(0, result), arranged(1, result))]
    # "(" and ")" stand for an axis of size 1, where an operand has no letter of its own.
    row = ["(", *(letter for letter in result if letter not in terms[1])][-1]
    column = [")", *(letter for letter in result if letter not in terms[0])][-1]
    batch = "".join(letter for letter in result + inner[1:] if letter not in (row, column))
    product = b.MatMul(arranged(0, batch + row + inner[0]), arranged(1, batch + inner[0] + column))
    letters = batch + row + column
    if summed := [axis for axis, letter in enumerate(letters) if letter not in result]:
        product = b.ReduceSum(product, summed, keepdims=0)
    kept = [letter for letter in letters if letter in result]
    return [b.Transpose(product, perm=[kept.index(letter) for letter in result]) if len(kept) > 1 else product]


def _einsum_terms(op: Op) -> tuple[list[str], str]:
    """Return the letters of each operand and of the result, with digits for the axes of an ellipsis."""
    left, arrow, result = op.attr("equation").replace(" ", "").partition("->")
    terms, widest = [], ""
    for index, term in enumerate(left.split(",")):
        digits = "9876543210"[10 - (op.rank(index) - len(term) + 3) :] if "..." in term else ""
        terms.append(term.replace("...", digits))
        widest = max(widest, digits, key=len)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return terms, result.replace("...", widest)


def _for_each_element(op: Op, b: Translator, parameter: Value) -> Value:
    """Return a scale or a zero point in a shape that broadcasts to the data."""
    if size := op.attr("block_size"):
        return b.Gather(parameter, b.Div(b.arange(b.size(op[0], op.axis(1))), size), axis=op.axis(1))
    if op.shape(1) in ((), (1,)):
        return b.Reshape(parameter, [])
    return b.Reshape(parameter, [-1] + [1] * (op.rank() - 1 - op.axis(1)))


def _integers_as_floats(op: Op, b: Translator, index: int) -> Value:
    """Return an input as float32. A constant of packed integers is stored in bytes."""
    value = op[index]
    if op.dtype(index).bitwidth < 8 and op.dtype(index).is_integer() and (weight := op.constant_of(value)):
        value = b.const(weight.numpy().astype(np.int8))
    return b.Cast(value, to=DataType.FLOAT.value)


@decomposition("DequantizeLinear")
def dequantize(op: Op, b: Translator) -> Results:
    x = _integers_as_floats(op, b, 0)
    if op.get(2) is not None:
        x = b.Sub(x, _for_each_element(op, b, _integers_as_floats(op, b, 2)))
    return [b.cast(b.Mul(x, _for_each_element(op, b, b.cast(op[1], x))), op.out)]


@decomposition("QuantizeLinear")
def quantize(op: Op, b: Translator) -> Results:
    dtype = op.dtype(op.out)
    if not dtype.is_integer() or dtype.bitwidth < 8 or op.attr("precision"):
        return None
    y = b.Round(b.Cast(b.Div(b.cast(op[0], op[1]), _for_each_element(op, b, op[1])), to=DataType.FLOAT.value))
    if op.get(2) is not None:
        y = b.Add(y, _for_each_element(op, b, b.cast(op[2], y)))
    limits = np.iinfo(dtype.numpy())
    return [b.cast(b.Clip(y, limits.min, limits.max), op.out)]


# The rest were experimental ops. The standard dropped them, and onnxruntime runs them in the opsets of their time.


@decomposition("MeanVarianceNormalization")
def standardize(op: Op, b: Translator) -> Results:
    if op.opset >= 9:  # It then joined the standard, in another form.
        return None
    axes = [0, 1, 2, 3] if op.attr("across_channels") else [0, 2, 3]
    centred = b.Sub(op[0], b.ReduceMean(op[0], axes))
    if not op.attr("normalize_variance", 1):
        return [centred]
    return [b.Div(centred, b.Sqrt(b.ReduceMean(b.Mul(centred, centred), axes)))]


@decomposition("Affine")
def affine(op: Op, b: Translator) -> list[Value]:
    return [b.Add(b.Mul(op[0], op.attr("alpha", 1.0)), op.attr("beta", 0.0))]


@decomposition("Scale ImageScaler")
def scale(op: Op, b: Translator) -> list[Value]:
    scaled = b.Mul(op[0], op.attr("scale", 1.0))
    if not op.attr("bias"):
        return [scaled]
    return [b.Add(scaled, b.like(scaled, np.reshape(op.attr("bias"), (-1, 1, 1))))]


@decomposition("ScaledTanh ParametricSoftplus")
def scaled_activation(op: Op, b: Translator) -> list[Value]:
    activation = "Tanh" if op.type == "ScaledTanh" else "Softplus"
    return [b.Mul(b.op(activation, b.Mul(op[0], op.attr("beta", 1.0))), op.attr("alpha", 1.0))]


@decomposition("Crop")
def crop(op: Op, b: Translator) -> list[Value]:
    left, top, right, bottom = op.attr("border", ())
    ends = [-border if border else TO_THE_END for border in (bottom, right)]
    if op.attr("scale"):
        height, width = op.attr("scale")
        ends = [top + height, left + width]
    return [b.Slice(op[0], [top, left], ends, [2, 3])]


@decomposition("DynamicSlice")
def dynamic_slice(op: Op, b: Translator) -> list[Value]:
    return [b.Slice(*op.inputs)]
