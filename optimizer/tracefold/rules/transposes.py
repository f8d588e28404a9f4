"""Transposes that merge or cancel."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.layout_free import AT_ANY_POSITION
from tracefold.shapes import dims
from tracefold.shapes.arguments import permutation
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op, known

_ELEMENTWISE = AT_ANY_POSITION | {"Clip"}
_LONGEST_CHAIN = 8


def _transpose(b: Rewrite, value: Value, perm: Sequence[int]) -> Value:
    if list(perm) == sorted(perm):
        return value
    return b.Transpose(value, perm=list(perm))


def _composed(first: Op, second: Op) -> list[int]:
    inner, outer = permutation(first), permutation(second)
    require(len(inner) == len(outer))
    return [inner[axis] for axis in outer]


@rule("Transpose")
def idle_transpose(op: Op, b: Rewrite) -> Result:
    """Transpose(x) that moves nothing -> x"""
    perm = permutation(op)
    if list(perm) == sorted(perm):
        return op[0]
    shape = op.shape()
    require(all(shape[axis] == 1 for place, axis in enumerate(perm) if axis != place))
    return op[0]


@rule("Transpose")
def transpose_chain(op: Op, b: Rewrite) -> Result:
    """Transpose(Transpose(x)) -> Transpose(x), or x"""
    inner = b.source(op[0], "Transpose")
    perm = _composed(inner, op)
    require(perm == sorted(perm) or b.is_only_reader(op, op[0]))
    return _transpose(b, inner[0], perm)


@rule("Transpose", late=True, must_shrink=True)
def transposes_around(op: Op, b: Rewrite) -> Result:
    """Transpose(f(Transpose(x), Transpose(y))) -> f(x, y) for exactly rounded elementwise nodes f, if they cancel"""
    require(b.find(op[0], _ELEMENTWISE))
    return _in_layout_of(op, b, op[0], op, _LONGEST_CHAIN)


def _in_layout_of(last: Op, b: Rewrite, value: Value, reader: Op, depth: int) -> Value:
    """Return a value as a Transpose would lay it out, computed from before the Transposes that this one undoes."""
    perm = permutation(last)
    if last.facts_of(value).shape in ((), (1,)):
        return value
    if weight := last.constant_of(value):
        require(weight.nbytes <= SLACK and len(weight.dims) <= len(perm))
        return b.const(weight.numpy().reshape(known(dims.static(dims.padded(weight.dims, len(perm))))).transpose(perm))
    if inner := b.find(value, "Transpose"):
        require(_composed(inner, last) == sorted(perm))
        return inner[0]
    require(depth > 0)
    step = b.source(value, _ELEMENTWISE, reader)
    return b.again(step, *(each and _in_layout_of(last, b, each, step, depth - 1) for each in step.node.inputs))


def _groups(fine: Shape, coarse: Shape) -> list[list[int]]:
    """Return, for each axis of `coarse`, the run of axes of `fine` that it merges."""
    groups: list[list[int]] = []
    axis = 0
    for size in coarse:
        start = axis
        if axis < len(fine) and fine[axis] == 1:  # An axis of size 1 is matched with another, if there is one.
            axis += 1
        while dims.product(fine[start:axis]) != size:
            require(axis < len(fine))
            axis += 1
        groups.append(list(range(start, axis)))
    require(groups and all(size == 1 for size in fine[axis:]))
    groups[-1] += range(axis, len(fine))
    return groups


@rule("Reshape", late=True)
def merged_transpose(op: Op, b: Rewrite) -> Result:
    """Reshape(Transpose(Reshape(x))) that merges axes only to part them again -> Transpose(x)"""
    middle = b.source(op[0], "Transpose", reader=op)
    inner = b.source(middle[0], "Reshape", reader=middle)
    given = inner.shape()
    groups = _groups(given, middle.shape())
    perm = [axis for index in permutation(middle) for axis in groups[index]]
    require(tuple(given[axis] for axis in perm) == op.shape(op.out))
    return _transpose(b, inner[0], perm)
