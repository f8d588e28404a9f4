"""Families of standard ops, and readers for arguments that changed form between opsets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tracefold.shapes.dims import Dim, InvalidNodeError
from tracefold.shapes.facts import Op, known, normal_axes


def names(ops: str | Iterable[str]) -> frozenset[str]:
    return frozenset(ops.split() if isinstance(ops, str) else ops)


UNARY = names(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | names(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
COMMUTATIVE = names("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
VIEWS = names("Flatten Reshape Squeeze Unsqueeze")
REDUCTIONS = names(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
NORMALIZATIONS = names(
    "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization RMSNormalization"
)
STATISTICS = (3, 4)  # the inputs of a BatchNormalization that are its mean and variance
# Op -> the inputs of which it reads only the type or the shape.
SHAPE_READS = {
    **dict.fromkeys(["Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"], (0,)),
    "CastLike": (1,),
}


class Cut(NamedTuple):
    """One axis of a Slice."""

    axis: int
    start: Dim | None
    end: Dim | None
    step: int


def cuts(op: Op) -> list[Cut]:
    starts, ends = known(op.vector(1, "starts")), known(op.vector(2, "ends"))
    axes = op.ints(3, "axes")
    axes = tuple(range(len(starts))) if axes is None else axes
    steps = op.ints(4) or [1] * len(starts)
    if 0 in steps:
        raise InvalidNodeError("a step is zero")
    return [Cut(*cut) for cut in zip(normal_axes(axes, op.rank()), starts, ends, steps, strict=True)]


def clamp(start: int, end: int, step: int, size: int) -> range:
    """Return the indices that a Slice takes from an axis."""
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    if end in (2**31 - 1, 2**63 - 1):
        raise InvalidNodeError("onnxruntime and the standard disagree on a backward slice to the largest integer")
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def permutation(op: Op) -> tuple[int, ...]:
    perm = op.attr("perm")
    if perm is None:
        return tuple(reversed(range(op.rank())))
    if sorted(perm) != list(range(len(perm))):
        raise InvalidNodeError("perm is not a permutation")
    return tuple(perm)


def reduced_axes(op: Op) -> list[int]:
    axes = op.ints(1, "axes")
    if axes:
        return normal_axes(axes, op.rank())
    return [] if op.flag("noop_with_empty_axes") else list(range(op.rank()))


def paddings(op: Op) -> list[tuple[Dim | None, Dim | None]]:
    """Return what a Pad adds before and after each axis."""
    pads, axes, rank = known(op.vector(1, "pads")), op.ints(3), op.rank()
    chosen = range(rank) if axes is None else normal_axes(axes, rank)
    given = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


class Window(NamedTuple):
    """The geometry of a convolution or a pool, one entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    auto_pad: str

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]


def window(op: Op) -> Window:
    kernel = tuple(op.attr("kernel_shape") or op.dims(1)[2:])
    count, auto_pad = len(kernel), op.attr("auto_pad", "NOTSET")
    pads = (op.attr("pads") if auto_pad == "NOTSET" else None) or (0,) * 2 * count
    strides, dilations = (op.attr(name) or (1,) * count for name in ("strides", "dilations"))
    if min((*strides, *dilations), default=0) < 1 or not len(strides) == len(dilations) == len(pads) / 2 == count:
        raise InvalidNodeError("the window's attributes do not fit together")
    return Window(kernel, strides, dilations, pads[:count], pads[count:], auto_pad)
