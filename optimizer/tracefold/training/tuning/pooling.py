"""Reduces a sequence or a feature map to one vector for each example, for --pool."""

from __future__ import annotations

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Value
from tracefold.options.training import Pool
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.builder import Builder
from tracefold.shapes.text import facts_text
from tracefold.weights.datatypes import DataType

_FIRST_WITH_CUMSUM = 11
_ON_MAPS = traits.names("Conv ConvTranspose MaxPool AveragePool")
_KEEP_LAYOUT = traits.UNARY | traits.names("Add Mul Clip Identity BatchNormalization Dropout")


def pooled(b: Builder, features: Value, pool: Pool) -> Value:
    rank = len(b.shape(features))
    is_map = rank > 3 or _comes_from_convolution(features)
    if rank < 3 or (is_map and pool != "mean"):
        cause = f"--pool {pool} does not suit {features.name!r}, which is {facts_text(b.shapes[features])}"
        hint = "Leave --pool out, or name an earlier value with --head-at." if rank < 3 else "Pass --pool mean."
        raise TracefoldError(cause, file=b.model.label, hint=hint)
    if is_map:
        first = 1 if _has_channels_last(features) else 2
        return b.with_axes("ReduceMean", features, range(first, first + rank - 2), keepdims=0)
    mask = _attention_mask(b)
    if mask is not None:
        shares = b.with_axes("Unsqueeze", _shares(b, _own_positions(b, mask, features), pool), [1])
        return _with_width(b, b.with_axes("Squeeze", b.MatMul(shares, features), [1]), features)
    if pool == "mean":
        return b.with_axes("ReduceMean", features, [1], keepdims=0)
    return b.Gather(features, b.const(0 if pool == "first" else -1, np.int64), axis=1)


def _with_width(b: Builder, result: Value, features: Value) -> Value:
    batch, _, width = b.shape(features)
    b.shapes[result] = b.shapes[features]._replace(shape=(batch, width))
    return result


def _comes_from_convolution(value: Value | None) -> bool:
    while value is not None and value.producer is not None and value.producer.op_type in _KEEP_LAYOUT:
        value = value.producer.inputs[0]
    return value is not None and value.producer is not None and value.producer.op_type in _ON_MAPS


def _has_channels_last(value: Value) -> bool:
    """Return whether a map comes from a Transpose that puts channels last, as in converted TensorFlow models."""
    node = value.producer
    return node is not None and node.op_type == "Transpose" and attr(node, "perm", (0,))[-1] == 1


def _attention_mask(b: Builder) -> Value | None:
    """Return the input that masks the positions. In a model with a decoder, only the decoder's own counts."""
    inputs = b.model.graph.inputs
    masks = [value for value in inputs if "mask" in value.name.lower() and len(b.shapes[value].shape or ()) == 2]
    if any(value.name.startswith("decoder_") for value in inputs):
        masks = [value for value in masks if value.name.startswith("decoder_")]
    return min(masks, key=lambda value: value.name != "attention_mask", default=None)


def _own_positions(b: Builder, mask: Value, features: Value) -> Value:
    """Return the mask as floats, without the positions of a past that the model is given."""
    floats = b.Cast(mask, to=DataType.FLOAT)
    if not any("past" in value.name for value in b.model.graph.inputs):
        return floats
    return b.Slice(floats, b.Neg(b.Gather(b.Shape(features), [1])), [TO_THE_END], [1])


def _shares(b: Builder, mask: Value, pool: Pool) -> Value:
    """Return how much each position counts."""
    count = b.with_axes("ReduceSum", mask, [1])
    if pool == "mean":
        return b.Div(mask, b.Max(count, 1.0))
    if b.opset < _FIRST_WITH_CUMSUM:
        raise TracefoldError(f"--pool {pool} with a mask needs opset 11", file=b.model.label, hint="Pass --pool mean.")
    is_chosen = b.Equal(b.CumSum(mask, b.const(1, np.int64)), 1.0 if pool == "first" else count)
    return b.Mul(mask, b.Cast(is_chosen, to=DataType.FLOAT))
