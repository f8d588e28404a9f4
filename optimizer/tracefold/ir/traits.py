"""Classifications of ops, as sets of op types. Code that needs a variation writes it as a difference from one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

_Entry = TypeVar("_Entry")


def names(ops: str | Iterable[str]) -> frozenset[str]:
    """Return a set of op types. A string holds them with spaces between."""
    if isinstance(ops, str):
        return frozenset(ops.split())
    return frozenset(ops)


class OpTable(dict[str, _Entry]):
    """A function for each op type, such as its shape rule. The decorator `register` fills it."""

    def register(self, ops: str | Iterable[str]) -> Callable[[_Entry], _Entry]:
        def enter(function: _Entry) -> _Entry:
            self.update(dict.fromkeys(names(ops), function))
            return function

        return enter


# Elementwise ops.
UNARY = names(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
# These can turn a change in the last bit of a float into a large one.
SENSITIVE = names("Ceil Cos Floor Mod Round Sign Sin Tan")
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | names(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
COMMUTATIVE = names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
PIECEWISE_CONSTANT = names("Ceil Floor Hardmax Round Sign")

# Ops that only move data. Each set includes the one before it.
VIEWS = names("Flatten Reshape Squeeze Unsqueeze")
KEEPS_ORDER = VIEWS | {"Identity"}
KEEPS_ELEMENTS = KEEPS_ORDER | {"Transpose"}
SELECTS_ELEMENTS = KEEPS_ELEMENTS | {"Gather", "Slice"}
MOVES_DATA = SELECTS_ELEMENTS | {"Concat", "Expand", "Split", "Tile"}

# Ops that multiply their first input by a weight, which is usually their second.
MATRIX_PRODUCTS = names("Gemm MatMul")
FLOAT_PRODUCTS = MATRIX_PRODUCTS | {"Conv", "ConvTranspose"}
INTEGER_PRODUCTS = names("ConvInteger MatMulInteger")
PRODUCTS = FLOAT_PRODUCTS | INTEGER_PRODUCTS
QLINEAR_PRODUCTS = names("QLinearConv QLinearMatMul")  # Their weight is the fourth input.

REDUCTIONS = names(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
NORMALIZATIONS = names(
    "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization RMSNormalization"
)
POOLS = names("AveragePool LpPool MaxPool")
RECURRENT = names("GRU LSTM RNN")
RANDOM = names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
QUANTIZERS = names("DynamicQuantizeLinear QuantizeLinear")
# Backends recognize quantized layers by these nodes.
QUANTIZATION = QUANTIZERS | {"DequantizeLinear", "DequantizePacked", "Pack", "Unpack"}

STATISTICS = (3, 4)  # the inputs of a BatchNormalization that are its mean and variance
# Op -> the inputs of which it reads only the type or the shape.
SHAPE_READS = {
    **dict.fromkeys(["Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"], (0,)),
    "CastLike": (1,),
}
