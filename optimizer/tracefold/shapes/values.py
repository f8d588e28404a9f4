"""Follows the contents of small integer tensors, so that shape arithmetic is understood without running it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tracefold.ir import traits
from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, Sym, at_most, low
from tracefold.shapes.facts import MOST_VALUES, TRACKED, Op, UnknownError, known
from tracefold.shapes.kernels import MOVERS
from tracefold.shapes.rules.sizes import selected_axes
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Item = Dim | None  # one element of a tensor, or None if it is unknown


def _boolean(surely_true: bool, surely_false: bool) -> Item:
    if surely_true:
        return 1
    if surely_false:
        return 0
    return None


def _equal(a: Dim, b: Dim) -> Item:
    return _boolean(a == b, dims.differ(a, b))


def _less(a: Dim, b: Dim) -> Item:
    return _boolean(at_most(a + 1, b), at_most(b, a))


def _less_or_equal(a: Dim, b: Dim) -> Item:
    return _boolean(at_most(a, b), at_most(b + 1, a))


def _is_nonzero(item: Item) -> Item:
    if item is None:
        return None
    return _boolean(low(item) > 0 or dims.high(item) < 0, item == 0)


def _abs(a: Dim) -> Item:
    if low(a) >= 0:
        return a
    if dims.high(a) <= 0:
        return -a
    return None


def _divide(a: Dim, b: Dim) -> Item:
    """Return a / b, truncated as an integer Div does."""
    if isinstance(a, int) and isinstance(b, int) and b != 0:
        quotient = abs(a) // abs(b)
        if (a < 0) != (b < 0):
            return -quotient
        return quotient
    if low(b) <= 0:
        return None
    exact = dims.divide(a, b)
    if exact is None and isinstance(b, int) and low(a) >= 0:
        return dims.floor_divide(a, b)
    return exact


def _modulo(a: Dim, b: Dim) -> Item:
    if isinstance(b, int) and b > 0 and low(a) >= 0:
        return a - dims.floor_divide(a, b) * b
    return None


def _extreme(choose: Callable[[Dim, Dim], Item], first: Dim, *others: Dim) -> Item:
    result = first
    for other in others:
        chosen = choose(result, other)
        if chosen is None:
            return None
        result = chosen
    return result


def _where(condition: Item, if_true: Item, if_false: Item) -> Item:
    if condition == 1 or if_true == if_false:
        return if_true
    if condition == 0:
        return if_false
    return None


_ELEMENTWISE: dict[str, Callable[..., Item]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _modulo,
    "Neg": operator.neg,
    "Abs": _abs,
    "Min": partial(_extreme, dims.minimum),
    "Max": partial(_extreme, dims.maximum),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": _less_or_equal,
    "GreaterOrEqual": lambda a, b: _less_or_equal(b, a),
    "Not": lambda a: 1 - a,
    "And": operator.and_,
    "Or": operator.or_,
}
_FOLLOWED = frozenset([*_ELEMENTWISE, *MOVERS, "Cast", "Where", "ReduceProd", "ReduceSum"])


def infer_values(op: Op, dtype: DataType, shape: Sequence[Item]) -> tuple[Item, ...] | None:
    """Return what is known of the elements of the op's only output."""
    sizes = dims.static(shape)
    if sizes is None or math.prod(sizes) > MOST_VALUES:
        return None
    try:
        items = tuple(item if _is_safe(item, dtype) else None for item in _output_items(op, dtype, sizes))
    except (UnknownError, ValueError, IndexError):
        return None
    nothing_known = len(items) > 0 and items.count(None) == len(items)
    if nothing_known or len(items) != math.prod(sizes):
        return None
    return items


def _output_items(op: Op, dtype: DataType, sizes: tuple[int, ...]) -> Sequence[Item]:
    if op.type == "Shape":
        return op.shape()[selected_axes(op)]
    if op.type == "Size":
        return [dims.product(op.shape())]
    if op.type not in _FOLLOWED or all(op.facts_of(value).values is None for value in op.inputs):
        raise UnknownError
    if op.type == "Cast" and dtype == DataType.BOOL:
        return list(map(_is_nonzero, _input_items(op, 0)))
    if op.type in traits.KEEPS_ORDER or op.type == "Cast":
        return _input_items(op, 0)
    if op.type in MOVERS:
        moved = MOVERS[op.type](op, partial(_input_array, op), sizes).ravel().tolist()
        return [int(item) if isinstance(item, bool) else item for item in moved]
    if op.type in traits.REDUCTIONS:
        return [_reduced(op, sizes)]
    return _elementwise(op, sizes)


def _input_items(op: Op, index: int) -> Sequence[Item]:
    if op.dtype(index) not in TRACKED:
        raise UnknownError
    return known(op.vector(index))


def _input_array(op: Op, index: int) -> Array:
    return np.array(_input_items(op, index), object).reshape(op.dims(index))


def _reduced(op: Op, sizes: tuple[int, ...]) -> Item:
    """Return the sum or product of all elements. onnxruntime may compute it as a double, so it has to be small."""
    items = [known(item) for item in _input_items(op, 0)]
    if math.prod(sizes) != 1 or not items or any(isinstance(item, int) and abs(item) > 2**24 for item in items):
        raise UnknownError
    total = dims.product(items) if op.type == "ReduceProd" else sum(items)
    if isinstance(total, int) and abs(total) > 2**53:
        return None
    return total


def _elementwise(op: Op, sizes: tuple[int, ...]) -> list[Item]:
    inputs = [np.broadcast_to(_input_array(op, index), sizes).ravel().tolist() for index in range(len(op.inputs))]
    items = []
    for operands in zip(*inputs, strict=True):
        if op.type == "Where":
            items.append(_where(*operands))
        elif None in operands:
            items.append(None)
        else:
            items.append(_ELEMENTWISE[op.type](*operands))
    return items


def _is_safe(item: Item, dtype: DataType) -> bool:
    """Return whether an element is known, and cannot have wrapped around in its type."""
    if item is None:
        return False
    if isinstance(item, int):
        limit: int = 2 ** (dtype.bitwidth - 1)
        return -limit <= item < limit
    if not dims.is_tractable(item):
        return False
    if dtype == DataType.INT32:
        return _fits_int32(item)
    return _fits_int64(item)


def _fits_int32(size: Sym) -> bool:
    """Return whether a size is taken to fit int32. A tensor's element count does, but not its multiple or square."""
    for monomial, factor in size.terms.items():
        if abs(factor) >= 2**16:
            return False
        if monomial and (abs(factor) != 1 or len(set(monomial)) < len(monomial)):
            return False
    return True


def _fits_int64(size: Sym) -> bool:
    """Return whether a size is taken to fit int64. Modest multiples do, with one squared size in each term."""
    for monomial, factor in size.terms.items():
        repeats = len(monomial) - len(set(monomial))
        if abs(factor) >= 2**24 or repeats > 1:
            return False
    return True
