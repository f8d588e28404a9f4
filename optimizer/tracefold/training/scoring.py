"""Losses and accuracies in numpy: what `evaluate` and validation report, and what a step's loss is checked against."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tracefold.options.training import TrainingOptions
from tracefold.training.target import IGNORED, labels_as_scored
from tracefold.weights.blocks import Array

_MOST_CONFUSED_CLASSES = 1000


def mean_loss(options: TrainingOptions, output: Array, target: Array | None, weights: Array | None = None) -> float:
    """Return the loss of an output, which for classes holds logits. `weights` are by class. NaN if no label counts."""
    with np.errstate(all="ignore"):
        if target is not None and options.loss == "cross-entropy":
            return _cross_entropy(options, output, target, weights)
        y = output.astype(np.float64)
        if target is not None:
            y = (y - target) ** 2 if options.loss == "mse" else np.logaddexp(0, y) - y * target
        return float(y.sum() / y.size)


def _cross_entropy(options: TrainingOptions, logits: Array, target: Array, weights: Array | None) -> float:
    labels = labels_as_scored(options, target)
    counted = labels != IGNORED
    rows = np.moveaxis(logits, options.class_axis, -1)[counted].astype(np.result_type(logits, np.float32), copy=False)
    rows -= rows.max(-1, keepdims=True)
    normalizers = np.log(np.exp(rows).sum(-1, np.float64))
    if options.soft_labels:
        shares = np.moveaxis(target, options.class_axis, -1)[counted]
        return float((shares * (normalizers[:, None] - rows)).sum() / len(rows))
    terms = normalizers - rows[np.arange(len(rows)), labels[counted]]
    factors = np.ones(len(terms)) if weights is None else weights[labels[counted]]
    return float((factors * terms).sum() / factors.sum())


def loss_terms(options: TrainingOptions, target: Array, weights: Array | None = None) -> float:
    """Return the number of terms that a loss is the mean of, or the sum of their classes' weights."""
    if options.loss != "cross-entropy":
        return target.size
    labels = labels_as_scored(options, target)
    counted = labels[labels != IGNORED]
    return counted.size if weights is None else float(weights[counted].sum(dtype=np.float64))


def balanced_weights(options: TrainingOptions, targets: Iterable[Array], classes: int) -> Array:
    """Return a weight for each class that is inverse to its share of the labels, as in scikit-learn."""
    counts = np.zeros(classes)
    for labels in (labels_as_scored(options, target) for target in targets):
        counts += np.bincount(labels[labels != IGNORED], minlength=classes)
    return np.where(counts, counts.sum() / np.maximum(np.count_nonzero(counts) * counts, 1), 1).astype(np.float32)


class Score:
    """The mean loss and the accuracy over some batches, and which classes were taken for which."""

    def __init__(self, options: TrainingOptions) -> None:
        self._options = options
        self._total = self._terms = self._correct = self._labels = 0.0
        self.confusion: Array | None = None  # [true class, predicted class], if there are few classes

    def add(self, loss: float, terms: float, logits: Array | None, target: Array | None, factor: float) -> None:
        """Count a batch `factor` times. Its `loss` is the mean of that many `terms`."""
        if terms:
            self._total, self._terms = self._total + factor * terms * loss, self._terms + factor * terms
        options = self._options
        if logits is None or target is None or options.loss not in ("cross-entropy", "bce"):
            return
        if options.loss == "bce":
            true, predicted, classes = (target > 0.5).astype(np.int64), (logits > 0).astype(np.int64), 2
        else:
            true, predicted = labels_as_scored(options, target), logits.argmax(options.class_axis)
            classes = logits.shape[options.class_axis]
        true, predicted = true[true != IGNORED], predicted[true != IGNORED]
        self._correct += factor * int((true == predicted).sum())
        self._labels += factor * true.size
        if classes <= _MOST_CONFUSED_CLASSES and not options.shift_labels:
            if self.confusion is None:
                self.confusion = np.zeros((classes, classes))
            np.add.at(self.confusion, (true, predicted), factor)

    @property
    def loss(self) -> float | None:
        return self._total / self._terms if self._terms > 1e-9 and math.isfinite(self._total) else None

    @property
    def accuracy(self) -> float | None:
        return round(self._correct) / round(self._labels) if round(self._labels) else None

    @property
    def guessing_accuracy(self) -> float | None:
        """The accuracy of always answering with the commonest class."""
        if self.confusion is None or not round(self._labels):
            return None
        return round(float(self.confusion.sum(1).max())) / round(self._labels)
