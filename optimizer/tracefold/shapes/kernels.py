"""Numpy kernels for the ops whose results cannot depend on who computes them.

They move data, or do arithmetic that IEEE 754 or two's complement defines to the last bit. The movers also
work on arrays of symbolic sizes. Everything else is evaluated by onnxruntime.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracefold.shapes import families
from tracefold.shapes.dims import static
from tracefold.shapes.facts import PLAIN, Op, UnknownError, known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Reader = Callable[[int], Array]  # input index -> its values
Kernel = Callable[[Op, Reader, tuple[int, ...]], Array]  # The last argument is the output's shape.


def _slice(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    data = read(0)
    index = [slice(None)] * data.ndim
    for cut in families.cuts(op):
        start, end = known(static([cut.start, cut.end]))
        taken = families.clamp(start, end, cut.step, data.shape[cut.axis])
        index[cut.axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, cut.step) if taken else slice(0)
    return data[tuple(index)] if index else data


def _gather(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    return np.take(read(0), _indices(read(1)).ravel(), op.axis()).reshape(dims)


def _indices(array: Array) -> Array:
    return np.array(known(static(array.flat)), np.int64).reshape(array.shape) if array.dtype == object else array


def _fill(op: Op, read: Reader, dims: tuple[int, ...]) -> Array:
    value = op.attr("value")
    return np.broadcast_to(np.float32(0) if value is None else value.numpy().reshape(()), dims)


MOVERS: dict[str, Kernel] = {
    **dict.fromkeys([*families.VIEWS, "Identity"], lambda op, read, dims: read(0).reshape(dims)),
    "Concat": lambda op, read, dims: np.concatenate([read(i) for i in range(len(op.node.inputs))], op.axis()),
    "ConstantOfShape": _fill,
    "Expand": lambda op, read, dims: np.broadcast_to(read(0), dims),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": lambda op, read, dims: np.tile(read(0), known(op.ints(1))),
    "Transpose": lambda op, read, dims: read(0).transpose(families.permutation(op)),
}

_IEEE = frozenset([DataType.FLOAT, DataType.DOUBLE])
_NUMBERS = _IEEE | {DataType.INT32, DataType.INT64}
_BOOL = frozenset([DataType.BOOL])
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
            result = np.asarray(_compute(op, read, dims, dtype), dtype.numpy() if dtype in PLAIN else None)
    except (ValueError, IndexError, TypeError) as error:  # The node is invalid.
        raise UnknownError from error
    if result.shape != dims:
        raise UnknownError
    return result


def _compute(op: Op, read: Reader, dims: tuple[int, ...], dtype: DataType) -> Any:
    if op.type in MOVERS:
        return MOVERS[op.type](op, read, dims)
    if op.type in _ARITHMETIC and op.dtype() in _ARITHMETIC[op.type][1] and len(set(map(op.dtype, op.inputs))) == 1:
        return _ARITHMETIC[op.type][0](*map(read, range(len(op.inputs))))
    if op.type == "Range" and dtype in (DataType.INT32, DataType.INT64):
        return read(0).item() + read(2).item() * np.arange(dims[0])
    if op.type == "Where" and dtype in PLAIN:
        chosen = np.where(read(0), read(1), read(2))
        if dtype.is_floating_point() and np.signbit(chosen[chosen == 0]).any():
            raise UnknownError  # onnxruntime may drop that sign.
        return chosen
    if op.type == "Cast" and {op.dtype(), dtype} <= PLAIN:
        given = read(0)
        result = given.astype(dtype.numpy())
        rounds_once = dtype in _IEEE and not np.isnan(result).any()
        if rounds_once or dtype == DataType.BOOL or np.array_equal(result, given):
            return result
    raise UnknownError
