"""Gradients of the ops that rearrange a tensor, join tensors or split them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import gradient, lowering, node_gradient
from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op


@gradient(traits.VIEWS)
def view(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.reshape_like(g, op[0])


@gradient("Transpose")
def transpose(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    perm = op.attr("perm")
    if perm:  # Without one it reverses the axes, which is its own inverse.
        perm = np.argsort(perm).tolist()
    return b.Transpose(g, perm=perm)


@gradient("Expand")
def expand(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return b.unbroadcast(g, op[0], op.facts_of(op.out).shape)


@gradient("Tile")
def tile(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """Split each axis of g into [repeats, size], and sum over the repeats."""
    pairs = b.Concat(b.Unsqueeze(op[1], [1]), b.Unsqueeze(b.Shape(op[0]), [1]), axis=1)
    return b.sum(b.Reshape(g, b.Reshape(pairs, [-1]), allowzero=1), range(0, 2 * op.rank(), 2), keep=False)


@gradient("Trilu ReverseSequence")
def self_adjoint(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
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
    pieces = []
    for index, g in enumerate(incoming):
        if g is None:
            g = b.zeros(b.extra_output(op.node, index))
        pieces.append(g)
    return [(op[0], b.Concat(*pieces, axis=op.attr("axis", 0)))]


@lowering("DepthToSpace")
def depth_to_space(op: Op, b: GradientBuilder) -> list[Value]:
    x, block = op[0], op.attr("blocksize")
    batch, channels, height, width = (b.size(x, axis) for axis in range(4))
    channels = b.Div(channels, block * block)
    if op.attr("mode", "DCR") == "DCR":
        blocks = b.Concat(batch, [block, block], channels, height, width, axis=0)
        perm = [0, 3, 4, 1, 5, 2]
    else:
        blocks = b.Concat(batch, channels, [block, block], height, width, axis=0)
        perm = [0, 1, 4, 2, 5, 3]
    return [_move_blocks(b, x, blocks, perm, [batch, channels, b.Mul(height, block), b.Mul(width, block)])]


@lowering("SpaceToDepth")
def space_to_depth(op: Op, b: GradientBuilder) -> list[Value]:
    x, block = op[0], op.attr("blocksize")
    batch, channels, height, width = (b.size(x, axis) for axis in range(4))
    height, width = b.Div(height, block), b.Div(width, block)
    blocks = b.Concat(batch, channels, height, [block], width, [block], axis=0)
    perm = [0, 3, 5, 1, 2, 4] if op.attr("mode", "DCR") == "DCR" else [0, 1, 3, 5, 2, 4]
    return [_move_blocks(b, x, blocks, perm, [batch, b.Mul(channels, block * block), height, width])]


def _move_blocks(b: GradientBuilder, x: Value, blocks: Value, perm: list[int], sizes: list[Value]) -> Value:
    """Reshape x to the shape `blocks`, transpose it, and reshape it to `sizes`."""
    moved = b.Transpose(b.Reshape(x, blocks, allowzero=1), perm=perm)
    return b.Reshape(moved, b.Concat(*sizes, axis=0), allowzero=1)
