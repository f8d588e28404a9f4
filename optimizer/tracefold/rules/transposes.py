"""Transposes that merge or cancel."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.layout_free import AT_ANY_POSITION
from tracefold.shapes import dims
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op, UnknownError
from tracefold.shapes.families import permutation


def _transpose(b: Rewrite, value: Value, perm: Sequence[int]) -> Value:
    return value if list(perm) == sorted(perm) else b.Transpose(value, perm=list(perm))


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
    require(all(op.shape()[a] == op.shape()[i] == 1 for i, a in enumerate(perm) if a != i))
    return op[0]


@rule("Transpose")
def transpose_chain(op: Op, b: Rewrite) -> Result:
    """Transpose(Transpose(x)) -> Transpose(x), or x"""
    inner = b.source(op[0], "Transpose")
    perm = _composed(inner, op)
    require(perm == sorted(perm) or b.find(op[0], "Transpose", reader=op))
    return _transpose(b, inner[0], perm)


@rule("Transpose", late=True, must_shrink=True)
def transposes_around(op: Op, b: Rewrite) -> Result:
    """Transpose(f(Transpose(x))) -> f(x) for exactly rounded elementwise nodes f, if the two cancel"""
    chain: list[tuple[Op, int]] = []
    reader, value = op, op[0]
    while not (inner := b.find(value, "Transpose")):
        step = b.source(value, AT_ANY_POSITION | {"Clip"}, reader)
        varying = [i for i, operand in enumerate(step.node.inputs) if operand and step.facts_of(operand).shape != ()]
        require(len(varying) == 1 and len(chain) < 8)
        chain.append((step, varying[0]))
        reader, value = step, step[varying[0]]
    perm = _composed(inner, op)
    require(chain and perm == sorted(perm))
    result = inner[0]
    for step, index in reversed(chain):
        result = b.again(step, *step.node.inputs[:index], result, *step.node.inputs[index + 1 :])
    return result


def _groups(fine: Shape, coarse: Shape) -> list[list[int]]:
    """Return, for each axis of `coarse`, the run of axes of `fine` that it merges."""
    groups: list[list[int]] = []
    axis = 0
    for size in coarse:
        groups.append([])
        while dims.product(fine[i] for i in groups[-1]) != size or (not groups[-1] and fine[axis : axis + 1] == (1,)):
            if axis == len(fine):
                raise UnknownError
            groups[-1].append(axis)
            axis += 1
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
