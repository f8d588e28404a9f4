"""Moves part of a normalization's outlying gains into the matrix after it, as SmoothQuant does with measured ones.

A channel with a gain of 15 multiplies the rounding errors of its weights by as much. It also takes the precision from
its neighbours when onnxruntime rounds the activations. Left so, GPT-2's last layer alone costs 3% of perplexity.
"""

from __future__ import annotations

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Value
from tracefold.passes.quantization.matrices import Matrix
from tracefold.weights.blocks import Array

_OUTLIER = 8  # times the median gain
_MOST_GAIN = 8
_PASSING = traits.KEEPS_ORDER | {"Cast", "Gather", "Slice"}


def column_gains(matrix: Matrix) -> Array | None:
    """Return the powers of two by which to multiply a matrix's columns, or None if its input has no outliers."""
    products = [use.node for use in matrix.uses if use.is_product]
    if not products or not all(map(matrix.is_read_by_rows, matrix.uses)) or any(attr(n, "transA") for n in products):
        return None
    gains = _normalization_gains(products[0].inputs[0], matrix.shape[1])
    if gains is None or not 0 < _OUTLIER * np.median(gains) <= gains.max() < np.inf:
        return None
    roots = np.sqrt(gains / np.median(gains)).clip(1, _MOST_GAIN)
    return np.asarray(np.exp2(np.rint(np.log2(roots))), np.float32)


def _normalization_gains(value: Value | None, length: int) -> Array | None:
    """Return the magnitudes of the vector by which a value was last multiplied, if one was."""
    node = _source(value).producer if value else None
    if node is None or node.op_type not in ("LayerNormalization", "RMSNormalization", "Mul"):
        return None
    weights = (_source(operand).weight for operand in node.inputs[:2] if operand)
    return next((np.abs(each.numpy().astype(np.float32)) for each in weights if each and each.dims == (length,)), None)


def _source(value: Value) -> Value:
    """Return a value as it was before it was reshaped, cut, cast or given a bias."""
    while value.producer is not None and value.producer.op_type in _PASSING | {"Add"}:
        first, *others = value.producer.inputs
        if first is None or (value.producer.op_type == "Add" and not all(each and each.weight for each in others)):
            break
        value = first
    return value
