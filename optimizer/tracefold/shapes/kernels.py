"""Numpy kernels for the ops whose results cannot depend on who computes them.

They move data, or do arithmetic that IEEE 754 or two's complement defines to the last bit. The movers also
work on arrays of symbolic sizes. Everything else is evaluated by onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracefold.ir import traits
from tracefold.shapes import arguments
from tracefold.shapes.dims import static
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Reader = Callable[[int], Array]  # input index -> its values
Kernel = Callable[[Op, Reader, tuple[int, ...]], Array]  # The last argument is the output's shape.


def _slice(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    data = read(0)
    if data.ndim == 0:
        return data
    index = [slice(None)] * data.ndim
    for cut in arguments.static_cuts(op):
        index[cut.axis] = _as_slice(cut.indices(data.shape[cut.axis]))
    return data[tuple(index)]


def _as_slice(indices: range) -> slice:
    if not indices:
        return slice(0)
    if indices.stop < 0:  # It runs backwards through the first element. In a slice, -1 would be the last.
        return slice(indices.start, None, indices.step)
    return slice(indices.start, indices.stop, indices.step)


def _gather(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return np.take(read(0), _indices(read(1)).ravel(), op.axis()).reshape(dims)


def _indices(array: Array) -> Array:
    """Return an array of symbolic sizes as plain integers."""
    if array.dtype != object:
        return array
    return np.array(known(static(array.flat)), np.int64).reshape(array.shape)


def _fill(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    value = op.attr("value")
    if value is None:
        return np.broadcast_to(np.float32(0), dims)
    return np.broadcast_to(value.numpy().reshape(()), dims)


def _view(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return read(0).reshape(dims)


def _concat(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return np.concatenate([read(index) for index in range(len(op.node.inputs))], op.axis())


def _expand(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return np.broadcast_to(read(0), dims)


def _tile(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return np.tile(read(0), known(op.ints(1)))


def _transpose(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return read(0).transpose(arguments.permutation(op))


MOVERS: dict[str, Kernel] = {
    **dict.fromkeys(traits.KEEPS_ORDER, _view),
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Expand": _expand,
    "Gather": _gather,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}

_IEEE = frozenset([DataType.FLOAT, DataType.DOUBLE])
_NUMBERS = _IEEE | {DataType.INT32, DataType.INT64}
_BOOL = frozenset([DataType.BOOL])
# Op -> its numpy function, and the types in which that is exact.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], frozenset[DataType]]] = {
    "Add": (np.add, _NUMBERS),
    "Sub": (np.subtract, _NUMBERS),
    "Mul": (np.multiply, _NUMBERS),
    "Div": (np.divide, _IEEE),
    "Neg": (np.negative, _NUMBERS),
    "Abs": (np.abs, _NUMBERS),
    "Sqrt": (np.sqrt, _IEEE),
    "Reciprocal": (np.reciprocal, _IEEE),
    "Floor": (np.floor, _IEEE),
    "Ceil": (np.ceil, _IEEE),
    "Equal": (np.equal, _NUMBERS | _BOOL),
    "Greater": (np.greater, _NUMBERS),
    "GreaterOrEqual": (np.greater_equal, _NUMBERS),
    "Less": (np.less, _NUMBERS),
    "LessOrEqual": (np.less_equal, _NUMBERS),
    "And": (np.logical_and, _BOOL),
    "Or": (np.logical_or, _BOOL),
    "Not": (np.logical_not, _BOOL),
}
KERNELS = frozenset([*MOVERS, *_ARITHMETIC, "Cast", "Range", "Where"])


def compute(op: Op, read: Reader) -> Array:
    """Return the op's only output. Raise `UnknownError` if it takes onnxruntime to be sure of it."""
    dims, dtype = op.dims(op.out), op.dtype(op.out)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(_compute(op, read, dims, dtype))
            if dtype in PLAIN:
                result = result.astype(dtype.numpy(), copy=False)
    except (ValueError, IndexError, TypeError) as error:  # The node is invalid.
        raise UnknownError from error
    if result.shape != dims:
        raise UnknownError
    return result


def _compute(op: Op, read: Reader, dims: tuple[int, ...], dtype: DataType) -> Any:
    if op.type in MOVERS:
        return MOVERS[op.type](op, read, dims)
    if op.type in _ARITHMETIC:
        return _arithmetic(op, read)
    if op.type == "Range" and dtype in (DataType.INT32, DataType.INT64):
        return read(0).item() + read(2).item() * np.arange(dims[0])
    if op.type == "Where" and dtype in PLAIN:
        return _where(read, dtype)
    if op.type == "Cast" and {op.dtype(), dtype} <= PLAIN:
        return _cast(read(0), dtype)
    raise UnknownError


def _arithmetic(op: Op, read: Reader) -> Any:
    function, exact_types = _ARITHMETIC[op.type]
    if op.dtype() not in exact_types or len(set(map(op.dtype, op.inputs))) != 1:
        raise UnknownError
    return function(*map(read, range(len(op.inputs))))


def _where(read: Reader, dtype: DataType) -> Array:
    chosen = np.where(read(0), read(1), read(2))
    if dtype.is_floating_point() and np.signbit(chosen[chosen == 0]).any():
        raise UnknownError  # onnxruntime may drop the sign of -0.
    return chosen


def _cast(given: Array, dtype: DataType) -> Array:
    result = given.astype(dtype.numpy())
    rounds_once = dtype in _IEEE and not np.isnan(result).any()
    if rounds_once or dtype == DataType.BOOL or np.array_equal(result, given):
        return result
    raise UnknownError
