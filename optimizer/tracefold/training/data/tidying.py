"""Brings arrays as people save them into the form that a task has: the target's name and shape, and no others."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tracefold.events import Note
from tracefold.storage.arrays import UNNAMED
from tracefold.training.data.classes import Labels
from tracefold.training.data.task import Task
from tracefold.training.step.padding import MASK_NAME
from tracefold.training.target import TARGET_NAMES
from tracefold.weights.blocks import Array

_LEAST_PADDED_SHARE = 0.2


class ArraysIgnored(Note):
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"the model does not take {', '.join(map(repr, self.names))}, which is ignored"


class PaddingNotMasked(Note):
    tokens: str
    mask: str
    template = "{tokens!r} looks padded, and there is no {mask!r}, so the padding counts as text. Save the mask too"


def target_name(names: Collection[str], inputs: Collection[str]) -> str | None:
    """Return the name under which some arrays have their target. `inputs` are the model's own."""
    others = {str(name).lower(): name for name in names if name not in inputs}
    return next((others[wanted] for wanted in TARGET_NAMES if wanted in others), None)


def is_text(array: Array) -> bool:
    return array.dtype.kind in "USO"


def add_labels(labels: Labels, target: Array, place: str) -> Labels:
    for value in target.flat:
        labels.append(value.decode(errors="replace") if isinstance(value, bytes) else str(value), place)
    return labels


def tidied(given: Mapping[str, Array], label: str, task: Task, names: Sequence[str]) -> dict[str, Array]:
    """Return arrays with the target under its name, as numbers, and without those that the task has no use for."""
    arrays, target = dict(given), task.target
    if target is not None and target not in arrays:
        if other := target_name(arrays, task.inputs):
            arrays[target] = arrays.pop(other)
        elif task.options.shift_labels and task.tokens in arrays:
            arrays[target] = arrays[task.tokens]
    if target in arrays:
        if names and is_text(arrays[target]):
            indices = add_labels(Labels(), arrays[target], label).targets(names, len(names))
            arrays[target] = indices.reshape(arrays[target].shape)
        arrays[target] = _shaped(arrays[target], task)
    missing = {*task.required, *filter(None, [target])}.difference(arrays, task.can_make(arrays))
    if missing or UNNAMED in arrays:  # Another array may be meant for it, which the error will say.
        return arrays
    return {name: array for name, array in arrays.items() if name in task.inputs}


def _shaped(target: Array, task: Task) -> Array:
    """Return one label for each example as a vector or as a column, whichever the loss takes."""
    if len(task.output_shape or ()) != 2:
        return target
    if task.options.has_class_indices:
        return target[:, 0] if target.shape[1:] == (1,) else target
    return target[:, None] if target.ndim == 1 and task.classes == 1 else target


def tidying_notes(given: Mapping[str, Array], tidy: Mapping[str, Array], task: Task) -> Iterator[Note]:
    renamed = None if task.target in given else target_name(given, task.inputs)
    if ignored := tuple(name for name in given if name not in (*tidy, renamed, UNNAMED)):
        yield ArraysIgnored(ignored)
    for mask in filter(MASK_NAME.fullmatch, task.can_make(tidy)):
        ends = tidy[str(task.tokens)][:, -2:]
        _, counts = np.unique(ends[ends[:, 0] == ends[:, -1], 0], return_counts=True)
        if ends.shape[1] == 2 and counts.max(initial=0) > max(_LEAST_PADDED_SHARE * len(ends), 2):
            yield PaddingNotMasked(str(task.tokens), mask)
