"""Finds the axis along which each array holds its examples.

Shapes often allow several: [time, examples, features] looks like [examples, time, features]. The model settles it,
since an example's output must not depend on which others are in its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import islice, product

import numpy as np

from tracefold.weights.blocks import Array

DeclaredShape = Sequence[int | str | None]
Forward = Callable[[dict[str, Array]], Array | None]  # a batch -> the model's output, or None if it does not run
_MOST_LAYOUTS = 8
_PROBED_EXAMPLES = 3
# How far examples may influence each other, as a share of the spread between them.
ROUNDING_LEEWAY, DYNAMIC_QUANTIZATION_LEEWAY = 0.02, 0.4


@dataclass(frozen=True)
class Layout:
    """The axis along which each array holds its examples. Every batch gets the other arrays whole."""

    axes: dict[str, int]
    count: int
    fixed_batch: int | None

    @property
    def first_axis(self) -> tuple[str, int]:
        """The name of the first array that holds examples, and their axis in it."""
        return next(iter(self.axes.items()))

    def take(self, arrays: Mapping[str, Array], rows: Array) -> dict[str, Array]:
        batch = dict(arrays)
        for name, axis in self.axes.items():
            batch[name] = arrays[name].take(rows, axis)
        return batch

    def sample_rows(self) -> Array:
        """Return a few examples from all over the data, as many as the model takes."""
        size = self.fixed_batch or min(_PROBED_EXAMPLES, self.count)
        return np.linspace(0, self.count - 1, size).astype(np.int64)


class Layouts:
    """The layouts that fit some arrays to the shapes that a model declares for them."""

    def __init__(
        self, declared: Mapping[str, DeclaredShape | None], arrays: Mapping[str, Array], target: str | None
    ) -> None:
        self.target = target
        self.sizes = {name: array.shape for name, array in arrays.items() if name in declared and array.ndim}
        self.declared: dict[str, DeclaredShape] = {}
        for name, sizes in self.sizes.items():
            shape = declared[name]
            self.declared[name] = (None,) * len(sizes) if shape is None else shape

    def usual_axes(self) -> dict[str, int]:
        """Return each array's first axis, or the one named like `batch`, whether or not that fits."""
        axes = {}
        for name in self.sizes:
            if self.declared[name] and not self._may_be_whole(name):
                named = self._named_batch(name)
                axes[name] = 0 if named is None else named
        return axes

    def fitting(self) -> list[Layout]:
        """Return the layouts under which all shapes agree, the likeliest first."""
        return list(islice(self._fitting(), _MOST_LAYOUTS))

    def is_usual(self, layout: Layout) -> bool:
        """Return whether examples lie only along first or dynamic axes, which needs no proof."""
        return all(axis == 0 or self._is_dynamic(name, axis) for name, axis in layout.axes.items())

    def is_named(self, layout: Layout) -> bool:
        return any(self._named_batch(name) == axis for name, axis in layout.axes.items())

    def _fitting(self) -> Iterator[Layout]:
        if not self.sizes or any(len(self.declared[name]) != len(self.sizes[name]) for name in self.sizes):
            return
        reference = self._reference()
        for axis in self._possible_axes(reference):
            count = self.sizes[reference][axis]
            if count == 0:
                continue
            choices = [self._matching_axes(name, reference, axis) for name in self.sizes]
            for chosen in product(*choices):
                axes = {name: axis for name, axis in zip(self.sizes, chosen, strict=True) if axis is not None}
                yield Layout(axes, count, self._fixed_batch(axes))

    def _reference(self) -> str:
        """Return an array that is sure to hold examples."""
        if self.target in self.sizes:
            return self.target
        for name in self.sizes:
            if not self._may_be_whole(name):
                return name
        return list(self.sizes)[-1]

    def _possible_axes(self, name: str) -> list[int]:
        """Return the axes that may hold an array's examples, dynamic ones first.

        Only the examples' axis may differ from a static size.
        """
        axes = range(len(self.sizes[name]))
        contradicting = [axis for axis in axes if self._contradicts_model(name, axis)]
        named = self._named_batch(name)
        if len(contradicting) > 1 or (contradicting and named is not None):
            return []
        if named is not None:
            return [named]
        if contradicting:
            return contradicting
        dynamic = [axis for axis in axes if self._is_dynamic(name, axis)]
        return dynamic + [axis for axis in axes if axis not in dynamic]

    def _matching_axes(self, name: str, reference: str, reference_axis: int) -> Sequence[int | None]:
        """Return the axes of one array that go with an axis of the reference. None stands for the whole array."""
        if name == reference:
            return [reference_axis]
        label, count = self.declared[reference][reference_axis], self.sizes[reference][reference_axis]
        declared_alike, others = [], []
        for axis in self._possible_axes(name):
            if self.sizes[name][axis] != count:
                continue
            if label is not None and self.declared[name][axis] == label:
                declared_alike.append(axis)
            elif self._is_dynamic(name, axis) or self._contradicts_model(name, axis):
                others.append(axis)
        axes = declared_alike + others
        if not axes and self._may_be_whole(name):
            return [None]
        return axes

    def _fixed_batch(self, axes: Mapping[str, int]) -> int | None:
        sizes = (self.declared[name][axis] for name, axis in axes.items())
        return next((size for size in sizes if isinstance(size, int)), None)

    def _named_batch(self, name: str) -> int | None:
        return next((axis for axis, size in enumerate(self.declared[name]) if "batch" in str(size).lower()), None)

    def _is_dynamic(self, name: str, axis: int) -> bool:
        return not isinstance(self.declared[name][axis], int)

    def _contradicts_model(self, name: str, axis: int) -> bool:
        """Return whether an array's size differs from a static one that the model declares."""
        return not self._is_dynamic(name, axis) and self.declared[name][axis] != self.sizes[name][axis]

    def _may_be_whole(self, name: str) -> bool:
        """Return whether an array may be a setting that each batch gets whole: an input that fits its static shape."""
        return name != self.target and tuple(self.declared[name]) == self.sizes[name]


class Independence(Enum):
    """Whether an example's output is independent of the others in its batch."""

    SHOWN = "shown"
    REFUTED = "refuted"
    UNKNOWN = "unknown"


def independence(
    layout: Layout, arrays: Mapping[str, Array], first: Array, output_axis: int, forward: Forward, leeway: float
) -> Independence:
    """Find out whether an example's output depends on the others in its batch.

    `first` is the output for the layout's sample. A second run has those examples in another order, with one of them
    left out and one repeated.
    """
    rows = layout.sample_rows()
    if len(rows) < 2:
        return Independence.UNKNOWN
    last = len(rows) - 1
    reordered = np.array([last, last, *range(last - 1)])
    second = forward(layout.take(arrays, rows[reordered]))
    if second is None or first.shape != second.shape or not np.isfinite(first).all():
        return Independence.UNKNOWN
    first, second = first.astype(np.float64), second.astype(np.float64)
    spread = np.ptp(first, axis=output_axis).max(initial=0)
    allowed = leeway * spread + 1e-5 * np.abs(first).max(initial=0)
    if np.abs(second - first.take(reordered, output_axis)).max(initial=0) <= allowed:
        return Independence.SHOWN
    again = forward(layout.take(arrays, rows))
    if again is None or not np.array_equal(again, first):  # The model is random, which would explain the difference.
        return Independence.UNKNOWN
    return Independence.REFUTED
