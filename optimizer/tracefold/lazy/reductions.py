"""numpy's reductions. Parameters have numpy's names."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracefold.lazy import elementwise, layout
from tracefold.lazy.dtypes import BOOL, INT64, as_float, cast, widened
from tracefold.lazy.graph import LazyValue, apply, constant
from tracefold.lazy.running import array_of, shape_of

Axis = int | tuple[int, ...] | None


def _axes(a: LazyValue, axis: Axis) -> tuple[int, ...]:
    rank = len(shape_of(a))
    if axis is None:
        return tuple(range(rank))
    return normalize_axis_tuple(axis, rank)


def _count(a: LazyValue, axis: Axis) -> int:
    return math.prod(shape_of(a)[index] for index in _axes(a, axis))


def _reduce(op_type: str, ufunc: np.ufunc, a: LazyValue, axis: Axis, keepdims: bool) -> LazyValue:
    """Record a reduction.

    numpy at once computes what onnxruntime cannot: empty tensors, uint64 and integer products.
    """
    axes = _axes(a, axis)
    if not axes:
        return a
    if 0 in shape_of(a) or a.dtype == np.uint64 or (ufunc is np.multiply and a.dtype.kind != "f"):
        return constant(ufunc.reduce(array_of(a), axes, a.dtype, keepdims=keepdims))
    return cast(apply(op_type, widened(a), layout.integers(axes), keepdims=int(keepdims)), a.dtype)


def _accumulated(a: LazyValue, dtype: npt.DTypeLike | None) -> LazyValue:
    if dtype is not None:
        return cast(a, dtype)
    return a if a.dtype.kind == "f" or a.dtype == np.uint64 else cast(a, INT64)


def sum(a: LazyValue, axis: Axis = None, dtype: npt.DTypeLike | None = None, *, keepdims: bool = False) -> LazyValue:
    if a.dtype != INT64 or dtype is not None or 0 in shape_of(a):
        return _reduce("ReduceSum", np.add, _accumulated(a, dtype), axis, keepdims)
    axes = _axes(a, axis)
    for index in axes:  # ReduceSum would add them as floats.
        a = apply("Gather", cumsum(a, index), layout.integers([-1]), axis=index)
    return a if keepdims else layout.squeeze(a, axes)


def prod(a: LazyValue, axis: Axis = None, dtype: npt.DTypeLike | None = None, *, keepdims: bool = False) -> LazyValue:
    return _reduce("ReduceProd", np.multiply, _accumulated(a, dtype), axis, keepdims)


def mean(a: LazyValue, axis: Axis = None, dtype: npt.DTypeLike | None = None, *, keepdims: bool = False) -> LazyValue:
    values = as_float(a) if dtype is None else cast(a, dtype)
    total = sum(values, axis, np.promote_types(values.dtype, np.float32), keepdims=keepdims)
    return cast(elementwise.divide(total, _count(a, axis)), values.dtype)


def var(a: LazyValue, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> LazyValue:
    deviation = elementwise.subtract(as_float(a), mean(a, axis, keepdims=True))
    total = sum(elementwise.multiply(deviation, deviation), axis, keepdims=keepdims)
    count = _count(a, axis)
    return elementwise.divide(total, count - ddof if count > ddof else 0)


def std(a: LazyValue, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> LazyValue:
    return apply("Sqrt", var(a, axis, ddof=ddof, keepdims=keepdims))


def any(a: LazyValue, axis: Axis = None, *, keepdims: bool = False) -> LazyValue:
    return cast(sum(cast(a, BOOL), axis, keepdims=keepdims), BOOL)


def all(a: LazyValue, axis: Axis = None, *, keepdims: bool = False) -> LazyValue:
    return elementwise.invert(any(elementwise.invert(cast(a, BOOL)), axis, keepdims=keepdims))


def _extreme(op_type: str, ufunc: np.ufunc, a: LazyValue, axis: Axis, keepdims: bool) -> LazyValue:
    result = _reduce(op_type, ufunc, a, axis, keepdims)
    if a.dtype.kind != "f":
        return result
    return elementwise.where(any(elementwise.isnan(a), axis, keepdims=keepdims), math.nan, result)


def max(a: LazyValue, axis: Axis = None, *, keepdims: bool = False) -> LazyValue:
    return _extreme("ReduceMax", np.maximum, a, axis, keepdims)


def min(a: LazyValue, axis: Axis = None, *, keepdims: bool = False) -> LazyValue:
    return _extreme("ReduceMin", np.minimum, a, axis, keepdims)


def _place_of(extreme: LazyValue, a: LazyValue, axis: int | None, keepdims: bool) -> LazyValue:
    """Return the first place that holds the extreme. Any NaN is one, which onnxruntime's ArgMax does not know."""
    is_extreme = cast(elementwise.add(elementwise.equal(a, extreme), elementwise.isnan(a)), np.int32)
    if axis is not None:
        return apply("ArgMax", is_extreme, axis=normalize_axis_index(axis, len(shape_of(a))), keepdims=int(keepdims))
    place = apply("ArgMax", layout.ravel(is_extreme), axis=0, keepdims=0)
    return layout.reshape(place, shape_of(extreme)) if keepdims else place


def argmax(a: LazyValue, axis: int | None = None, *, keepdims: bool = False) -> LazyValue:
    return _place_of(max(a, axis, keepdims=True), a, axis, keepdims)


def argmin(a: LazyValue, axis: int | None = None, *, keepdims: bool = False) -> LazyValue:
    return _place_of(min(a, axis, keepdims=True), a, axis, keepdims)


def cumsum(a: LazyValue, axis: int | None = None) -> LazyValue:
    if axis is None:
        a, axis = layout.ravel(a), 0
    return apply("CumSum", _accumulated(a, None), constant(normalize_axis_index(axis, len(shape_of(a)))))
