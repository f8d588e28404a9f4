"""numpy's functions that move elements about. Parameters have numpy's names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracefold.lazy.dtypes import Operand, as_value, cast, in_common_type, widened
from tracefold.lazy.graph import LazyValue, apply, constant
from tracefold.lazy.running import shape_of

Axes = int | Sequence[int]


def integers(items: Sequence[int]) -> LazyValue:
    return constant(items, np.int64)


def _stand_in(value: LazyValue) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
    """Return an array of this shape that takes no memory. On it numpy works out shapes, and raises its own errors."""
    return np.broadcast_to(np.False_, shape_of(value))


def reshape(a: LazyValue, shape: Axes) -> LazyValue:
    sizes = _stand_in(a).reshape(shape).shape
    if sizes == a.shape:
        return a
    return apply("Reshape", a, integers(sizes), allowzero=1)


def ravel(a: LazyValue) -> LazyValue:
    return reshape(a, -1)


def squeeze(a: LazyValue, axis: int | tuple[int, ...] | None = None) -> LazyValue:
    return reshape(a, _stand_in(a).squeeze(axis).shape)


def expand_dims(a: LazyValue, axis: Axes) -> LazyValue:
    return reshape(a, np.expand_dims(_stand_in(a), axis).shape)


def broadcast_to(array: LazyValue, shape: Axes) -> LazyValue:
    sizes = np.broadcast_to(_stand_in(array), shape).shape
    if sizes == array.shape:
        return array
    return cast(apply("Expand", widened(array), integers(sizes)), array.dtype)


def transpose(a: LazyValue, axes: Sequence[int] | None = None) -> LazyValue:
    rank = _stand_in(a).transpose(axes).ndim
    order = list(reversed(range(rank)) if axes is None else normalize_axis_tuple(axes, rank))
    if order == sorted(order):
        return a
    return apply("Transpose", a, perm=order)


def swapaxes(a: LazyValue, axis1: int, axis2: int) -> LazyValue:
    order = list(range(len(shape_of(a))))
    first, second = (normalize_axis_index(axis, len(order)) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(a, order)


def concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> LazyValue:
    values = [as_value(array) for array in arrays]
    if axis is None:
        values, axis = [ravel(value) for value in values], 0
    dtype = reduce(lambda first, second: in_common_type(first, second)[0], values).dtype
    return apply("Concat", *(cast(value, dtype) for value in values), axis=axis)


def stack(arrays: Sequence[Operand], axis: int = 0) -> LazyValue:
    return concatenate([expand_dims(as_value(array), axis) for array in arrays], axis)
