"""The names of the files that a run writes around a model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tracefold.options import FeedsFormat, PathLike

FOLDER_REPORT = "report.json"
FEEDS_ENDINGS: dict[FeedsFormat, str] = {
    "npz": ".feeds.npz",
    "safetensors": ".feeds.safetensors",
    "adapter": ".onnx_adapter",
}


@dataclass(frozen=True)
class SideFiles:
    """The names around one stem. `feeds` is the one that this run writes, and an earlier run may have used another."""

    stem: Path
    feeds_format: FeedsFormat = "npz"

    @cached_property
    def feeds(self) -> Path:
        return Path(f"{self.stem}{FEEDS_ENDINGS[self.feeds_format]}")

    @cached_property
    def all_feeds(self) -> list[Path]:
        """The names of the feeds in every format, this run's first."""
        others = [Path(f"{self.stem}{ending}") for name, ending in FEEDS_ENDINGS.items() if name != self.feeds_format]
        return [self.feeds, *others]

    @cached_property
    def step(self) -> Path:
        return Path(f"{self.stem}.step.onnx")

    @cached_property
    def state(self) -> Path:
        return Path(f"{self.stem}.state.npz")

    @cached_property
    def safetensors_state(self) -> Path:
        return Path(f"{self.stem}.state.safetensors")

    def __iter__(self) -> Iterator[Path]:
        return iter([*self.all_feeds, self.step, self.state, self.safetensors_state])


class Stems:
    """The stems in use in one folder. Inputs that have the same file name get different ones."""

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


def stems_of(model: Path) -> Iterator[Path]:
    """Yield the stems that a model's side files may have: beside it, and beside the file that it is a link to."""
    for stem in map(stem_of, (model, model.resolve())):
        yield stem
        if stem.suffix == ".step":
            yield stem.with_suffix("")


def canonical(path: PathLike) -> str:
    """Return one spelling for all the ways to a name, which need not exist yet."""
    return os.path.join(os.path.realpath(Path(path).parent), Path(path).name)


def data_name(model: Path, number: int = 0) -> str:
    """Return one of the names that a model's data file may get. `onnx.load` refuses any with two dots in a row."""
    name = model.name
    if number > 0:
        name += f".{number}"
    return re.sub(r"\.\.+", ".", f"{name}.data")
