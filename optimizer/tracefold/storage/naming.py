"""The names of the files that a run writes around a model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

FOLDER_REPORT = "report.json"


class SideFiles(NamedTuple):
    feeds: Path
    step: Path
    state: Path

    @staticmethod
    def around(stem: Path) -> SideFiles:
        return SideFiles(Path(f"{stem}.feeds.npz"), Path(f"{stem}.step.onnx"), Path(f"{stem}.state.npz"))


class Stems:
    """Tells apart inputs from different folders that have one file name."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def unique(self, name: str) -> str:
        stem = name
        while stem.casefold() in self._counts:
            self._counts[name.casefold()] += 1
            stem = f"{name}-{self._counts[name.casefold()]}"
        self._counts[stem.casefold()] = 1
        return stem


def stem_of(model: Path) -> Path:
    if model.suffix.lower() == ".onnx":
        return model.with_suffix("")
    return model


def data_name(model: Path, number: int = 0) -> str:
    """Return one of the names that a model's data file may get. `onnx.load` refuses any with two dots in a row."""
    name = model.name
    if number > 0:
        name += f".{number}"
    return re.sub(r"\.\.+", ".", f"{name}.data")
