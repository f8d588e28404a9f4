"""Rewrites for a decoder that generates one token at a time. Only --last-token applies them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.blocks import CHUNK, Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_ELEMENTWISE = traits.UNARY | traits.BROADCASTING


@rule("Slice", exact=False)
def last_row_only(op: Op, b: Rewrite) -> Result:
    """Slice(f(x)) of the last row, for layers f that treat each row alone -> f(Slice(x)), with --last-token"""
    axis, start, _, step = only(arguments.static_cuts(op))
    require((axis, start, step) == (1, -1, 1) and op.rank() == 3)
    layers = _layers_before(op, b)
    require(any(layer.type == "MatMul" for layer in layers))
    rows: dict[Value, Value] = {}
    for layer in reversed(layers):
        for value in _row_operands(layer):
            if value not in rows:
                rows[value] = b.again(op, value, *op.node.inputs[1:])
        rows[layer.out] = b.again(layer, *(value and rows.get(value, value) for value in layer.node.inputs))
        b.nodes[-1].name = layer.node.name
    return rows[op[0]]


def _layers_before(cut: Op, b: Rewrite) -> list[Op]:
    """Return the nodes that treat each row alone and serve only a Slice, each after those that read it."""
    layers: list[Op] = []
    uses: Counter[Value] = Counter()
    waiting = [cut[0]]
    while waiting:
        value = waiting.pop()
        uses[value] += 1
        layer = b.view(value.producer)
        is_private = uses[value] == value.use_count and value.graph is cut.node.graph
        if layer and is_private and _treats_rows_alone(layer, cut):
            layers.append(layer)
            waiting += _row_operands(layer)
    return layers


def _treats_rows_alone(op: Op, cut: Op) -> bool:
    try:
        require(len(op.node.outputs) == 1 and op.rank(op.out) == cut.rank())
        require(all(op.rank(value) == cut.rank() for value in _row_operands(op)))
        require(all(op.shape(value)[-2] == op.shape(op.out)[-2] for value in _row_operands(op)))
        if op.type == "MatMul":
            return op.rank(1) == 2
        if op.type in ("LayerNormalization", "RMSNormalization"):
            return op.axis(-1) == op.rank() - 1
        if op.type == "ReduceMean":
            return arguments.reduced_axes(op) == [op.rank() - 1]
    except UnknownError:
        return False
    return op.type in _ELEMENTWISE


def _row_operands(op: Op) -> list[Value]:
    """Return the operands that have rows of their own, and not one for all."""
    if op.type == "MatMul":
        return [op[0]]
    return [value for value in op.inputs if dims.padded(op.shape(value), 2)[-2] != 1]


@rule("MatMul", exact=False, late=True)
def merge_products(op: Op, b: Rewrite) -> Result:
    """MatMul(x, v), MatMul(x, w), ... -> Split(MatMul(x, Concat(v, w, ...))), with --last-token"""
    siblings = [known(b.view(node)) for node in op[0].readers() if _has_own_matrix(op, b, node)]
    require(len(siblings) > 1 and siblings[0].node is op.node and op.dtype() == DataType.FLOAT)
    matrices = [each.weight(1) for each in siblings]
    depth, widths = only({matrix.dims[0] for matrix in matrices}), [matrix.dims[1] for matrix in matrices]
    merged = b.model.spill.add(_side_by_side([matrix.numpy() for matrix in matrices]))
    matrix = b.const(Weight(DataType.FLOAT, (depth, sum(widths)), merged))
    matrix.name = b.model.fresh_name(f"{op[1].name}.merged")
    product = b.MatMul(op[0], matrix)
    return dict(zip((each.out for each in siblings), b.split(product, op.rank() - 1, widths), strict=True))


def _has_own_matrix(op: Op, b: Rewrite, node: Node) -> bool:
    """Return whether a node multiplies the same input as an op, beside it, by a matrix that nothing else reads."""
    other = b.view(node)
    if other is None or other.type != "MatMul" or node.graph is not op.node.graph or other[0] is not op[0]:
        return False
    matrix = other.constant_of(other[1])
    return matrix is not None and len(matrix.dims) == 2 and matrix.nbytes > SLACK and other[1].use_count == 1


def _side_by_side(matrices: Sequence[Array]) -> Iterator[bytes]:
    rows = max(1, CHUNK // sum(matrix[0].nbytes for matrix in matrices))
    for start in range(0, len(matrices[0]), rows):
        yield np.hstack([matrix[start : start + rows] for matrix in matrices]).tobytes()
