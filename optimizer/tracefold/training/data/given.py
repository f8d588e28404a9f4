"""A run's data as the user gave it, and the options that this data settles: the head's size and the loss."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

from tracefold.errors import TracefoldError
from tracefold.events import Note
from tracefold.options import check
from tracefold.options.training import DataOptions
from tracefold.storage.reader import ModelFile
from tracefold.training.data import classes
from tracefold.training.data.labels import holds_soft_labels
from tracefold.training.data.pictures import Pictures
from tracefold.training.data.preprocessing import METADATA_KEY
from tracefold.training.data.sources import Files, Source, files_of, open_source, shards_of
from tracefold.training.data.task import Task
from tracefold.training.data.texts import Texts
from tracefold.training.data.tidying import add_labels, is_text, target_name
from tracefold.training.target import repeats_tokens
from tracefold.weights.blocks import Array

SAMPLED_ROWS = 64  # of data that is read by rows


class GivenData:
    """The training and validation data. `flags` are the user's, and `names` become those of the classes."""

    def __init__(self, training: object, validation: object, options: DataOptions, flags: Mapping[str, Any]) -> None:
        self._flags, reads_labels = flags, not flags.get("shift_labels") and flags.get("loss") != "output"
        self.share: float | None = None  # of the training data that is held out
        self.validation: Source | None = None
        if isinstance(validation, Real):
            self.share = float(validation)
            check(0 < self.share < 1, f"--validation must be data, or a share between 0 and 1, not {validation}")
            check(not callable(training), "a share cannot be held out of a function", "Give the validation data.")
        self.training = open_source(training, "the data", options, reads_labels)
        if validation is not None and self.share is None:
            self.validation = open_source(validation, "the validation data", options, reads_labels)
        self.names: list[str] = []
        self.notes: list[Note] = []
        self.is_fitted = False  # to the model's sizes
        self._tools = [options.tokenizer, options.preprocessor]

    @property
    def files(self) -> list[object]:
        return [*files_of(self.training), *files_of(self.validation), *self._tools]

    @cached_property
    def first(self) -> tuple[dict[str, Array], str]:
        """The first shard or batch of arrays, and its label. It is read once, and kept until the data is loaded."""
        assert not isinstance(self.training, Files)
        shard = next(shards_of(self.training))
        return shard.read() if shard.columns is None else shard.rows(slice(SAMPLED_ROWS)), shard.label

    def _targets(self, model: ModelFile) -> Iterator[tuple[Array, str]]:
        assert not isinstance(self.training, Files)
        for shard in shards_of(self.training):
            if (target := _target_in(shard.read(), model)) is not None:
                yield target, shard.label

    def _text_labels(self, model: ModelFile) -> classes.Labels | None:
        """Return the labels, unless they are arrays of numbers."""
        if isinstance(self.training, Files):
            return self.training.labels
        first = _target_in(self.first[0], model)
        if first is None or not is_text(first):
            return None
        labels = classes.Labels()
        for target, place in self._targets(model):
            add_labels(labels, target, place)
        return labels

    def head_size(self, model: ModelFile) -> int:
        """Return the size for `--head auto`."""
        if labels := self._text_labels(model):
            return 1 if self._flags.get("loss") in ("mse", "bce") else classes.count_classes(labels)
        sizes = [] if labels is not None else [_width(target, self._flags) for target, _ in self._targets(model)]
        if not sizes:
            raise self._no_labels()
        return max(sizes)

    def _no_labels(self) -> TracefoldError:
        if isinstance(self.training, Files):
            hint = "Call it `label`, or name it with --label-column."
            return TracefoldError("has no column of labels", file=self.training.label, hint=hint)
        return TracefoldError("has no labels", file=self.first[1], hint="Save them as the array `target`.")

    def loss_options(self, task: Task) -> dict[str, Any]:
        """Return the options about the loss that the data settles. `task` has the user's alone."""
        options, shape, flags = task.options, task.output_shape, self._flags
        may_be_classes = flags.get("loss") in (None, "cross-entropy") and not options.soft_labels
        may_shift = may_be_classes and flags.get("shift_labels") is None
        has_words = may_shift and not options.head and shape is not None and len(shape) == 3 and task.tokens is not None
        if isinstance(self.training, Files):
            if isinstance(self.training, Texts) and not self.training.labels:
                is_shifted = options.shift_labels or (has_words and self.training.highest_token < (task.classes or 1e9))
                if not is_shifted and task.target is not None:
                    raise self._no_labels()
                return {"shift_labels": bool(is_shifted)}
            return {"shift_labels": False} | _for_classes(may_be_classes and task.classes != 1)
        arrays, target = self.first[0], _target_in(self.first[0], task.model)
        if target is None:
            is_language_model = has_words and task.classes in (None, task.tables.get(str(task.tokens)))
            return {"shift_labels": bool(options.shift_labels or is_language_model)}
        if options.shift_labels or (may_shift and repeats_tokens(arrays, target)):
            return {"shift_labels": True}
        is_column = target.shape[1:] == (1,) and len(shape or ()) == 2 and task.classes != 1
        if (
            options.has_class_indices
            and not is_column
            and holds_soft_labels(target, None if shape is None else len(shape))
        ):
            return {"shift_labels": False, "soft_labels": True}
        are_indices = target.dtype.kind in "iub" and (is_column or target.ndim == len(shape or ()) - 1)
        return {"shift_labels": False} | _for_classes(
            may_be_classes and task.classes != 1 and (are_indices or is_text(target))
        )

    def name_classes(self, task: Task, source: ModelFile) -> None:
        """Settle the names of the classes. `source` is the model before its edits."""
        labels, options = self._text_labels(task.model), task.options
        if not labels or options.loss not in ("cross-entropy", "bce"):
            return
        if isinstance(self.training, Files) and len(task.output_shape or ()) > 2:
            hint = "Train with --head auto --pool mean or, to predict the text itself, pass --shift-labels."
            cause = f"has one label for each example, and the model's output {task.output!r} has positions"
            raise TracefoldError(cause, file=self.training.label, hint=hint)
        stored, count = classes.stored_names(source), 2 if options.loss == "bce" else task.classes
        self.names = classes.class_names(labels, stored, count, is_new=bool(options.head))
        if self.names and self.names != stored:
            self.notes += classes.doubtful_labels(labels)
            self.notes += [] if options.head else [classes.ClassesInSortedOrder(self.names)]

    def metadata(self) -> dict[str, str]:
        """Return what the tuned model should remember of the data."""
        entries = {classes.CLASS_NAMES: classes.as_metadata(self.names)} if self.names else {}
        if isinstance(self.training, Pictures) and self.training.preprocessor is not None:
            entries[METADATA_KEY] = self.training.preprocessor.as_metadata
        return entries


def _for_classes(has_classes: bool) -> dict[str, Any]:
    return {"loss": "cross-entropy"} if has_classes else {}


def _target_in(arrays: Mapping[str, Array], model: ModelFile) -> Array | None:
    name = target_name(arrays, [info.name for info in model.lazy.proto.graph.input])
    return None if name is None else arrays[name]


def _width(target: Array, flags: Mapping[str, Any]) -> int:
    """Return how many outputs a head needs for a target of numbers."""
    is_one_hot = target.ndim == 2 and target.shape[1] > 1 and bool((target.sum(1) == 1).all() and target.min() == 0)
    if is_one_hot or flags.get("loss") in ("mse", "bce") or (target != target.round()).any():
        return int(target.shape[-1]) if target.ndim > 1 else 1
    return int(target.max(initial=1)) + 1
