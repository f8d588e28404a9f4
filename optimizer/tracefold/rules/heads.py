"""How exporters split a tensor into attention heads, and transpose and repeat those."""

from __future__ import annotations

from typing import NamedTuple

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import require
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Dim, Shape, Sym
from tracefold.shapes.facts import Op, known

HEADS_FIRST = (0, 2, 1, 3)  # between [batch, length, heads, size] and [batch, heads, length, size]
UNMOVED = (0, 1, 2, 3)
_LAST_TWO = (0, 1, 3, 2)


class Heads(NamedTuple):
    """A tensor that is [batch, heads, length, size] once it is transposed by `perm`."""

    value: Value
    perm: tuple[int, ...]
    shape: Shape


def _are_namesakes(b: Rewrite, given: Dim, wanted: Dim) -> bool:
    name = b.shapes.axis_name(wanted)
    return given == wanted or (name is not None and name in map(b.shapes.axis_name, dims.broadcast_parts(given)))


def _split_count(b: Rewrite, value: Value) -> int | None:
    """Return the -1 of Reshape(x, [batch, length, -1, size]), where the length may come from another input than x.

    It holds if axes of one name are equal. If not, the Reshape of `laid_out` fails, so no result is wrong.
    """
    split = b.find(value, "Reshape")
    given = split.facts_of(split[0]).shape if split else None
    if split is None or given is None or len(given) != 3:
        return None
    batch, length, _, size = split.shape(value)
    if not (_are_namesakes(b, given[0], batch) and _are_namesakes(b, given[1], length)):
        return None
    count = dims.divide(given[2], size)
    return count if isinstance(count, int) else None


def heads_of(op: Op, b: Rewrite, value: Value, perm: tuple[int, ...] = UNMOVED) -> Heads:
    require(op.rank(value) == 4)
    while transpose := b.find(value, "Transpose"):
        value, perm = transpose[0], tuple(arguments.permutation(transpose)[axis] for axis in perm)
    batch, count, length, size = (op.shape(value)[axis] for axis in perm)
    if perm == HEADS_FIRST and not isinstance(count, int):
        count = _split_count(b, value) or count
    return Heads(value, perm, (batch, count, length, size))


def _sizes_unless_empty(reshape: Op) -> Shape:
    """A computed size in a target stands for itself unless it is 0, and Attention fails on empty tensors anyway."""
    sizes = list(reshape.shape(reshape.out))
    for axis, asked in enumerate(reshape.vector(1) or ()):
        if isinstance(asked, Sym) and dims.low(asked) >= 0:
            sizes[axis] = asked
    return tuple(sizes)


def _before_swap(b: Rewrite, outer: Op) -> Op | None:
    """PyTorch's dynamo exporter transposes keys as [batch * heads, length, size]. Return the Reshape to that."""
    swap = b.find(outer[0], "Transpose")
    inner = swap and b.find(swap[0], "Reshape")
    if swap is None or inner is None or arguments.permutation(swap) != (0, 2, 1):
        return None
    _, length, size = _sizes_unless_empty(inner)
    return inner if _sizes_unless_empty(outer)[2:] == (size, length) else None


def keys_of(op: Op, b: Rewrite, transposed: Value) -> Heads:
    outer = b.find(transposed, "Reshape")
    if outer and (inner := _before_swap(b, outer)):
        batch, count, size, length = _sizes_unless_empty(outer)
        if inner.facts_of(inner[0]).shape == (batch, count, length, size):
            return heads_of(op, b, inner[0])
    return heads_of(op, b, transposed, _LAST_TWO)


def ungrouped(op: Op, b: Rewrite, heads: Heads) -> Heads:
    """Return the keys or the values before each head was repeated for a group of queries."""
    merge = b.find(heads.value, "Reshape")
    if merge and heads.perm == _LAST_TWO:
        merge = _before_swap(b, merge)
    repeat = merge and b.find(merge[0], "Expand")
    split = repeat and b.find(repeat[0], traits.VIEWS)
    if repeat is None or split is None or heads.perm not in (UNMOVED, _LAST_TWO) or split.rank() != 4:
        return heads
    batch, count, length, size = split.shape()
    if repeat.shape() != (batch, count, 1, length, size) or repeat.rank(repeat.out) != 5:
        return heads
    fewer, (_, repeated, groups, _, _) = heads_of(op, b, split[0]), repeat.shape(repeat.out)
    if repeated not in (count, fewer.shape[1]) or heads.shape[1:] != (fewer.shape[1] * groups, length, size):
        return heads
    if batch == 1 and heads.shape[0] != 1:  # The Expand repeats the example too.
        return heads
    return fewer


def laid_out(b: Rewrite, heads: Heads, is_flat: bool) -> Value:
    """Return [batch, length, heads * size] if it is to be flat, and else [batch, heads, length, size]."""
    if is_flat:
        return b.Reshape(heads.value, [0, 0, *known(dims.static([heads.shape[1] * heads.shape[3]]))])
    return heads.value if heads.perm == UNMOVED else b.Transpose(heads.value, perm=heads.perm)


def size_of(b: Rewrite, heads: Heads, axis: int) -> Value:
    return b.Shape(heads.value, start=heads.perm[axis], end=heads.perm[axis] + 1)
