"""The element types of results: numpy's, except that integers and Python floats become float32, not float64."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from tracefold.lazy.graph import LazyValue, apply, constant

Operand = Any  # a `LazyValue`, an array, or a Python number or list, whose type follows that of the other operands
FLOAT32, INT64, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)


def as_value(operand: Operand) -> LazyValue:
    if isinstance(operand, LazyValue):
        return operand
    return constant(operand)


def is_untyped(operand: Operand) -> bool:
    return not hasattr(operand, "dtype")


def cast(value: LazyValue, dtype: npt.DTypeLike) -> LazyValue:
    if value.dtype == dtype:
        return value
    return apply("Cast", value, to=np.dtype(dtype))


def as_float(operand: Operand) -> LazyValue:
    value = as_value(operand)
    if value.dtype.kind == "f":
        return value
    return cast(value, FLOAT32)


def widened(value: LazyValue) -> LazyValue:
    """Cast booleans and small or unsigned integers to int64, as onnxruntime has few kernels for them."""
    if value.dtype.kind == "f" or value.dtype in (np.int32, np.uint64):
        return value
    return cast(value, INT64)


def in_common_type(left: Operand, right: Operand, needs_float: bool = False) -> tuple[LazyValue, LazyValue]:
    if isinstance(left, LazyValue) and left.dtype.kind == "f":  # Most operands in a loop need no more than this.
        if type(right) is float:
            return left, LazyValue(left.dtype, (), np.array(right, left.dtype))
        if isinstance(right, LazyValue) and right.dtype is left.dtype:
            return left, right
    if is_untyped(left) and not is_untyped(right):
        second, first = in_common_type(right, left, needs_float)
        return first, second
    first = as_value(left)
    if first.dtype.kind == "f" and type(right) is int:  # It may be too large for any integer type.
        return first, constant(right, first.dtype)
    second = as_value(right)
    dtype = _common_type(first.dtype, second.dtype, is_untyped(right))
    if needs_float and dtype.kind != "f":
        dtype = FLOAT32
    if is_untyped(right):
        second = constant(right, dtype)
    return cast(first, dtype), cast(second, dtype)


def _common_type(first: np.dtype[Any], second: np.dtype[Any], second_is_untyped: bool) -> np.dtype[Any]:
    """Return the type of a binary op.

    Python numbers take the tensor's, and floats win over integers without widening.
    """
    if first == second or (first.kind == "f" and (second_is_untyped or second.kind != "f")):
        return first
    if second.kind == "f" and first.kind != "f":
        return second
    if second_is_untyped and first != BOOL:
        return first
    return np.result_type(first, second)
