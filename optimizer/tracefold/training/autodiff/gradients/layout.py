"""Gradients of the ops that rearrange a tensor, join tensors or part them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tracefold.ir.graph import Value
from tracefold.shapes import families
from tracefold.shapes.facts import Op
from tracefold.training.autodiff.builder import GradientBuilder, gradient, lowering, node_gradient


@gradient(families.VIEWS)
def view(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.reshape_like(g, op[0])


@gradient("Transpose")
def transpose(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    perm = op.attr("perm")
    return b.Transpose(g, perm=perm and np.argsort(perm).tolist())


@gradient("Expand")
def expand(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.unbroadcast(g, op[0], op.facts_of(op.out).shape)


@gradient("Tile")
def tile(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    pairs = b.Concat(b.Unsqueeze(op[1], [1]), b.Unsqueeze(b.Shape(op[0]), [1]), axis=1)
    return b.sum(b.Reshape(g, b.Reshape(pairs, [-1]), allowzero=1), range(0, 2 * op.rank(), 2), keep=False)


@gradient("Trilu ReverseSequence")
def own_adjoint(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.again(op, g, op.get(1))


@node_gradient("Concat")
def concat(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    axis = op.attr("axis")
    sizes = b.Concat(*(b.size(value, axis) for value in op.inputs), axis=0)
    pieces = b.multi("Split", len(op.inputs), incoming[0], sizes, axis=axis)
    return [(value, piece) for value, piece in zip(op.inputs, pieces, strict=True) if value in varying]


@node_gradient("Split")
def split(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    pieces = [g or b.zeros(b.extra_output(op.node, index)) for index, g in enumerate(incoming)]
    return [(op[0], b.Concat(*pieces, axis=op.attr("axis", 0)))]


@lowering("DepthToSpace SpaceToDepth")
def blocks(op: Op, b: GradientBuilder) -> list[Value]:
    x, size = op[0], op.attr("blocksize")
    batch, channels, height, width = (b.size(x, axis) for axis in range(4))
    by_depth = op.attr("mode", "DCR") == "DCR"
    if op.type == "DepthToSpace":
        channels = b.Div(channels, size * size)
        middle = ([size, size], channels) if by_depth else (channels, [size, size])
        parted = b.Concat(batch, *middle, height, width, axis=0)
        perm = [0, 3, 4, 1, 5, 2] if by_depth else [0, 1, 4, 2, 5, 3]
        height, width = b.Mul(height, size), b.Mul(width, size)
    else:
        height, width = b.Div(height, size), b.Div(width, size)
        parted = b.Concat(batch, channels, height, [size], width, [size], axis=0)
        perm = [0, 3, 5, 1, 2, 4] if by_depth else [0, 1, 3, 5, 2, 4]
        channels = b.Mul(channels, size * size)
    moved = b.Transpose(b.Reshape(x, parted, allowzero=1), perm=perm)
    return [b.Reshape(moved, b.Concat(batch, channels, height, width, axis=0), allowzero=1)]
