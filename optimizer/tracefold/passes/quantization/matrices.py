"""Finds a model's matrices, tables and kernels, and the layers that read them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.shapes.facts import known
from tracefold.weights.blocks import Array, raw_blocks
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_FLOATS = (DataType.FLOAT, DataType.FLOAT16)
_LEAST_VALUES = 256  # Fewer would save about as many bytes as their nodes take.
_LEAST_ROW = 8  # Shorter rows would be mostly scales.
_CONVOLUTIONS = traits.FLOAT_PRODUCTS - traits.MATRIX_PRODUCTS
_WEIGHT_INPUTS = {
    **dict.fromkeys([*traits.MATRIX_PRODUCTS, "Einsum"], (0, 1)),
    **dict.fromkeys(_CONVOLUTIONS, (1,)),
    **dict.fromkeys(traits.RECURRENT, (1, 2)),
}
_QUANTIZED_OP = re.compile(r"Quant|Dequant|^Q[A-Z]|Integer|NBits|Bnb4")  # the standard's, and onnxruntime's own


class Use(NamedTuple):
    """A node's input that is a stored tensor, perhaps by way of Identity, Transpose and Cast nodes."""

    node: Node
    position: int
    dtype: DataType
    rank: int
    is_transposed: bool = False

    @property
    def is_layer(self) -> bool:
        return not self.node.domain and (self.is_lookup or self.position in _WEIGHT_INPUTS.get(self.node.op_type, ()))

    @property
    def is_lookup(self) -> bool:
        return self.node.op_type == "Gather" and self.rank == 2 and attr(self.node, "axis", 0) in (0, -2)

    @property
    def is_product(self) -> bool:
        return self.node.op_type in traits.MATRIX_PRODUCTS and self.rank == 2 and self.position == 1

    @property
    def reads_columns(self) -> bool:
        """Whether the vectors that the node looks up, or takes dot products with, are the stored columns."""
        return self.is_transposed != (self.is_product and not attr(self.node, "transB", 0))


@dataclass(eq=False)
class Matrix:
    """A weight, seen as the rows that its layers look up or take dot products with. Blocks lie along those."""

    value: Value
    weight: Weight
    home: Graph
    uses: list[Use]

    @property
    def is_table(self) -> bool:
        return any(use.is_lookup for use in self.uses)

    @property
    def is_transposed(self) -> bool:
        """Whether its rows are the stored columns."""
        leading = next((use for use in self.uses if use.is_lookup), self.uses[0])
        return leading.reads_columns

    @property
    def shape(self) -> tuple[int, int]:
        dims = self.weight.dims
        if self.is_transposed:
            return dims[1], dims[0]
        rows = dims[0] if self.uses[0].node.op_type in _CONVOLUTIONS else math.prod(dims[:-1])
        return rows, self.weight.size // rows

    def is_read_by_rows(self, use: Use) -> bool:
        return (use.is_lookup or use.is_product) and use.reads_columns == self.is_transposed

    @property
    def has_one_product(self) -> bool:
        return len(self.uses) == 1 and self.uses[0].is_product

    def rows(self) -> Array:
        array = self.weight.numpy()
        return array.T if self.is_transposed else array.reshape(self.shape)


def is_large(weight: Weight | None) -> bool:
    return weight is not None and weight.dtype in _FLOATS and len(weight.dims) > 1 and weight.size >= _LEAST_VALUES


def is_quantized(model: Model) -> bool:
    return any(_QUANTIZED_OP.search(node.op_type) for root in model.roots() for node in all_nodes(root))


def find_matrices(model: Model) -> Iterator[Matrix]:
    """Yield the large float constants that a layer reads as its weight, also those of subgraphs."""
    for value in all_values(model.graph):
        if value.weight is not None and is_large(value.weight):
            uses = list(_uses(value, value.weight.dtype, len(value.weight.dims)))
            matrix = Matrix(value, value.weight, known(value.graph), uses)
            if any(use.is_layer for use in uses) and matrix.shape[1] >= _LEAST_ROW:
                yield matrix


def _uses(value: Value, dtype: DataType, rank: int, is_transposed: bool = False) -> Iterator[Use]:
    for node, position in value.uses():
        op_type = "" if node.domain or any(each.is_graph_output for each in node.outputs) else node.op_type
        if op_type == "Identity":
            yield from _uses(node.outputs[0], dtype, rank, is_transposed)
        elif op_type == "Transpose" and rank == 2 and attr(node, "perm", (1, 0)) == (1, 0):
            yield from _uses(node.outputs[0], dtype, rank, not is_transposed)
        elif op_type == "Cast" and attr(node, "to") == DataType.FLOAT:
            yield from _uses(node.outputs[0], DataType.FLOAT, rank, is_transposed)
        else:
            yield Use(node, position, dtype, rank, is_transposed)


def with_tables_once(model: Model, matrices: list[Matrix]) -> list[Matrix]:
    """Return the matrices without the copies that exporters make of a tied table. The table takes their layers."""
    tables = [each for each in matrices if each.is_table and each.home is model.graph]
    copies = []
    for table in tables:
        alike = [each for each in matrices if each not in tables and each not in copies and _is_alike(each, table)]
        digest = _digest(table) if alike else None
        for copy in (each for each in alike if _digest(each) == digest):
            is_flipped = copy.is_transposed != table.is_transposed
            table.uses += [use._replace(is_transposed=use.is_transposed != is_flipped) for use in copy.uses]
            copies.append(copy)
    return [each for each in matrices if each not in copies]


def _is_alike(matrix: Matrix, table: Matrix) -> bool:
    return len(matrix.weight.dims) == 2 and (matrix.shape, matrix.weight.dtype) == (table.shape, table.weight.dtype)


def _digest(matrix: Matrix) -> str:
    state = xxhash.xxh3_128()
    for block in raw_blocks(matrix.rows()):
        state.update(block)
    return state.hexdigest()
