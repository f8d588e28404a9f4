"""A training run's progress and state, as one `.npz` file."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracefold.errors import TracefoldError, writing
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.privacy import Access
from tracefold.storage.staging import Staging
from tracefold.training.records import Epoch
from tracefold.weights.blocks import Array

# Version 1 has no best epoch, and its epochs have no accuracy and no count of steps. Version 2 has no choices
# and no recipe.
VERSION = 3
_RECORD, _LOSSES = "tracefold.checkpoint", "tracefold.losses"
_BEST = "tracefold.best/"


class Best(NamedTuple):
    """The epoch with the lowest validation loss so far, and its weights."""

    epoch: int
    weights: Mapping[str, Array]  # none for epoch 0, whose weights are in the model


@dataclass
class Checkpoint:
    """All that is needed to resume a run: its settings, its state and its progress."""

    settings: dict[str, Any]  # what a resumed run must have as it was
    state: Mapping[str, Array]
    losses: list[float] = field(default_factory=list)  # one for each step taken
    epochs: list[Epoch] = field(default_factory=list)
    parameters: list[str] | None = None  # None in the first release, whose globs could choose other parameters
    best: Best | None = None
    untuned: Epoch | None = None  # epoch 0
    choices: dict[str, Any] | None = None  # the options that a resumed run takes over
    recipe: dict[str, Any] | None = None  # those that `train` picked

    def save(self, path: Path, limits: Iterable[Access] = ()) -> None:
        record = json.dumps(
            {
                "version": VERSION,
                "settings": self.settings,
                "epochs": list(map(vars, self.epochs)),
                "parameters": self.parameters,
                "best_epoch": self.best.epoch if self.best else None,
                "untuned": vars(self.untuned) if self.untuned else None,
                "choices": self.choices,
                "recipe": self.recipe,
            }
        )
        arrays = {**self.state, _LOSSES: np.array(self.losses), _RECORD: np.array(record)}
        if self.best is not None:
            arrays |= {_BEST + name: array for name, array in self.best.weights.items()}
        with Staging(limits) as staging, writing(path):
            write_arrays(staging.path(path), arrays)
            staging.commit([path], durable=True)

    @staticmethod
    def load(path: Path) -> Checkpoint:
        state = read_arrays(path)
        try:
            record = json.loads(state.pop(_RECORD).item())
            if record["version"] > VERSION:
                raise TracefoldError("is a checkpoint from a newer tracefold", file=path, hint="Upgrade tracefold.")
            losses = state.pop(_LOSSES).tolist()
            epochs = [Epoch(**entry) for entry in record["epochs"]]
            kept = {name.removeprefix(_BEST): state.pop(name) for name in list(state) if name.startswith(_BEST)}
            best = None if record.get("best_epoch") is None else Best(record["best_epoch"], kept)
            untuned = Epoch(**record["untuned"]) if record.get("untuned") else None
            settings, parameters, choices = dict(record["settings"]), record.get("parameters"), record.get("choices")
            return Checkpoint(settings, state, losses, epochs, parameters, best, untuned, choices, record.get("recipe"))
        except (KeyError, ValueError, TypeError) as error:
            raise TracefoldError("is not a tracefold checkpoint", file=path, hint="Name another file.") from error

    def require_fit(self, fresh: Checkpoint, defaults: Mapping[str, object], path: Path) -> None:
        """Refuse to resume from this checkpoint if it is of another run than the one that starts at `fresh`.

        A setting that the checkpoint lacks is newer than it, and had its default.
        """
        hint = "Resume with the same model, data and flags, or start again without --resume."
        for key, value in fresh.settings.items():
            old = self.settings.get(key, defaults.get(key))
            if old != value:
                raise TracefoldError(f"was made with {_difference(key, old, value)}", file=path, hint=hint)
        if self._state_types() != fresh._state_types():
            raise TracefoldError("holds other parameters than this run trains", file=path, hint=hint)

    def _state_types(self) -> dict[str, object]:
        return {name: (array.dtype, array.shape) for name, array in self.state.items()}


def _difference(setting: str, old: object, new: object) -> str:
    if setting in ("model", "data set"):  # Their values are digests.
        return f"another {setting}"
    return f"{setting} {old}, not {new}"
