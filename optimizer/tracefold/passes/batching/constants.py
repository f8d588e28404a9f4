"""Evaluates constants, and finds out whether they are the same for every example."""

from __future__ import annotations

import math

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.limits import GIB
from tracefold.passes.batching.place import Place
from tracefold.runtime.evaluate import evaluate
from tracefold.runtime.sandbox import RunError
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.weights.blocks import Array

_KEEP_ROWS = traits.UNARY | traits.BROADCASTING | {"Identity"}


def contents(shapes: ShapeAnalysis, value: Value) -> Array | None:
    """Return a value's array, if constants alone decide it."""
    weight, facts = shapes.constant(value), shapes[value]
    if weight is not None:
        return weight.numpy()
    nodes = ancestors([value])
    leaves = [operand for node in nodes for operand in reads(node) if operand.producer is None]
    if not nodes or not all(map(shapes.semantics.is_pure, nodes)) or not all(map(shapes.constant, leaves)):
        return None
    try:
        return evaluate(shapes, nodes, [value], facts.nbytes or GIB).get(value)
    except RunError:
        return None


def by_example(array: Array, place: Place, batch: int) -> Array:
    """Return an array as [before, batch, after]."""
    assert isinstance(place.outer, int)
    return array.reshape(math.prod(array.shape[: place.axis]) * place.outer, batch, -1)


def is_same_for_all(shapes: ShapeAnalysis, value: Value, place: Place, batch: int) -> bool:
    if _is_broadcast(shapes, value, place.axis - len(shapes[value].shape or ())):
        return True
    array = contents(shapes, value)
    if array is None or not isinstance(place.outer, int):
        return False
    if array.size == 0:
        return True
    examples = by_example(array, place, batch)
    first = np.broadcast_to(examples[:, :1], examples.shape)
    return np.array_equal(examples, first, equal_nan=array.dtype.kind == "f")


def _is_broadcast(shapes: ShapeAnalysis, value: Value, axis: int) -> bool:
    """Return whether the graph shows that a value is the same all along an axis, which counts from the end."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        shape, op = shapes[value].shape, shapes.op(value.producer)
        if shape is None:
            return False
        if value in seen or len(shape) < -axis or shape[axis] == 1:
            continue
        seen.add(value)
        if op is None:
            return False
        if op.type in _KEEP_ROWS:
            pending += op.inputs
        elif op.type == "Expand":
            pending.append(op[0])
        elif op.type != "ConstantOfShape":
            return False
    return True
