"""Training data: checked against what the model takes and gives before it is trained on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import NoReturn

import numpy as np
import onnx
import xxhash

from tracefold.errors import TracefoldError
from tracefold.events import Note
from tracefold.runtime.feeds import conform
from tracefold.shapes.fallback import read_type
from tracefold.training.data.batch_axis import Forward, Independence, Layout, Layouts, independence
from tracefold.training.data.labels import advice_on_shape, wrong_label
from tracefold.training.data.task import Task
from tracefold.training.target import labels_as_scored, target_shape
from tracefold.weights.blocks import Array

_NAME_THE_AXIS = "If that is the wrong axis, export the model with the right one named `batch`."


class AxisInDoubt(Note):
    array: str
    axis: int
    template = "examples are taken along axis {axis} of {array!r}. " + _NAME_THE_AXIS


class ExamplesMix(AxisInDoubt):
    template = (
        "examples are taken along axis {axis} of {array!r}, but the model mixes what lies along it, so shuffling "
        "changes its outputs. " + _NAME_THE_AXIS
    )


class OneRowForAll(Note):
    array: str
    examples: int
    template = "{array!r} has one row, which all {examples:,} examples get"


class Dataset:
    """Arrays of examples that have been checked against a task. `notes` has what the user should look at.

    Nothing is reshaped or repeated to make it fit.
    """

    lengths = None  # Its examples are padded already.

    def __init__(
        self, given: Mapping[str, Array], label: str, task: Task, forward: Forward, like: Dataset | None = None
    ) -> None:
        """Check the arrays. `forward` runs the model. Later shards and validation data lie `like` the first."""
        self.label = label
        self.notes: list[Note] = []
        self._task, self._forward = task, forward
        self._sample_outputs: dict[tuple[tuple[str, int], ...], Array | None] = {}
        self._target, self._infos = task.target, task.inputs
        declared = {name: read_type(info.type).shape for name, info in self._infos.items()}
        self._layouts = Layouts(declared, given, self._target)
        with self._advising(given):
            candidates = self._candidate_layouts(given, like)
            self.arrays = self._conform(given, candidates[0].axes)
        self._check_indices()
        self._check_labels(task.classes)
        self.layout: Layout = candidates[0]
        if like is None:
            self.layout = self._choose_layout(candidates)
        self._check_target()
        self._check_whole_arrays()

    @property
    def count(self) -> int:
        return self.layout.count

    @property
    def fixed_batch(self) -> int | None:
        return self.layout.fixed_batch

    def digest(self) -> str:
        state = xxhash.xxh3_128()
        for name, array in sorted(self.arrays.items()):
            state.update(f"{name}{array.shape}".encode())
            if array.dtype == object:  # Its bytes would be the addresses of its strings.
                array = array.astype(str)
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return state.hexdigest()

    def classes(self) -> Array:
        """Return each example's class, or zeros if its target is not one class."""
        options, target = self._task.options, self.arrays.get(self._target or "")
        if target is not None and options.loss in ("cross-entropy", "bce"):
            labels = labels_as_scored(options, target)
            if labels.size == self.count:
                return labels.reshape(-1).round().astype(np.int32)
        return np.zeros(self.count, np.int32)

    def take(self, rows: Array) -> dict[str, Array]:
        return self.layout.take(self.arrays, rows)

    def shortened(self, most: int) -> Dataset:
        """Return a copy with only the first examples."""
        short, count = copy(self), min(most, self.count)
        short.arrays, short.layout = self.take(np.arange(count)), replace(self.layout, count=count)
        return short

    def count_in(self, batch: Mapping[str, Array]) -> int:
        name, axis = self.layout.first_axis
        return int(batch[name].shape[axis])

    @contextmanager
    def _advising(self, given: Mapping[str, Array]) -> Iterator[None]:
        """Put the flag that would make the target fit into an error about its shape."""
        try:
            yield
        except TracefoldError as error:
            output, target = self._task.output_shape, given.get(self._target or "")
            if target is not None and output and error.cause.startswith(f"{self._target!r} has the shape"):
                error.hint = advice_on_shape(self._task.options, target, output) or error.hint
            raise

    def _error(self, cause: str, hint: str) -> TracefoldError:
        return TracefoldError(cause, file=self.label, hint=hint)

    def _candidate_layouts(self, given: Mapping[str, Array], like: Dataset | None) -> list[Layout]:
        """Return the layouts that fit the arrays' shapes, the likeliest first. It is an error if there is none."""
        candidates, expected_axes = self._layouts.fitting(), self._layouts.usual_axes()
        if like is not None:
            expected_axes = like.layout.axes
            candidates = [layout for layout in candidates if layout.axes == expected_axes]
        if not candidates:
            self._refuse_shapes(given, expected_axes)
        return candidates

    def _conform(self, given: Mapping[str, Array], axes: Mapping[str, int]) -> dict[str, Array]:
        """Check names, types, and shapes apart from the number of examples."""
        made = self._task.can_make(given)
        needed = [name for name in (*self._task.required, self._target) if name is not None and name not in made]
        accepted = [_with_any_count(info, axes.get(name)) for name, info in self._infos.items()]
        return conform(given, accepted, needed, self.label)

    def _refuse_shapes(self, given: Mapping[str, Array], axes: Mapping[str, int]) -> NoReturn:
        """Say why the arrays do not fit if their examples lie along `axes`."""
        arrays = self._conform(given, axes)
        counts = {name: arrays[name].shape[axis] for name, axis in axes.items() if name in arrays}
        first = next(iter(counts), "")
        others = [name for name in counts if counts[name] != counts[first]]
        if others:
            cause = f"{others[0]!r} has {counts[others[0]]:,} examples, and {first!r} has {counts[first]:,}"
            raise self._error(cause, "Match them.")
        if not counts.get(first):
            raise self._error("has no examples", "Put them along the first axis of each array.")
        raise self._error("its arrays hold their examples along other axes than the model's", _NAME_THE_AXIS)

    def _choose_layout(self, candidates: list[Layout]) -> Layout:
        """Take the first layout under which examples are shown not to mix, or else the likeliest that may be right."""
        possible, mixing = [], []
        for layout in candidates:
            outcome = self._independence(layout)
            if outcome is Independence.SHOWN:
                return layout
            if outcome is Independence.REFUTED:
                mixing.append(layout)
            elif outcome is Independence.UNKNOWN:
                possible.append(layout)
        possible = list(filter(self._layouts.is_usual, possible))
        mixing = list(filter(self._layouts.is_usual, mixing))
        if possible:
            if len(possible) > 1 and not self._layouts.is_named(possible[0]):
                self.notes.append(AxisInDoubt(*possible[0].first_axis))
            return possible[0]
        if mixing:
            self.notes.append(ExamplesMix(*mixing[0].first_axis))
            return mixing[0]
        if not self._layouts.is_usual(candidates[0]):
            self._refuse_shapes(self.arrays, self._layouts.usual_axes())
        return candidates[0]  # Its target does not fit the output, which the next check explains.

    def _independence(self, layout: Layout) -> Independence | None:
        """Return whether examples are independent under a layout, or None if the target does not fit the output."""
        if self._target not in layout.axes:
            return Independence.UNKNOWN
        output = self._sample_output(layout)
        if output is None:
            return Independence.UNKNOWN
        target = layout.take(self.arrays, layout.sample_rows())[self._target]
        if target.shape != target_shape(self._task.options, output.shape):
            return None
        return independence(layout, self.arrays, output, layout.axes[self._target], self._forward, self._task.leeway)

    def _sample_output(self, layout: Layout) -> Array | None:
        key = tuple(layout.axes.items())
        if key not in self._sample_outputs:
            self._sample_outputs[key] = self._forward(layout.take(self.arrays, layout.sample_rows()))
        return self._sample_outputs[key]

    def _check_target(self) -> None:
        """Compare the target with what the model really gives, as its declared sizes may be dynamic or wrong."""
        rows = self.layout.sample_rows()
        batch = self.layout.take(self.arrays, rows)
        if self._target is None:
            return
        output = self._sample_output(self.layout)
        if output is None:
            return
        wanted, given = target_shape(self._task.options, output.shape), batch[self._target].shape
        if given != wanted:
            cause = (
                f"for {len(rows)} examples {self._target!r} has the shape {list(given)}, "
                f"and the model's output {self._task.output!r} of shape {list(output.shape)} needs {list(wanted)}"
            )
            advice = advice_on_shape(self._task.options, self.arrays[self._target], output.shape)
            raise self._error(cause, advice or "Give one target for each position of the output.")
        if output.ndim:
            self._check_labels(output.shape[self._task.options.class_axis])

    def _check_whole_arrays(self) -> None:
        """Refuse an array that has rows for only one batch, since every batch would get the same ones."""
        for name, array in self.arrays.items():
            is_one_batch = name not in self.layout.axes and array.shape[:1] == (self.fixed_batch,)
            if not is_one_batch or array.size == 1 or self.count == self.fixed_batch:
                continue
            if self.fixed_batch == 1:
                self.notes.append(OneRowForAll(name, self.count))
            else:
                cause = f"{name!r} has {len(array):,} rows, as one batch does, and there are {self.count:,} examples"
                raise self._error(cause, "Give it a row for each example.")

    def _check_indices(self) -> None:
        for name, limit in self._task.tables.items():
            array = self.arrays.get(name)
            if array is None or array.dtype.kind not in "iu":
                continue
            outside = array[(array >= limit) | (array.astype(np.int64, copy=False) < -limit)]
            if outside.size:
                cause = f"{name!r} holds {outside[0]}, and indexes a table of {limit:,} rows"
                raise self._error(cause, "Use the model's own vocabulary.")

    def _check_labels(self, classes: int | None) -> None:
        if self._target and (problem := wrong_label(self._task.options, self.arrays[self._target], classes)):
            cause, hint = problem
            raise self._error(f"{self._target!r} {cause}", hint)


def _with_any_count(info: onnx.ValueInfoProto, axis: int | None) -> onnx.ValueInfoProto:
    """Return a copy of an input's declaration in which the examples' axis is dynamic."""
    result = onnx.ValueInfoProto()
    result.CopyFrom(info)
    if axis is not None and result.type.HasField("tensor_type") and result.type.tensor_type.shape.dim:
        dim = result.type.tensor_type.shape.dim[axis]
        if not dim.dim_param:
            dim.dim_param = "examples"
    return result
