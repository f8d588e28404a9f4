"""Matrix products that take in their neighbours."""

from __future__ import annotations

import re

import numpy as np

from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rewrite.runnable import KERNEL_TYPES
from tracefold.rules.patterns import both_orders
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import Op, UnknownError, known

GEMM_TYPES = KERNEL_TYPES["Gemm"]


def _as_gemm(op: Op) -> dict[str, object]:
    """Return the attributes of a Gemm that does what this Gemm or MatMul does."""
    require(op.dtype() in GEMM_TYPES and (op.type == "Gemm" or op.rank(0) == op.rank(1) == 2))
    return attrs(op.node)


def _broadcasts_to_matrix(bias: dims.Shape, matrix: dims.Shape) -> bool:
    if len(matrix) != 2:
        return False
    return all(size in (1, full) for size, full in zip(dims.padded(bias, 2), matrix, strict=True))


def _flipped(op: Op, flag: str) -> int | None:
    """Return the opposite of transA or transB. None leaves the attribute out, which means 0."""
    if op.attr(flag):
        return None
    return 1


@rule("Add", exact=False)
def gemm_bias(op: Op, b: Rewrite) -> Result:
    """Add(MatMul(a, b), c) -> Gemm(a, b, c), for matrices"""
    for product, bias in both_orders(op):
        inner = b.find(product, ("MatMul", "Gemm"), reader=op)
        if inner is None or inner.get(2) is not None or op.rank(bias) > 2:
            continue
        if _broadcasts_to_matrix(op.shape(bias), op.shape(product)):
            return b.Gemm(inner[0], inner[1], bias, **(_as_gemm(inner) | {"beta": None}))
    raise UnknownError("the operands are not a matrix product and its bias")


@rule("MatMul Gemm", exact=False, late=True)
def gemm_transpose(op: Op, b: Rewrite) -> Result:
    """MatMul(a, Transpose(b)) -> Gemm(a, b, transB=1), and likewise for a, for matrices"""
    for index, flag in enumerate(("transA", "transB")):
        inner = b.find(op[index], "Transpose")
        if inner is not None and arguments.permutation(inner) == (1, 0):
            inputs: list[Value | None] = [op[0], op[1], op.get(2)]
            inputs[index] = inner[0]
            if inputs[2] is None and op.opset < 11:
                inputs[2] = b.like(op[0], np.zeros(1))
            return b.Gemm(*inputs, **(_as_gemm(op) | {flag: _flipped(op, flag)}))
    raise UnknownError("neither operand is a transposed matrix")


@rule("Transpose", exact=False)
def transposed_gemm(op: Op, b: Rewrite) -> Result:
    """Transpose(Gemm(a, b)) -> Gemm(b, a) with both transposed, if it has no bias"""
    inner = b.source(op[0], "Gemm", reader=op)
    require(inner.get(2) is None and arguments.permutation(op) == (1, 0))
    return b.again(inner, inner[1], inner[0], transA=_flipped(inner, "transB"), transB=_flipped(inner, "transA"))


@rule("Reshape", exact=False)
def flattened_matmul(op: Op, b: Rewrite) -> Result:
    """Reshape(MatMul(Reshape(x), w)) that makes rows of x and restores its axes -> MatMul(x, w), and likewise Gemm"""
    product = b.source(op[0], ("MatMul", "Gemm"), reader=op)
    rows = b.source(product[0], ("Reshape", "Flatten"), reader=product)
    require(op.rank(op.out) > 2 and product.rank() == product.rank(1) == 2)
    (*leading, columns), [depth] = op.shape(op.out), known(dims.static(product.shape()[1:]))
    require(product.shape(product.out)[1] == columns and depth > 0)
    require(list(rows.shape()[: len(leading)]) == leading and dims.product(rows.shape()[len(leading) :]) == depth)
    require(all(product.attr(name, 1) == 1 for name in ("alpha", "beta")))
    require(not product.attr("transA") and not product.attr("transB"))
    x = rows[0] if rows.rank() == len(leading) + 1 else b.Reshape(rows[0], [*[0] * len(leading), depth])
    if product.get(2) is None:
        return b.MatMul(x, product[1])
    require(product.rank(2) <= 1)
    return b.Add(b.MatMul(x, product[1]), product[2])


@rule("Einsum", exact=False)
def einsum_to_matmul(op: Op, b: Rewrite) -> Result:
    """Einsum(a, b) that spells out a matrix product, such as bij,bjk->bik or bij,jk->bik -> MatMul(a, b)"""
    terms = re.fullmatch(r"([a-zA-Z]{2,}),([a-zA-Z]{2,})->([a-zA-Z]{2,})", op.attr("equation").replace(" ", ""))
    left, right, result = known(terms).groups()
    require(result == left[:-1] + right[-1] and right[:-1] in (left[-1], left[:-2] + left[-1]))
    require(len(set(left + right[-1])) == len(left) + 1 and (op.rank(0), op.rank(1)) == (len(left), len(right)))
    require(op.shape(0)[-1] == op.shape(1)[-2])  # Einsum would broadcast these too.
    return b.MatMul(op[0], op[1])
