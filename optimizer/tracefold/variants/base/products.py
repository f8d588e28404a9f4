"""The nodes that multiply by a matrix, and how to add a low-rank change to each without touching the matrix.

A convolution counts as a product with the transpose of its kernel, of which all axes but the first are joined.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracefold.ir import traits
from tracefold.ir.attributes import attr, attrs
from tracefold.ir.edit import take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.shapes.builder import Builder

CONVOLUTIONS = traits.names("Conv ConvTranspose")


class Spelling(NamedTuple):
    """A constant under one of its names."""

    value: Value
    is_transposed: bool


class Product(NamedTuple):
    node: Node
    side: int  # the index of the matrix among its inputs
    is_transposed: bool  # whether the product is with the transpose of the matrix as it is stored


def matrix_dims(dims: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns of a matrix, or of a kernel that is taken for one."""
    return dims[0], math.prod(dims[1:])


def spellings(constant: Value) -> list[Spelling]:
    """Return a constant, and what Identity nodes and the Transposes of a matrix make of it."""
    found = [Spelling(constant, False)]
    is_matrix = constant.weight is not None and len(constant.weight.dims) == 2
    for value, is_transposed in found:
        for node in value.readers():
            if node.op_id == ("", "Identity", ""):
                found.append(Spelling(node.outputs[0], is_transposed))
            elif node.op_id == ("", "Transpose", "") and is_matrix and attr(node, "perm", (1, 0)) == (1, 0):
                found.append(Spelling(node.outputs[0], not is_transposed))
    return found


def products(matrix: Value, may_be_input: bool = False) -> list[Product] | None:
    """Return the products with a matrix, or None if its values are used in any other way too."""
    names = spellings(matrix)
    if (matrix.is_graph_input and not may_be_input) or any(value.is_graph_output for value, _ in names):
        return None
    found = []
    for node, index, is_transposed in _uses(names):
        if not _is_product(node, index):
            return None
        if node.op_type in CONVOLUTIONS or (node.op_type == "Gemm" and attr(node, ("transA", "transB")[index], 0)):
            is_transposed = not is_transposed
        found.append(Product(node, index, is_transposed))
    is_mixed = len({product.node.op_type in CONVOLUTIONS for product in found}) > 1
    is_squared = len({product.node for product in found}) < len(found)
    if not found or is_mixed or is_squared:
        return None
    return found


def is_matrix_or_kernel(dims: Sequence[int], found: Sequence[Product]) -> bool:
    return len(dims) == 2 or any(product.node.op_type in CONVOLUTIONS for product in found)


def are_all_transposed(found: Sequence[Product]) -> bool:
    """Then the factors are those of the transpose, which spares transposing them in each run."""
    return all(product.is_transposed for product in found)


def _uses(names: list[Spelling]) -> Iterator[tuple[Node, int, bool]]:
    renaming = {value.producer for value, _ in names}
    for value, is_transposed in names:
        for node, index in value.uses():
            if node not in renaming and (node.domain or index not in traits.SHAPE_READS.get(node.op_type, ())):
                yield node, index, is_transposed


def _is_product(node: Node, index: int) -> bool:
    """A Gather of rows is a product with one-hot vectors. Of two stored matrices, only the second counts."""
    if node.domain or len(node.inputs) < 2 or len(node.outputs) != 1:
        return False
    if node.op_type == "Gather":
        return index == 0 and attr(node, "axis", 0) in (0, -2)
    if node.op_type not in ("MatMul", "Gemm"):
        return node.op_type in CONVOLUTIONS and index == 1
    return index == 1 or (index == 0 and not _is_stored(node.inputs[1]))


def _is_stored(value: Value | None) -> bool:
    while value is not None and value.producer is not None and value.producer.op_type in ("Identity", "Transpose"):
        value = value.producer.inputs[0]
    return value is not None and value.weight is not None


def add_factors(b: Builder, product: Product, first: Value, second: Value, dims: Sequence[int]) -> None:
    """Make a product give what it would if `first @ second` were added to its matrix, which is stored with `dims`."""
    node = product.node
    if node.op_type in CONVOLUTIONS:
        change = _change_of_convolution(b, node, first, second, dims)
    else:
        change = _change_of_product(b, product, first, second)
    add_beside(b, node.outputs[0], change)


def add_beside(b: Builder, old: Value, change: Value) -> None:
    """Make the readers of a node's output read its sum with what was built."""
    assert old.producer is not None
    readers = old.uses()
    total = b.Add(old, change)
    for reader, index in readers:
        reader.replace_input(index, total)
    take_over(b.model, old, total)
    old.rename(b.model.fresh_name(f"{total.name}.base"))
    b.move_after(old.producer)


def _change_of_convolution(b: Builder, node: Node, first: Value, second: Value, dims: Sequence[int]) -> Value:
    """As in PEFT, convolve down to as many channels as the rank, and mix those. Groups get the kernel's change."""
    is_plain = node.op_type == "Conv" and attr(node, "group", 1) == 1
    kernel = b.Reshape(b.Transpose(first if is_plain else b.MatMul(first, second)), [-1, *dims[1:]])
    change = b.op(node.op_type, node.inputs[0], kernel, **attrs(node))
    return b.Conv(change, b.Reshape(b.Transpose(second), [dims[0], -1] + [1] * len(dims[2:]))) if is_plain else change


def _change_of_product(b: Builder, product: Product, first: Value, second: Value) -> Value:
    node = product.node
    other = node.inputs[1 - product.side]
    if node.op_type == "Gather":
        return b.MatMul(b.Gather(first, other), second)
    if node.op_type == "Gemm" and attr(node, ("transB", "transA")[product.side], 0):
        other = b.Transpose(other)
    if product.side == 1:
        change = b.MatMul(b.MatMul(other, first), second)
    else:
        change = b.MatMul(first, b.MatMul(second, other))
    if node.op_type == "Gemm" and attr(node, "alpha", 1.0) != 1:
        change = b.Mul(b.like(first, attr(node, "alpha")), change)
    return change


def rename_spellings(model: Model, matrix: Value) -> None:
    """They now hold the base's values, and verification takes values of one name to be equal."""
    for value, _ in spellings(matrix)[1:]:
        value.rename(model.fresh_name(f"{value.name}.base"))
