"""Measures a model on labelled data, for `tracefold.evaluate`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.options.training import DataOptions, LoopOptions, TrainingOptions
from tracefold.pipeline import options_for
from tracefold.report.records import Evaluation
from tracefold.runtime import sandbox
from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelLike, read_model
from tracefold.training.data.classes import stored_names
from tracefold.training.data.given import GivenData
from tracefold.training.data.loading import TrainingData, load_data
from tracefold.training.data.sources import DataLike
from tracefold.training.data.task import Task, analysis
from tracefold.training.scoring import Score, loss_terms, mean_loss
from tracefold.training.step.logits import expose_logits, holds_probabilities
from tracefold.weights.blocks import Array

_log = logging.getLogger(__name__)
_MOST_LOSS = 700  # Its exponential is still a float.


def evaluate(model: ModelLike, data: DataLike, **options: Any) -> dict[str, Any]:
    """Return a model's loss on some data, and its accuracy or perplexity, as `tracefold evaluate --json` prints them.

    `data` is as for `train`. `options` are the command's flags, spelled as in Python.
    """
    return as_json(measure(model, data, options))


def as_json(evaluation: Evaluation) -> dict[str, Any]:
    return {key: value for key, value in asdict(evaluation).items() if value is not None}


def measure(
    model: ModelLike, data: DataLike, flags: Mapping[str, Any], progress: Callable[[str, int, int], None] | None = None
) -> Evaluation:
    """Run a model, as it is, on every example."""
    options, file = options_for("evaluate", flags, train=True), read_model(model)
    given, shapes, run = GivenData(data, None, options[DataOptions], flags), analysis(file), options[LoopOptions]
    options = options.fixing(**given.loss_options(Task.of(shapes, file, options[TrainingOptions])))
    task = Task.of(shapes, file, options[TrainingOptions])
    given.name_classes(task, file)
    loaded = load_data(given, task, run.batch_size)
    sandbox.shut_down()
    for note in loaded.notes:
        _log.warning("%s", note)
    score = _score(loaded, run, progress)
    if score.loss is None:
        cause = "has no loss on this data: an output is NaN or infinite, or no label counts"
        raise TracefoldError(cause, file=file.label, hint="Check the data, and that it is scaled as the model needs.")
    is_language_model, confusion = task.options.shift_labels, score.confusion
    names = given.names or stored_names(file)
    return Evaluation(
        source=file.label,
        examples=loaded.training.count,
        loss=score.loss,
        loss_function=task.options.loss,
        accuracy=None if is_language_model else score.accuracy,
        perplexity=math.exp(min(score.loss, _MOST_LOSS)) if is_language_model else None,
        classes=names if confusion is not None and len(names) == len(confusion) else None,
        confusion=None if confusion is None else confusion.round().astype(int).tolist(),
        notes=list(map(str, loaded.notes)),
    )


def _score(data: TrainingData, run: LoopOptions, progress: Callable[[str, int, int], None] | None) -> Score:
    task, label = data.task, data.task.model.label
    session = create_session(task.model.lazy, label, resolve_providers(run.provider), alone=True, threads=run.threads)

    def output_for(batch: Mapping[str, Array]) -> Array:
        with translated(label, "run it", "Check the data's shapes."):
            output: Array = session.run([task.output], task.model_feed(batch))[0]
        return output

    score, gives_probabilities = Score(task.options), _gives_probabilities(task, output_for(data.first_batch))
    for done, (batch, factor) in enumerate(data.shares(data.training)):
        if progress is not None:
            progress("Evaluating", done, data.steps_per_epoch or 0)
        output, target = output_for(batch.arrays), task.labels(batch.arrays)
        if gives_probabilities:
            output = _logits(output, task.options)
        terms = data.sample.count_in(batch.arrays) if target is None else loss_terms(task.options, target)
        score.add(mean_loss(task.options, output, target), terms, output, target, factor)
    return score


def _gives_probabilities(task: Task, sample: Array) -> bool:
    """Return whether the output comes from a Softmax or a Sigmoid, or from an op such as a forest that has its own."""
    model, options = decode(task.model.lazy, task.model.label), task.options
    model.graph.set_outputs([value for value in model.graph.outputs if value.name == task.output])
    if expose_logits(model, options.loss, options.class_axis) == "probabilities":
        return True
    is_classical = any(node.domain == "ai.onnx.ml" for node in model.graph)
    return holds_probabilities(sample, options) and (is_classical or not np.isin(sample, (0, 1)).all())


def _logits(probabilities: Array, options: TrainingOptions) -> Array:
    limits, p = np.finfo(probabilities.dtype), probabilities.astype(np.float64)
    logits: Array = np.log(np.maximum(p, limits.tiny))
    return logits - np.log(np.maximum(1 - p, limits.epsneg)) if options.loss == "bce" else logits
