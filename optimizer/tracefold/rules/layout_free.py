"""Elementwise ops that give the same bits however their operands are laid out.

onnxruntime computes Sin, Exp and the like in one way for whole vectors and in another for the elements left over, so
a result depends on where its element stands. Only ops that IEEE 754 defines to the last bit are free of that.
"""

from __future__ import annotations

from tracefold.ir import traits

_UNARY = traits.names("Abs BitwiseNot Cast Ceil Floor IsInf IsNaN LeakyRelu Neg Not Reciprocal Relu Round Sign Sqrt")
# An element gives the same result at any position.
AT_ANY_POSITION = _UNARY | traits.BROADCASTING
# An operand also gives the same result as a scalar and as a tensor. Pow multiplies if its exponent is a scalar 2 or 3.
AT_ANY_SIZE = AT_ANY_POSITION - {"Pow"}
