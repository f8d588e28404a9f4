"""numpy's indexing: integers, slices, `...`, None, arrays of integers and masks."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracefold.lazy import layout
from tracefold.lazy.dtypes import BOOL, INT64, cast
from tracefold.lazy.graph import CONSTANT, LazyValue, apply, constant
from tracefold.lazy.running import shape_of

# A slice of up to this length is a Gather, whose indices can be promoted. So a loop over batches has one program.
_MOST_GATHERED = 1024
_BEFORE_THE_FIRST = -(2**63)

Item = Any  # a slice, None, `...` or a `LazyValue` of integers


def index(value: LazyValue, key: tuple[Any, ...]) -> LazyValue:
    items = [_as_item(item) for item in key]
    places = [place for place, item in enumerate(items) if isinstance(item, LazyValue)]
    arrays: dict[int, LazyValue] = {}  # by axis
    for axis, item in enumerate(_without_ellipsis(items, len(shape_of(value)))):
        if item is None:
            value = layout.expand_dims(value, axis)
        elif isinstance(item, slice):
            value = _sliced(value, axis, item)
        elif item.dtype == BOOL:
            value, arrays[axis] = _masked(value, axis, item)
        else:
            arrays[axis] = _checked(item, axis, shape_of(value)[axis])
    if all(shape_of(array) == () for array in arrays.values()) or len(arrays) == 1:
        for axis, array in reversed(arrays.items()):
            value = apply("Gather", value, array, axis=axis)
        return value
    return _gathered_together(value, arrays, stays_in_place=places[-1] - places[0] < len(places))


def _as_item(item: Any) -> Item:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if not isinstance(item, LazyValue):
        array = np.asarray(item)
        if array.size == 0 and isinstance(item, list | tuple):
            array = array.astype(INT64)
        if array.dtype.kind in "biu":
            return constant(array)
    elif item.dtype.kind in "biu":
        return item
    raise IndexError("only integers, slices, `...`, None, and arrays of integers or booleans are valid indices")


def _without_ellipsis(items: list[Item], rank: int) -> list[Item]:
    used = sum(map(_axes_used, items))
    if used > rank:
        raise IndexError(f"too many indices: the tensor has {rank} axes, and {used} were indexed")
    places = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis")
    if not places:
        return items
    return [*items[: places[0]], *[slice(None)] * (rank - used), *items[places[0] + 1 :]]


def _axes_used(item: Item) -> int:
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, LazyValue) and item.dtype == BOOL:
        return len(shape_of(item))
    return 1


def _sliced(value: LazyValue, axis: int, item: slice) -> LazyValue:
    size = shape_of(value)[axis]
    taken = range(size)[item]
    if taken == range(size):
        return value
    if len(taken) <= _MOST_GATHERED:
        return apply("Gather", value, layout.integers(taken), axis=axis)
    stop = _BEFORE_THE_FIRST if taken.stop < 0 else taken.stop
    return apply("Slice", value, *(layout.integers([number]) for number in (taken.start, stop, axis, taken.step)))


def _masked(value: LazyValue, axis: int, mask: LazyValue) -> tuple[LazyValue, LazyValue]:
    """Merge the axes that a mask covers. Also return the places in the merged axis at which it is true."""
    shape, covered = shape_of(value), shape_of(mask)
    before, after = shape[:axis], shape[axis + len(covered) :]
    if (*before, *covered, *after) != shape:
        raise IndexError(f"a mask of shape {covered} does not fit axis {axis} of a tensor of shape {shape}")
    flat = layout.ravel(mask)
    places = apply("Gather", apply("NonZero", flat), constant(0), axis=0)
    return layout.reshape(value, (*before, *shape_of(flat), *after)), places


def _checked(indices: LazyValue, axis: int, size: int) -> LazyValue:
    """Return indices as int64, after a bounds check if they are constants. onnxruntime checks the others."""
    if indices.kind == CONSTANT and indices.array is not None:
        wrong = indices.array[(indices.array < -size) | (indices.array >= size)]
        if wrong.size:
            raise IndexError(f"index {operator.index(wrong[0])} is out of bounds for axis {axis} with size {size}")
    return cast(indices, INT64)


def _gathered_together(value: LazyValue, arrays: dict[int, LazyValue], stays_in_place: bool) -> LazyValue:
    """Index by several arrays, broadcast together. Their axes come first, unless the arrays stand side by side."""
    try:
        common = np.broadcast_shapes(*map(shape_of, arrays.values()))
    except ValueError as error:
        raise IndexError(f"the indexing arrays cannot be broadcast together: {error}") from error
    others = [axis for axis in range(len(shape_of(value))) if axis not in arrays]
    moved = layout.transpose(value, [*arrays, *others])
    shape = (*common, *shape_of(moved)[len(arrays) :])
    if 0 in shape:
        result = constant(np.empty(shape, value.dtype))
    else:
        places = layout.stack([layout.broadcast_to(array, common) for array in arrays.values()], -1)
        result = apply("GatherND", moved, places)
    if not stays_in_place:
        return result
    rest, first = list(range(len(common), len(shape))), min(arrays)
    return layout.transpose(result, [*rest[:first], *range(len(common)), *rest[first:]])
