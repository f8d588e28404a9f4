"""Reads the arguments of Slice, Transpose, Pad, reductions and window ops, whichever form the opset gives them."""

from __future__ import annotations

from typing import NamedTuple

from tracefold.shapes.dims import Dim, InvalidNodeError
from tracefold.shapes.facts import Op, UnknownError, known, normal_axes

TO_THE_END = 2**63 - 1  # as the end of a Slice


class Cut(NamedTuple):
    """One axis of a Slice."""

    axis: int
    start: Dim | None
    end: Dim | None
    step: int


class StaticCut(NamedTuple):
    """One axis of a Slice whose bounds are numbers."""

    axis: int
    start: int
    end: int
    step: int

    def indices(self, size: int) -> range:
        return clamp(self.start, self.end, self.step, size)


def cuts(op: Op) -> list[Cut]:
    starts, ends = known(op.vector(1, "starts")), known(op.vector(2, "ends"))
    axes = op.ints(3, "axes")
    if axes is None:
        axes = tuple(range(len(starts)))
    steps = op.ints(4) or [1] * len(starts)
    if 0 in steps:
        raise InvalidNodeError("a step is zero")
    normal = normal_axes(axes, op.rank())
    if not len(normal) == len(starts) == len(ends) == len(steps):
        raise InvalidNodeError("the starts, ends, axes and steps differ in length")
    return [Cut(*cut) for cut in zip(normal, starts, ends, steps, strict=True)]


def static_cuts(op: Op) -> list[StaticCut]:
    found = []
    for axis, start, end, step in cuts(op):
        if not isinstance(start, int) or not isinstance(end, int):
            raise UnknownError
        found.append(StaticCut(axis, start, end, step))
    return found


def clamp(start: int, end: int, step: int, size: int) -> range:
    """Return the indices that a Slice takes from an axis."""
    if start < 0:
        start += size
    if end < 0:
        end += size
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    if end in (2**31 - 1, TO_THE_END):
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
    if op.flag("noop_with_empty_axes"):
        return []
    return list(range(op.rank()))


def paddings(op: Op) -> list[tuple[Dim | None, Dim | None]]:
    """Return what a Pad adds before and after each axis."""
    pads, given_axes, rank = known(op.vector(1, "pads")), op.ints(3), op.rank()
    axes = list(range(rank))
    if given_axes is not None:
        axes = normal_axes(given_axes, rank)
    if len(pads) != 2 * len(axes):
        raise InvalidNodeError("there are not two pads for each axis")
    result: list[tuple[Dim | None, Dim | None]] = [(0, 0)] * rank
    for index, axis in enumerate(axes):
        result[axis] = (pads[index], pads[len(axes) + index])
    return result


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
        """Return how far the dilated kernel reaches along each axis."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]


def window(op: Op) -> Window:
    kernel = tuple(op.attr("kernel_shape") or op.dims(1)[2:])
    count, auto_pad = len(kernel), op.attr("auto_pad", "NOTSET")
    pads = (0, 0) * count
    if auto_pad == "NOTSET" and op.attr("pads"):
        pads = op.attr("pads")
    strides = op.attr("strides") or (1,) * count
    dilations = op.attr("dilations") or (1,) * count
    lengths_fit = count > 0 and len(strides) == len(dilations) == count and len(pads) == 2 * count
    if not lengths_fit or min(*strides, *dilations) < 1:
        raise InvalidNodeError("the window's attributes do not fit together")
    return Window(kernel, strides, dilations, pads[:count], pads[count:], auto_pad)
