"""Stores a matrix as integers, and makes its layers read them through DequantizeLinear.

onnxruntime makes one MatMulNBits of a DequantizeLinear and a product only if the blocks lie along axis 0, the product
does not transpose, and the operands are constants of that very graph that nothing else reads. It folds constants first.
So a matrix with one product is stored as that takes it. Any other is stored by rows, in bytes, which Gather can read.
"""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tracefold.ir.edit import add_initializer, remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import sole_user
from tracefold.passes.quantization.balancing import column_gains
from tracefold.passes.quantization.matrices import Matrix, Use
from tracefold.passes.quantization.rounding import round_rows
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import known
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_PARTS = ("quantized", "scale", "zero_point")


class Stored(NamedTuple):
    """A matrix in integers, as the file will hold it."""

    parts: list[Weight]  # the operands of DequantizeLinear
    bits: int
    block_size: int
    error: float
    gains: Array | None  # by which its columns were multiplied


def store(matrix: Matrix, bits: int, block_size: int, spill: spans.Spill) -> Stored:
    """Round a matrix, and write it to a temporary file. In 4 bits, the two halves of a stored row share its bytes."""
    gains = column_gains(matrix)
    integers, scales, zero_points, error = round_rows(matrix.rows(), bits, block_size, gains)
    if matrix.has_one_product:
        integers, scales = integers.T, scales.T
        if zero_points is not None:
            integers, zero_points = integers.view(ml_dtypes.uint4), zero_points.T.view(ml_dtypes.uint4)
    elif zero_points is not None:
        integers, zero_points = _packed(integers), zero_points if scales.shape[1] % 2 else _packed(zero_points)
    weights = [Weight.from_array(array) for array in (integers, scales, zero_points) if array is not None]
    parts = [Weight(each.dtype, each.dims, spill.add(spans.chunks(each.raw()))) for each in weights]
    return Stored(parts, bits, block_size, error, gains)


def _packed(rows: Array) -> Array:
    first, second = np.hsplit(rows, 2)
    return np.asarray(first | second << 4)


def read_integers(b: Builder, matrix: Matrix, stored: Stored) -> None:
    """Make each use of a matrix read the integers. The result of each layer keeps its name."""
    names = (b.model.fresh_name(f"{matrix.value.name}.{part}") for part in _PARTS)
    parts = [Value(name, weight) for name, weight in zip(names, stored.parts, strict=False)]
    for part in parts:
        add_initializer(b.model, known(matrix.uses[0].node.graph) if matrix.has_one_product else matrix.home, part)
    products = [use for use in matrix.uses if use.is_product]
    for use in matrix.uses:
        if not matrix.is_read_by_rows(use):
            _read_whole(b, use, _dequantized(b, use, _unpacked(b, parts, stored), 1, stored), matrix)
        elif use.is_lookup:
            _look_up(b, use, parts, stored)
        elif matrix.has_one_product:
            _multiply(b, use, parts, stored)
        else:
            _multiply(b, use, _own_columns(b, parts, products.index(use), stored), stored)


def _dequantized(b: Builder, use: Use, operands: list[Value], axis: int, stored: Stored) -> Value:
    integers, scales, *zero_points = operands
    if use.dtype != stored.parts[1].dtype:
        scales = b.Cast(scales, to=use.dtype)
    return b.DequantizeLinear(integers, scales, *zero_points, axis=axis, block_size=stored.block_size)


def _without_gains(b: Builder, use: Use, value: Value, stored: Stored) -> Value:
    return value if stored.gains is None else b.Mul(value, (1 / stored.gains).astype(use.dtype.numpy()))


def _read_whole(b: Builder, use: Use, rows: Value, matrix: Matrix) -> None:
    if use.rank > 2:
        rows = b.Reshape(rows, list(matrix.weight.dims))
    elif use.is_transposed != matrix.is_transposed:
        rows = b.Transpose(rows, perm=[1, 0])
    use.node.replace_input(use.position, rows)
    b.move_before(use.node)


def _look_up(b: Builder, use: Use, parts: list[Value], stored: Stored) -> None:
    operands = _unpacked(b, [b.Gather(part, use.node.inputs[1]) for part in parts], stored)
    rows = _without_gains(b, use, _dequantized(b, use, operands, -1, stored), stored)
    b.move_before(use.node)
    use.node.outputs[0].redirect_to(rows)
    take_over(b.model, use.node.outputs[0], rows)
    remove_node(use.node)


def _multiply(b: Builder, use: Use, operands: list[Value], stored: Stored) -> None:
    use.node.replace_input(0, _without_gains(b, use, known(use.node.inputs[0]), stored))
    use.node.replace_input(1, _dequantized(b, use, operands, 0, stored))
    use.node.remove_attribute("transB")
    b.move_before(use.node)
    _part_from_clipping(b, use.node)


def _part_from_clipping(b: Builder, product: Node) -> None:
    """Put a Sum of one term before a layer's Relu or Clip. onnxruntime does not fuse a product that ends in one."""
    reader = sole_user(product.outputs[0])
    if reader is not None and reader.op_type == "Add":  # It becomes a part of the product.
        reader = sole_user(reader.outputs[0])
    if reader is not None and reader.op_type in ("Relu", "Clip") and not reader.outputs[0].is_graph_output:
        reader.replace_input(0, b.Sum(reader.inputs[0]))
        b.move_before(reader)


def _unpacked(b: Builder, parts: list[Value], stored: Stored) -> list[Value]:
    """Return the operands for some stored rows, with a byte for each integer."""
    if stored.bits == 8:
        return parts

    def halves(rows: Value) -> Value:
        return b.Concat(b.BitwiseAnd(rows, np.uint8(15)), b.BitShift(rows, np.uint8(4), direction="RIGHT"), axis=-1)

    integers, scales, zero_points = parts
    has_packed_zeros = stored.parts[2].dims != stored.parts[1].dims
    return [halves(integers), scales, halves(zero_points) if has_packed_zeros else zero_points]


def _own_columns(b: Builder, parts: list[Value], earlier: int, stored: Stored) -> list[Value]:
    """Return the operands for a product with a shared matrix, which `earlier` products read too."""
    if earlier:  # A Slice past the end changes nothing, but keeps onnxruntime from merging the products' operands.
        parts = [b.slice(part, [(0, 0, stored.parts[0].dims[0] + earlier, 1)]) for part in parts]
    integers, scales, *zero_points = (b.Transpose(part, perm=[1, 0]) for part in _unpacked(b, parts, stored))
    if stored.bits == 4:
        return [b.Cast(integers, to=DataType.UINT4), scales, b.Cast(zero_points[0], to=DataType.UINT4)]
    return [integers, scales]
