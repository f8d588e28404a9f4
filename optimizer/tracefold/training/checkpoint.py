"""A training run's progress and state, as one `.npz` file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError, writing
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.staging import Staging
from tracefold.training.records import Epoch
from tracefold.weights.blocks import Array

VERSION = 1
_RECORD, _LOSSES = "tracefold.checkpoint", "tracefold.losses"


@dataclass
class Checkpoint:
    settings: dict[str, Any]  # all that decides the course of the run
    state: Mapping[str, Array]
    losses: list[float] = field(default_factory=list)  # one for each step taken
    epochs: list[Epoch] = field(default_factory=list)
    parameters: list[str] | None = None  # None in the first release, whose globs could choose other parameters

    def save(self, path: Path) -> None:
        record = json.dumps(
            {
                "version": VERSION,
                "settings": self.settings,
                "epochs": list(map(vars, self.epochs)),
                "parameters": self.parameters,
            }
        )
        with Staging() as staging, writing(path):
            write_arrays(staging.path(path), {**self.state, _LOSSES: np.array(self.losses), _RECORD: np.array(record)})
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
            return Checkpoint(dict(record["settings"]), state, losses, epochs, record.get("parameters"))
        except (KeyError, ValueError, TypeError) as error:
            raise TracefoldError("is not a tracefold checkpoint", file=path, hint="Name another file.") from error

    def require_fit(self, fresh: Checkpoint, path: Path) -> None:
        """Refuse to resume from this checkpoint if it is of another run than the one that starts at `fresh`."""
        hint = "Resume with the same model, data and flags, or start again without --resume."
        for key, value in fresh.settings.items():
            old = self.settings.get(key)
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
