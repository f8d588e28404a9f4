"""Where a run starts: from the model's own weights, or from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.ir.model import all_values
from tracefold.options import PathLike, check, flag, listed
from tracefold.options.chosen import Options
from tracefold.options.declaration import NO_COMMAND
from tracefold.options.training import LoopOptions, TrainingOptions
from tracefold.passes.ties import TieOptions
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.training.checkpoint import Checkpoint
from tracefold.training.data.loading import TrainingData
from tracefold.training.step.optimizers import RESIDUAL
from tracefold.training.step.training_step import Step
from tracefold.training.tuning.lora import FIRST, SECOND

# These options are not among a checkpoint's settings, as the names of its state show what they chose.
_SELECTION_OPTIONS = ("trainable", "freeze", "lora_target")
_STEP_SIZE_OPTIONS = ("lr", "lr_decay")  # A resumed run may change them.
_CHOICES = ("shift_labels", "learn_padding", "legacy_run")  # It takes these from its checkpoint.


@dataclass
class StartingPoint:
    """A run's checkpoint file, and whether the run resumes from it."""

    path: Path | None  # of the checkpoint
    is_named: bool  # by the user
    resume: bool
    earlier: Checkpoint | None  # what lies at `path`

    @staticmethod
    def find(checkpoint: PathLike | None, output: PathLike | None, resume: bool) -> StartingPoint:
        """Locate and load the checkpoint. Refuse a run that would overwrite a named one."""
        path = None
        if checkpoint is not None:
            path = Path(checkpoint)
        elif output is not None:
            path = Path(f"{os.fspath(output).removesuffix('.onnx')}.checkpoint.npz")
        check(path is not None or not resume, "--resume needs --checkpoint")
        earlier = None
        if path is not None and path.exists():
            earlier = Checkpoint.load(path)  # Even without `resume`: no other kind of file may be overwritten.
        elif resume:
            cause = "does not exist, so there is nothing to resume"
            raise TracefoldError(cause, file=path, hint="Run without --resume.")
        if earlier is not None and checkpoint is not None and not resume:
            cause = f"holds {len(earlier.losses):,} steps of an earlier run"
            hint = "Add --resume to go on from there. To start over, delete it or name another --checkpoint."
            raise TracefoldError(cause, file=path, hint=hint)
        return StartingPoint(path, checkpoint is not None, resume, earlier)

    @property
    def may_overwrite(self) -> bool:
        return self.is_named or self.resume

    def with_choices(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return a run's flags, with the checkpoint's choices for those that the user left out."""
        if not self.resume or self.earlier is None:
            return dict(flags)
        if flags.get("lora") and not flags.get("lora_target"):  # Earlier releases gave factors to fewer weights.
            factors = [name for name in self.earlier.parameters or () if name.endswith((FIRST, SECOND))]
            flags = {**flags, "lora_target": sorted({name.rpartition(".")[0] for name in factors})}
        choices = self.earlier.choices
        if choices is None:  # Those releases copied every shared parameter by default, and none with --lora.
            shifts = self.earlier.settings.get("--shift-labels", False)
            choices = {"insert_constants": True, "shift_labels": shifts, "learn_padding": True, "legacy_run": True}
            if flags.get("lora"):
                flags = {**flags, "insert_constants": False}
        switched_off = {name for name in choices if flags.get(name) is False} - {"learn_padding"}  # its default
        given = switched_off | {name for name in choices if flags.get(name)}
        return {**flags, **{name: value for name, value in choices.items() if name not in given}}

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The options that `train` picked for the run that is resumed. None for a new run."""
        return (self.earlier.recipe or {}) if self.resume and self.earlier is not None else None

    @property
    def is_from_first_release(self) -> bool:
        """Whether it resumes a checkpoint of the first release, whose globs could choose other parameters."""
        return self.resume and self.earlier is not None and self.earlier.parameters is None

    def other_parameters(self, model: ModelFile, chosen: Collection[str]) -> list[str]:
        """Return the constants that the checkpoint trains, if those are not the `chosen` ones."""
        assert self.earlier is not None
        constants = {value.name for value in all_values(decode(model.lazy).graph)}
        held = [name for name in self.earlier.state if name in constants]
        if set(held) == constants.intersection(chosen):
            return []
        return held

    def checkpoint_for(
        self, step: Step, data: TrainingData, chosen: Options, recipe: dict[str, Any], model_digest: str
    ) -> Checkpoint:
        """Return the state and the progress that the loop starts from."""
        settings, options, ties = _settings(step, data, model_digest), chosen[LoopOptions], chosen[TieOptions]
        choices = {name: getattr(step.options, name) for name in _CHOICES}
        choices |= {"insert_constants": ties.insert_constants, "keep_tied": list(listed(ties.keep_tied))}
        state = {name: np.array(array, order="C") for name, array in step.arrays()}
        fresh = Checkpoint(settings, state, choices=choices, recipe=recipe)
        if not self.resume or self.earlier is None or self.path is None:
            return fresh
        if self.earlier.choices is None:
            residuals = {name: array for name, array in state.items() if name.endswith(RESIDUAL)}
            self.earlier.state = {**residuals, **self.earlier.state}
        defaults = _flags(TrainingOptions(shift_labels=False, learn_padding=True)) | {"--accumulate": 1}
        self.earlier.require_fit(fresh, defaults, self.path)
        taken, per_epoch = len(self.earlier.losses), data.steps_per_epoch
        if len(self.earlier.epochs) > options.epochs or (per_epoch and taken > options.epochs * per_epoch):
            raise TracefoldError(f"is {taken:,} steps in, past the end", file=self.path, hint="Raise --epochs.")
        epochs = [replace(each, steps=each.steps or each.epoch * (per_epoch or 0)) for each in self.earlier.epochs]
        return replace(self.earlier, settings=settings, epochs=epochs, choices=choices)


def _flags(options: TrainingOptions) -> dict[str, object]:
    names = [each.name for each in TrainingOptions.options() if each.commands != NO_COMMAND]
    return {flag(name): getattr(options, name) for name in names if name not in _SELECTION_OPTIONS + _STEP_SIZE_OPTIONS}


def _settings(step: Step, data: TrainingData, model_digest: str) -> dict[str, object]:
    """Return what a resumed run must have as it was."""
    settings = _flags(step.options)
    settings["--batch-size"] = data.batch_size
    settings["--accumulate"] = data.accumulate
    settings["model"] = model_digest
    settings["data set"] = data.training.digest()
    return settings
