"""Turns labels, as people write them, into the numbers that a loss takes, and keeps the names of the classes."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from tracefold.errors import TracefoldError, counted, some, suggest
from tracefold.events import Note
from tracefold.storage.contents import metadata
from tracefold.storage.reader import ModelFile
from tracefold.weights.blocks import Array

CLASS_NAMES = "id2label"  # in a model's metadata
_LEAST_USUAL_CLASS = 20  # Where classes are smaller on average, one of a single example is no surprise.


class ClassesInSortedOrder(Note):
    names: list[str]
    template = "the model does not name its classes, so they are taken in sorted order: {names}"


class SimilarLabels(Note):
    first: str
    second: str
    place: str
    template = "{first!r} and {second!r} ({place}) are two classes. If they are one, spell them alike"


class OddLabel(Note):
    label: str
    place: str
    reason: str
    template = "the label {label!r} ({place}) is a class of its own, though {reason}. If it is a slip, correct it"


class Labels:
    """The label of each example as text, and where each distinct one first stands."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}
        self._codes: dict[str, int] = {}
        self._of_examples = array("I")

    def __len__(self) -> int:
        return len(self._of_examples)

    def append(self, text: str, place: str) -> None:
        text = unicodedata.normalize("NFC", text).strip()
        if re.fullmatch(r"-?\d+\.0*", text):  # as pandas writes the integers of a column that once had a gap
            text = text.partition(".")[0]
        elif text.lower() in ("true", "false"):  # Each format spells them in its own way.
            text = text.lower()
        self.places.setdefault(text, place)
        self._of_examples.append(self._codes.setdefault(text, len(self._codes)))

    def counts(self) -> dict[str, int]:
        return dict(zip(self.places, np.bincount(self._of_examples).tolist(), strict=True))

    def targets(self, names: Sequence[str], classes: float | None) -> Array:
        """Return each example's index among `names` or, without names, its number.

        With `classes`, that number must be an index below it.
        """
        indices = {name.casefold(): index for index, name in enumerate(names)} | {n: i for i, n in enumerate(names)}
        are_indices = not any(map(_is_number, names))  # A number then stands for the class with that index.
        values = []
        for text, place in self.places.items():
            value: float | None = indices.get(text, indices.get(text.casefold()))
            if value is None and names and not (are_indices and _is_index(text, len(names))):
                cause = f"the label {text!r} is none of the model's {len(names):,} classes"
                raise TracefoldError(cause, file=place, hint=suggest(text, names))
            values.append(_number(text, classes, place) if value is None else value)
        return np.array(values, np.float64 if classes is None else np.int64).take(np.asarray(self._of_examples))


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", text, re.IGNORECASE))


def _is_integer(text: str) -> bool:
    return _is_number(text) and float(text).is_integer()


def _is_index(text: str, classes: float) -> bool:
    return _is_integer(text) and 0 <= float(text) < classes


def _number(text: str, classes: float | None, place: str) -> float:
    if not _is_number(text):
        hint = "Write numbers with a decimal point. For classes, pass --head auto."
        raise TracefoldError(f"the label {text!r} is not a number", file=place, hint=hint)
    if classes is not None and not _is_index(text, classes):
        hint = "Pass --head auto for a class for each label, or --head 1 to predict a number."
        raise TracefoldError(f"the label {text} is no index of the model's classes", file=place, hint=hint)
    return float(text)


def count_classes(labels: Labels) -> int:
    """Return the number of classes, for `--head auto`."""
    are_numbers = all(map(_is_number, labels.places))
    for text, place in labels.places.items():
        if are_numbers and not _is_integer(text):
            hint = "To predict a number, pass --head 1."
            raise TracefoldError(f"the label {text} is no class", file=place, hint=hint)
        if len(labels.places) == 1:
            raise TracefoldError(f"every label is {text!r}", file=place, hint="Give examples of two classes or more.")
    return len(labels.places)


def class_names(labels: Labels, stored: Sequence[str], classes: int | None, is_new: bool) -> list[str]:
    """Return the classes' names in order, or none if the labels are indices.

    `stored` are the names that the model has, and `is_new` says that it gets a new head of that many `classes`.
    """
    found = labels.places
    if stored and len(stored) == (classes or len(stored)) and (not is_new or found.keys() <= set(stored)):
        return list(stored)
    if all(map(_is_number, found)):
        are_names = all(map(_is_integer, found)) and len(found) == classes
        if all(_is_index(text, classes or math.inf) for text in found) or not are_names:
            return []
        return sorted(found, key=float)
    if classes is not None and (len(found) > classes or (len(found) < classes and not is_new)):
        last = list(found)[min(classes, len(found) - 1)]
        cause = f"the data has {counted(len(found), 'label')} ({some(list(found), 8)}), and the model {classes} classes"
        raise TracefoldError(cause, file=found[last], hint="Correct the labels, or train with --head auto.")
    return sorted(found)


def doubtful_labels(labels: Labels) -> Iterator[Note]:
    """Yield a warning for each class that looks like a slip, such as `Yes` beside `yes`, or `n/a` among numbers."""
    seen: dict[str, str] = {}
    counts, words = labels.counts(), [text for text in labels.places if not _is_number(text)]
    for text, place in labels.places.items():
        first = seen.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if first != text:
            yield SimilarLabels(first, text, place)
        elif words == [text] and len(counts) > 2:
            yield OddLabel(text, place, "the others are numbers")
        elif counts[text] == 1 and len(labels) >= _LEAST_USUAL_CLASS * len(counts):
            yield OddLabel(text, place, "it stands only once")


def stored_names(model: ModelFile) -> list[str]:
    """Return the names that a model has for its classes, if any."""
    try:
        names = json.loads(metadata(model.lazy).get(CLASS_NAMES, "{}"))
        return [str(names[str(index)]) for index in range(len(names))]
    except (ValueError, TypeError, KeyError) as error:
        cause = f"its metadata {CLASS_NAMES!r} is not a JSON object with a name for each index from 0"
        raise TracefoldError(cause, file=model.label, hint="Correct or remove that entry.") from error


def as_metadata(names: Sequence[str]) -> str:
    return json.dumps(dict(enumerate(names)), ensure_ascii=False)
