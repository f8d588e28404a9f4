"""Fine-tunes a model, for `tracefold.train`."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import onnx

from tracefold.api.training_run import TrainingRun
from tracefold.options import PathLike
from tracefold.report.records import TrainReport
from tracefold.report.render import as_json
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelLike
from tracefold.training.data.sources import DataLike
from tracefold.training.loop import OnStep


class TrainResult:
    """A tuned model, and a report with the losses."""

    def __init__(self, tuned: LazyProto, report: TrainReport) -> None:
        self._tuned = tuned
        self.report: dict[str, Any] = as_json(report)

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._tuned.to_proto()


def train(
    model: ModelLike,
    data: DataLike,
    output: PathLike | None = None,
    *,
    validation: DataLike | float | None = None,
    report: PathLike | None = None,
    on_step: OnStep | None = None,
    **options: Any,
) -> TrainResult:
    """Fine-tune a model on a table of texts, a folder of pictures, or arrays named after its inputs and `target`.

    `data` is a file, a folder, a mapping, a list of those, or a function that returns an epoch's batches. So is
    `validation`, unless it is the share to hold out. `options` are the flags of `tracefold train`, spelled as in
    Python: `epochs`, `head`, `tokenizer` and so on. `lr` may be a function of the step, counted from 0.
    `on_step(done, total, loss)` is called after each step, and ends the run cleanly by raising `StopIteration`. An
    interrupt or an error saves a checkpoint.
    """
    return TrainResult(*TrainingRun(options, data, validation, output).train(model, report, on_step))
