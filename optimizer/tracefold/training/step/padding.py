"""Keeps padding out of training: masked positions out of the loss, and a table's padding row out of its lookups."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Node, Value
from tracefold.passes.ties.insertion import aliases
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.facts import FLOATS
from tracefold.training.target import IGNORED, token_names
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

# A `padding_mask` is left out, as PyTorch's is true where others are false.
MASK_NAME = re.compile(r"mask|(?!.*encoder).*(attention|attn|input)_mask(:\d+)?", re.IGNORECASE)


def padding_mask(shapes: ShapeAnalysis, target: Value, is_shifted: bool) -> Value | None:
    """Return the input that tells which positions of a target of class indices are padding."""
    inputs = {value.name: value for value in shapes.root.inputs if len(shapes[value].shape or ()) == 2}
    inputs.pop(target.name, None)
    masks = list(filter(MASK_NAME.fullmatch, inputs))
    tokens = token_names(name for name, value in inputs.items() if shapes[value].dtype.is_integer())
    if any(name.startswith("decoder_") for name in tokens):
        masks = [name for name in masks if name.startswith("decoder_")]
    if len(masks) != 1 or len(tokens) != 1:
        return None
    labels = shapes[target].shape
    if is_shifted and (labels is None or len(labels) == 2):
        return inputs[masks[0]]
    may_be_by_position = labels is not None and len(labels) == 2 and not isinstance(labels[1], int)
    is_by_position = labels in (shapes[inputs[name]].shape for name in (*masks, *tokens))
    return inputs[masks[0]] if is_by_position or may_be_by_position else None


def masked_labels(b: GradientBuilder, target: Value, mask: Value, is_shifted: bool) -> Value:
    """Return a target whose labels are ignored where the mask is off, as `target.without_padding` does."""
    own = b.Slice(b.Cast(mask, to=DataType.FLOAT.value), b.Neg(b.Shape(target, start=-1)), [TO_THE_END], [1])
    on = b.ReduceMax(own, keepdims=0) if b.dtype(mask) in FLOATS else b.like(own, 1)
    is_off = b.Less(own, on)
    if not is_shifted and b.shapes[target].shape != b.shapes[mask].shape:
        is_off = b.And(is_off, b.Equal(b.Shape(target, start=-1), b.Shape(mask, start=-1)))
    return b.Where(is_off, np.int64(IGNORED), target)


class PaddedTable(NamedTuple):
    """A table whose only row of zeros is for padding."""

    table: Value
    row: int
    stand_in: Value  # what its lookups read while gradients are built


def split_off_lookups(shapes: ShapeAnalysis, weights: Mapping[Value, Weight]) -> list[PaddedTable]:
    """Make the lookups in each table with a padding row read a stand-in, so that they get a gradient of their own."""
    padded = []
    for table, weight in weights.items():
        lookups = _lookups(table) if len(weight.dims) == 2 and min(weight.dims) > 1 else []
        empty = np.flatnonzero(~weight.numpy().any(axis=1)).tolist() if lookups else []
        if len(empty) == 1:
            stand_in = Value(shapes.model.fresh_name(table.name))
            shapes[stand_in] = shapes[table]
            for node in lookups:
                node.replace_input(0, stand_in)
            padded.append(PaddedTable(table, empty[0], stand_in))
    return padded


def add_lookup_gradient(b: GradientBuilder, padded: PaddedTable, gradients: dict[Value, Value]) -> None:
    """Add the lookups' gradient to the table's, without the padding row. As in PyTorch, a tied head still trains it."""
    table, row, stand_in = padded
    if stand_in in gradients:
        is_trained = b.Not(b.Equal(b.Unsqueeze(b.arange(b.size(table, 0)), [1]), row))
        gradient = b.Mul(gradients.pop(stand_in), b.cast(is_trained, table))
        gradients[table] = b.Add(gradients[table], gradient) if table in gradients else gradient


def _lookups(table: Value) -> list[Node]:
    readers = (node for alias in aliases(table) for node, index in alias.uses() if index == 0)
    return [node for node in readers if node.op_id == ("", "Gather", "") and attr(node, "axis", 0) in (0, -2)]
