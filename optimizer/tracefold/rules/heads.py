"""How exporters split a tensor into attention heads, and transpose and repeat those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import require
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Shape, Sym
from tracefold.shapes.facts import Op, known

HEADS_FIRST = (0, 2, 1, 3)  # between [batch, length, heads, size] and [batch, heads, length, size]
UNMOVED = (0, 1, 2, 3)
_LAST_TWO = (0, 1, 3, 2)


class Heads(NamedTuple):
    """A tensor that is [batch, heads, length, size] once it is transposed by `perm`."""

    value: Value
    perm: tuple[int, ...]
    shape: Shape


def heads_of(op: Op, b: Rewrite, value: Value, perm: tuple[int, ...] = UNMOVED) -> Heads:
    """Return a tensor as heads, looking through the Transposes before it."""
    require(op.rank(value) == 4)
    while transpose := b.find(value, "Transpose"):
        value, perm = transpose[0], tuple(arguments.permutation(transpose)[axis] for axis in perm)
    return Heads(value, perm, tuple(op.shape(value)[axis] for axis in perm))


def _sizes_unless_empty(reshape: Op) -> Shape:
    """Return the sizes that a Reshape asks for. One that turns out to be 0 copies the input's size instead.

    In the Reshapes around a transpose of the keys, that either gives 0 too or makes the last one fail.
    """
    sizes = list(reshape.shape(reshape.out))
    for axis, asked in enumerate(reshape.vector(1) or ()):
        if isinstance(asked, Sym) and dims.low(asked) >= 0:
            sizes[axis] = asked
    return tuple(sizes)


def _before_swap(b: Rewrite, outer: Op) -> Op | None:
    """Return the Reshape to [batch * heads, length, size], in which PyTorch's dynamo exporter transposes keys."""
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
    examples, repeated, groups, *rest = repeat.shape(repeat.out)
    if (examples, *rest) != (batch, length, size) or heads.shape[1:] != (repeated * groups, length, size):
        return heads
    return heads_of(op, b, split[0])


def laid_out(b: Rewrite, heads: Heads, is_flat: bool) -> Value:
    """Return [batch, length, heads * size] if it is to be flat, and else [batch, heads, length, size]."""
    if not is_flat:
        return heads.value if heads.perm == UNMOVED else b.Transpose(heads.value, perm=heads.perm)
    return _before_split(b, heads) or b.Reshape(
        heads.value, [0, 0, *known(dims.static([heads.shape[1] * heads.shape[3]]))]
    )


def _before_split(b: Rewrite, heads: Heads) -> Value | None:
    """Return the [batch, length, heads * size] that the heads were split from."""
    batch, count, length, size = heads.shape
    split = b.find(heads.value, "Reshape") if heads.perm == HEADS_FIRST else None
    return split[0] if split and split.facts_of(split[0]).shape == (batch, length, count * size) else None


def size_of(b: Rewrite, heads: Heads, axis: int) -> Value:
    """Return a vector that holds the batch size (axis 0) or the length (axis 2)."""
    return b.Shape(_before_split(b, heads) or heads.value, start=heads.perm[axis], end=heads.perm[axis] + 1)


def broadcast_against(op: Op, b: Rewrite, heads: Heads, others: Mapping[int, Sequence[Heads]], is_flat: bool) -> Value:
    """Return `laid_out` heads, expanded along some axes to the sizes that other tensors have there.

    The fused ops do not broadcast as MatMul and Mul do, such as one encoded text for several beams.
    """
    value, shape = laid_out(b, heads, is_flat), list(heads.shape)
    axes = (0, 2, 3) if is_flat else UNMOVED
    targets: list[dict[int, Value]] = []  # one for each Expand
    for axis, sources in others.items():
        for source in sources:
            if b.proofs(op).widens(source.shape[axis], shape[axis]):
                shape[axis] = dims.broadcast(shape[axis], source.shape[axis])
                if not targets or axis in targets[-1]:
                    targets.append({})
                targets[-1][axis] = size_of(b, source, axis)
    for target in targets:
        value = b.Expand(value, b.Concat(*(target.get(axis, [1]) for axis in axes), axis=0))
    return value
