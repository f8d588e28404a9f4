"""Follows the contents of small integer tensors, so that shape arithmetic is understood without running it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tracefold.shapes import dims, families
from tracefold.shapes.dims import Dim, at_most, low
from tracefold.shapes.facts import MOST_VALUES, TRACKED, Op, UnknownError, known
from tracefold.shapes.kernels import MOVERS
from tracefold.shapes.rules import selected_axes
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Item = Dim | None


def _decide(yes: bool, no: bool) -> Item:
    return 1 if yes else 0 if no else None


def _less(a: Dim, b: Dim) -> Item:
    return _decide(at_most(a + 1, b), at_most(b, a))


def _at_most(a: Dim, b: Dim) -> Item:
    return _decide(at_most(a, b), at_most(b + 1, a))


def _divide(a: Dim, b: Dim) -> Item:
    """Integer Div truncates."""
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    exact = dims.divide(a, b) if low(b) > 0 else None
    return dims.floor_divide(a, b) if exact is None and isinstance(b, int) and b > 0 and low(a) >= 0 else exact


def _modulo(a: Dim, b: Dim) -> Item:
    return a - dims.floor_divide(a, b) * b if isinstance(b, int) and b > 0 and low(a) >= 0 else None


_ITEMWISE: dict[str, Callable[..., Item]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _modulo,
    "Neg": operator.neg,
    "Abs": lambda a: a if low(a) >= 0 else -a if dims.high(a) <= 0 else None,
    "Min": lambda *items: reduce(lambda a, b: None if a is None else dims.minimum(a, b), items),
    "Max": lambda *items: reduce(lambda a, b: None if a is None else dims.maximum(a, b), items),
    "Equal": lambda a, b: _decide(a == b, at_most(a + 1, b) or at_most(b + 1, a)),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": _at_most,
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Not": lambda a: 1 - a,
    "And": operator.and_,
    "Or": operator.or_,
}
_FOLLOWED = frozenset([*_ITEMWISE, *MOVERS, "Cast", "Where", "ReduceProd", "ReduceSum"])


def infer_values(op: Op, dtype: DataType, shape: Sequence[Item]) -> tuple[Item, ...] | None:
    """Return what is known of the elements of the op's only output."""
    sizes = dims.static(shape)
    if sizes is None or math.prod(sizes) > MOST_VALUES:
        return None
    try:
        items = tuple(_fitting(item, dtype) for item in _items(op, dtype, sizes))
    except (UnknownError, ValueError, IndexError):
        return None
    return items if len(items) == math.prod(sizes) and (not items or items.count(None) < len(items)) else None


def _items(op: Op, dtype: DataType, sizes: tuple[int, ...]) -> Sequence[Item]:
    if op.type == "Shape":
        return op.shape()[selected_axes(op)]
    if op.type == "Size":
        return [dims.product(op.shape())]
    if op.type not in _FOLLOWED or all(op.facts_of(value).values is None for value in op.inputs):
        raise UnknownError

    def listed(index: int) -> Sequence[Item]:
        if op.dtype(index) not in TRACKED:
            raise UnknownError
        return known(op.vector(index))

    def read(index: int) -> Array:
        return np.array(listed(index), object).reshape(op.dims(index))

    if op.type in families.VIEWS or op.type == "Identity":
        return listed(0)
    if op.type in MOVERS:
        return [int(i) if isinstance(i, int) else i for i in MOVERS[op.type](op, read, sizes).ravel().tolist()]
    if op.type == "Cast":
        if dtype != DataType.BOOL:
            return listed(0)
        return [
            None if item is None else _decide(low(item) > 0 or dims.high(item) < 0, item == 0) for item in listed(0)
        ]
    if op.type in families.REDUCTIONS:
        items = [known(item) for item in listed(0)]
        if math.prod(sizes) != 1 or not items or any(isinstance(item, int) and abs(item) > 2**24 for item in items):
            raise UnknownError
        total = dims.product(items) if op.type == "ReduceProd" else sum(items)
        return [None if isinstance(total, int) and abs(total) > 2**53 else total]  # It may pass through a double.
    rows = zip(*(np.broadcast_to(read(i), sizes).ravel().tolist() for i in range(len(op.inputs))), strict=True)
    if op.type == "Where":
        return [a if chosen == 1 or a == b else b if chosen == 0 else None for chosen, a, b in rows]
    return [None if None in row else _ITEMWISE[op.type](*row) for row in rows]


def _fitting(item: Item, dtype: DataType) -> Item:
    """Drop an element that might have wrapped around in its type."""
    if item is None:
        return None
    if isinstance(item, int):
        limit = 2 ** (dtype.bitwidth - 1)
        return item if -limit <= item < limit else None
    if not dims.is_tractable(item):
        return None
    largest = max(map(abs, item.terms.values()))
    if dtype == DataType.INT32:  # A size fits, and so does the number of elements in a tensor.
        plain = all(abs(factor) == 1 and len(set(m)) == len(m) for m, factor in item.terms.items() if m)
        return item if plain and largest < 2**16 else None
    return item if largest < 2**24 and all(len(set(m)) + 1 >= len(m) for m in item.terms) else None
