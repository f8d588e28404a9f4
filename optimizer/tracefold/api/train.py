"""`tracefold.train`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import Any

import onnx

from tracefold.api.training_run import TrainingRun, TrainOutcome
from tracefold.options import LoopOptions, PathLike, Patterns, Schedule, TrainingOptions
from tracefold.report.records import TrainReport, as_json
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelLike
from tracefold.training.data.sources import DataLike
from tracefold.training.loop import OnStep
from tracefold.training.resuming import StartingPoint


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
    epochs: int = 1,
    batch_size: int | None = None,
    seed: int = 0,
    lr: float | Callable[[int], float] | None = None,
    schedule: Schedule = "constant",
    warmup: int = 0,
    validation: DataLike | None = None,
    keep_best: bool = False,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    promote: bool = True,
    keep_tied: Patterns = (),
    insert_constants: bool | None = None,
    keep_metadata: bool = False,
    threads: int | None = None,
    provider: str | None = None,
    verify: bool = True,
    report: PathLike | None = None,
    on_step: OnStep | None = None,
    **training: Any,
) -> TrainResult:
    """Fine-tune a model on arrays named after its inputs, and `target`.

    `data` is a file, a folder, a mapping, a list of those, or a function that returns an epoch's batches. `training`
    takes the other flags of `tracefold train`, spelled as in Python: `loss`, `head`, `lora` and so on. `lr` may be a
    function of the step, counted from 0. `on_step(done, total, loss)` is called after each step, and ends the run
    cleanly by raising `StopIteration`. An interrupt or an error saves a checkpoint.
    """
    loop = LoopOptions(
        epochs=epochs,
        batch_size=batch_size,
        promote=promote,
        schedule=schedule,
        warmup=warmup,
        lr_function=lr if callable(lr) else None,
        keep_best=keep_best,
        patience=patience,
        threads=threads,
        provider=provider,
    )
    TrainingOptions(**training)  # This refuses the keywords that only `optimize` takes.
    flags = {"seed": seed, "lr": None if callable(lr) else lr, "verify": bool(verify), **training}
    flags |= {"keep_tied": keep_tied, "insert_constants": insert_constants, "keep_metadata": keep_metadata}
    run = TrainingRun(flags, loop, data, validation, StartingPoint.find(checkpoint, output, resume))
    return TrainResult(*run.train(model, output, report, on_step))


def train_with_flags(model: ModelLike, on_step: OnStep, flags: dict[str, Any]) -> TrainOutcome:
    """Do what `train` does, and return the report as a typed record. The command calls this."""
    loop = LoopOptions(**{each.name: flags.pop(each.name) for each in fields(LoopOptions) if each.name in flags})
    data, validation, output, report = (flags.pop(name) for name in ("data", "validation", "output", "report"))
    checkpoint, resume = flags.pop("checkpoint"), flags.pop("resume")
    run = TrainingRun(flags, loop, data, validation or None, StartingPoint.find(checkpoint, output, resume))
    return run.train(model, output, report, on_step)
