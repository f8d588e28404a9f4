"""Estimates how large the values of skipped nodes are, and finds any cause to think that they are not finite."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Value
from tracefold.verify.isolated import UnprovedError
from tracefold.verify.isolated.memo import Memo, Tensor, Tensors
from tracefold.verify.isolated.outline import Outline, Step
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType

_LARGEST = 1e15  # far enough below float32's limit to allow for a rough estimate
_MOST_CANCELLED = 1e3  # A BatchNormalization's mean may be this many standard deviations.
_SCANNED_AT_ONCE = 1 << 19
_BOUNDED = traits.names("Erf HardSigmoid IsNaN Sigmoid Softmax Tanh")
_NOT_NEGATIVE = traits.names("Abs HardSigmoid ReduceL2 Relu Sigmoid Softmax Softplus")
_KEEPS_SIGN = traits.MOVES_DATA | traits.names("Add Cast CastLike Div Mul Reciprocal ReduceMean ReduceSum Sqrt")
_MASKING = traits.names("Add Where")
_WIDE = (DataType.FLOAT, DataType.DOUBLE)


class Magnitude(NamedTuple):
    """The root mean square of a tensor, and its sign: 1 if it is positive, 0 if not negative, and else -1."""

    size: float
    sign: int = -1


def estimate(outline: Outline, tensors: Tensors, memo: Memo) -> dict[Value, Magnitude]:
    """Return the magnitudes in the original. Raise `UnprovedError` unless all its values should be ordinary numbers."""
    found: dict[Value, Magnitude] = {}
    for step in outline.steps.values():
        if step.is_changed or not step.is_skipped:
            continue
        node, output = step.node, tensors[step.node.outputs[0]]
        is_mask_reader = node.op_type == "Attention" or (node.op_type in _MASKING and node.outputs[0] in outline.scores)
        read = step.inputs[:1] if node.op_type == "CastLike" else step.inputs
        floats = [value for value in read if value and tensors[value].dtype in _WIDE]
        operands = [found.get(value) or _measured(tensors[value], is_mask_reader, memo) for value in floats]
        is_guard = node.op_type == "IsNaN" and step.inputs[0] in outline.scores
        if not operands or not (is_guard or all(tensors[value].dtype in _WIDE for value in node.outputs)):
            raise UnprovedError(f"a {node.op_type} node does not compute in float32")
        with np.errstate(all="ignore"):
            size = float(_size(step, operands, [tensors[value] for value in floats], output, tensors))
        if not 1 / _LARGEST < size < _LARGEST:
            raise UnprovedError(f"the value {node.outputs[0].name!r} may be zero, infinite or NaN")
        found |= dict.fromkeys(node.outputs, Magnitude(size, _sign(step, operands, tensors)))
    return found


def _measured(tensor: Tensor, may_be_mask: bool, memo: Memo) -> Magnitude:
    assert tensor.content is not None
    if may_be_mask:  # A row that is masked throughout by minus infinity gives NaN in its example.
        array = np.atleast_2d(tensor.array())
        has_numbers = np.isfinite(array).any(-1).reshape(len(array) if array.ndim > 3 else 1, -1).all(-1).any()
        return Magnitude(1.0 if (array < _LARGEST).all() and has_numbers else math.nan)
    if tensor not in memo.magnitudes:
        payload = tensor.content.raw()
        payload = payload.span if isinstance(payload, spans.Transposed) else payload
        squares, least = 0.0, math.inf
        for start in range(0, len(payload), _SCANNED_AT_ONCE):
            part = np.frombuffer(spans.read(payload, start, _SCANNED_AT_ONCE), tensor.dtype.numpy())
            with np.errstate(all="ignore"):
                squares += float(part @ part)
            least = min(least, float(part.min())) if least >= 0 else least
        sign = int(least > 0) - int(least < 0)
        memo.magnitudes[tensor] = Magnitude(math.sqrt(squares / max(tensor.content.size, 1)), sign)
    magnitude: Magnitude = memo.magnitudes[tensor]
    return magnitude


def _size(step: Step, operands: list[Magnitude], floats: list[Tensor], output: Tensor, tensors: Tensors) -> Any:
    """Return about how large a node's output is, or NaN if the node may be outside its domain."""
    op, sizes = step.node.op_type, np.array([each.size for each in operands])
    if op == "Clip" and all(each.content for each in floats[1:]):
        low, high = (tensors[value] for value in (*step.inputs, None, None)[1:3])
        nearest_to_zero = np.clip(0, low.array() if low else -np.inf, high.array() if high else np.inf)
        return np.hypot(sizes[0], nearest_to_zero.item())
    if not (sizes < _LARGEST).all():
        return math.nan
    if op in traits.FLOAT_PRODUCTS:
        terms = math.prod(floats[1].shape[1:]) if op == "Conv" else max(floats[0].shape[-2:])
        terms = floats[0].shape[-1] if op == "MatMul" else terms
        gain = terms if operands[1].sign >= 0 else math.sqrt(terms)  # Terms of one sign add up.
        factors = [abs(attr(step.node, name, 1.0)) if op == "Gemm" else 1 for name in ("alpha", "beta")]
        return math.hypot(factors[0] * sizes[0] * sizes[1] * gain, factors[1] * sizes[2:].sum())
    if op == "BatchNormalization":
        if not all(each.content for each in floats[1:]):
            return math.nan
        scale, _, mean, variance = (each.array() for each in floats[1:])
        deviation = np.sqrt(variance + attr(step.node, "epsilon", 1e-5))
        is_sound = (np.abs(mean) < _MOST_CANCELLED * deviation).all()
        return math.hypot(sizes[0] * np.median(np.abs(scale / deviation)), *sizes[1:3]) if is_sound else math.nan
    if op in traits.NORMALIZATIONS:
        return sizes[1:].sum() if attr(step.node, "epsilon", 1e-5) > 0 else math.nan
    if op in ("Div", "Reciprocal"):
        divisor = np.abs(floats[-1].array()).min() if floats[-1].content else sizes[-1] * (operands[-1].sign > 0)
        return np.divide(sizes[0] if op == "Div" else 1, divisor)
    if op in ("Pow", "Sqrt"):
        power = _exponent(step, tensors)
        is_defined = operands[0].sign > 0 or (power > 0 and (operands[0].sign == 0 or power.is_integer()))
        return sizes[0] ** power if is_defined else math.nan
    if op in ("ReduceL2", "ReduceSum"):
        return sizes[0] * math.sqrt(math.prod(floats[0].shape) / max(math.prod(output.shape), 1))
    if op == "Attention":
        return sizes[2]
    return 1.0 if op in _BOUNDED else sizes.prod() if op == "Mul" else math.hypot(*sizes)


def _exponent(step: Step, tensors: Tensors) -> float:
    if step.node.op_type == "Sqrt":
        return 0.5
    content = tensors[step.inputs[1]].content
    return float(content.numpy().item()) if content and content.size == 1 else math.nan


def _sign(step: Step, operands: list[Magnitude], tensors: Tensors) -> int:
    op, signs = step.node.op_type, [each.sign for each in operands]
    is_square = (op == "Pow" and _exponent(step, tensors) % 2 == 0) or (op == "Mul" and len(set(step.inputs)) == 1)
    if is_square or op in _NOT_NEGATIVE:
        return 0
    if op == "Max" or (op == "Add" and min(signs) >= 0):
        return max(signs)
    if op == "Clip" and len(signs) > 1 and step.inputs[1]:
        return min(signs[1:])
    return min(signs) if op in _KEEPS_SIGN else -1
