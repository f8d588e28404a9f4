"""Matrix products that take in their neighbours."""

from __future__ import annotations

import numpy as np

from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rewrite.runnable import KERNEL_TYPES
from tracefold.shapes import dims, families
from tracefold.shapes.facts import Op, UnknownError

GEMM_TYPES = KERNEL_TYPES["Gemm"]


def _as_gemm(op: Op) -> dict[str, object]:
    """Return the attributes of a Gemm that does what this Gemm or MatMul does."""
    require(op.dtype() in GEMM_TYPES and (op.type == "Gemm" or op.rank(0) == op.rank(1) == 2))
    return attrs(op.node)


@rule("Add", exact=False)
def gemm_bias(op: Op, b: Rewrite) -> Result:
    """Add(MatMul(a, b), c) -> Gemm(a, b, c), for matrices"""
    for product, bias in ((op[0], op[1]), (op[1], op[0])):
        inner = b.find(product, ("MatMul", "Gemm"), reader=op)
        if inner is None or inner.get(2) is not None or op.rank(bias) > 2:
            continue
        shape = op.shape(product)
        if len(shape) == 2 and all(s in (1, n) for s, n in zip(dims.padded(op.shape(bias), 2), shape, strict=True)):
            return b.Gemm(inner[0], inner[1], bias, **(_as_gemm(inner) | {"beta": None}))
    raise UnknownError


@rule("MatMul Gemm", exact=False, late=True)
def gemm_transpose(op: Op, b: Rewrite) -> Result:
    """MatMul(a, Transpose(b)) -> Gemm(a, b, transB=1), and likewise for a, for matrices"""
    for index, flag in enumerate(("transA", "transB")):
        inner = b.find(op[index], "Transpose")
        if inner is not None and families.permutation(inner) == (1, 0):
            inputs: list[Value | None] = [op[0], op[1], op.get(2)]
            inputs[index] = inner[0]
            if inputs[2] is None and op.opset < 11:
                inputs[2] = b.like(op[0], np.zeros(1))
            return b.Gemm(*inputs, **(_as_gemm(op) | {flag: None if op.attr(flag) else 1}))
    raise UnknownError


@rule("Transpose", exact=False)
def transposed_gemm(op: Op, b: Rewrite) -> Result:
    """Transpose(Gemm(a, b)) -> Gemm(b, a) with both transposed, if it has no bias"""
    inner = b.source(op[0], "Gemm", reader=op)
    require(inner.get(2) is None and families.permutation(op) == (1, 0))
    flags = {"transA": None if inner.attr("transB") else 1, "transB": None if inner.attr("transA") else 1}
    return b.again(inner, inner[1], inner[0], **flags)
