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
        hint = "Resume with the same model, data and flags, or start again without --resume."
        for key, value in fresh.settings.items():
            if (old := self.settings.get(key)) != value:
                change = f"another {key}" if key in ("model", "data set") else f"{key} {old}, not {value}"
                raise TracefoldError(f"was made with {change}", file=path, hint=hint)
        layouts = [{name: (a.dtype, a.shape) for name, a in side.state.items()} for side in (self, fresh)]
        if layouts[0] != layouts[1]:
            raise TracefoldError("holds other parameters than this run trains", file=path, hint=hint)
