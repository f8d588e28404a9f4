"""Shapes of the ops that pick elements, or pad them."""

from __future__ import annotations

from tracefold.shapes import arguments, dims
from tracefold.shapes.arguments import Cut
from tracefold.shapes.dims import Dim, MismatchError, low
from tracefold.shapes.facts import Op, UnknownError
from tracefold.shapes.rules.table import Sizes, shape_rule

ENDLESS = 2**31 - 1  # Exporters write this or more for "to the end"; no dynamic axis is taken to be as long.


def bound(position: Dim | None, size: Dim) -> Dim | None:
    """Return the index in 0..size that one end of a forward Slice stands for."""
    if position is None:
        return None
    if isinstance(position, int) and isinstance(size, dims.Sym):
        if position >= ENDLESS:
            return size
        if position <= -ENDLESS:
            return 0
    if position + size == 0:  # also where both are 0
        return 0
    if low(position) >= 0:
        return dims.minimum(position, size)
    if dims.high(position) < 0:
        return dims.maximum(position + size, 0)
    return None


def _sliced(cut: Cut, size: Dim) -> Dim | None:
    if isinstance(cut.start, int) and isinstance(cut.end, int):
        if isinstance(size, int):
            return len(arguments.clamp(cut.start, cut.end, cut.step, size))
        starts_at_last = cut.start == -1 or cut.start >= ENDLESS
        if cut.step == -1 and starts_at_last and cut.end <= -ENDLESS:  # It reverses the axis.
            return size
    start, end = bound(cut.start, size), bound(cut.end, size)
    if cut.step < 0 or start is None or end is None:
        return None
    return dims.count_steps(end - start, cut.step)


@shape_rule("Slice")
def slice_(op: Op) -> list[Sizes]:
    given = op.shape()
    try:
        changed = {cut.axis: _sliced(cut, given[cut.axis]) for cut in arguments.cuts(op)}
    except UnknownError:
        return [[None] * len(given)]
    return [[changed.get(axis, size) for axis, size in enumerate(given)]]


@shape_rule("Pad")
def pad(op: Op) -> list[Sizes]:
    given = op.shape()
    try:
        paddings = arguments.paddings(op)
    except UnknownError:
        return [[None] * len(given)]
    sizes: list[Dim | None] = []
    for size, (before, after) in zip(given, paddings, strict=True):
        if before is None or after is None:
            sizes.append(None)
        else:
            sizes.append(size + before + after)
    return [sizes]


@shape_rule("Gather")
def gather(op: Op) -> list[Sizes]:
    given, axis = op.shape(), op.axis()
    length = given[axis]
    for index in op.facts_of(op[1]).values or ():
        if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
            raise MismatchError(f"the index {index} is outside an axis of size {length}")
    return [[*given[:axis], *op.shape(1), *given[axis + 1 :]]]


@shape_rule("GatherElements")
def gather_elements(op: Op) -> list[Sizes]:
    return [op.shape(1)]
