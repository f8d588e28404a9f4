"""Finds the feeds that an earlier run wrote for a model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx

from tracefold.storage.arrays import written_array_names
from tracefold.storage.naming import FEEDS_ENDINGS, SideFiles, stems_of
from tracefold.storage.reader import ModelFile


def feeds_among(candidates: Iterable[Path], graph: onnx.GraphProto) -> list[Path]:
    """Return the files that feed a graph: first the one with the most of its inputs, or else the latest."""
    counts = {path: len(_inputs_fed(graph, path)) for path in candidates if path.is_file()}
    return sorted(filter(counts.get, counts), key=lambda path: (-counts[path], -path.stat().st_mtime_ns))


def feeds_beside(model: ModelFile) -> list[Path]:
    """Return the feeds files of a model that was read from a file, the one in use first."""
    for stem in stems_of(model.files[0]) if model.files else ():
        if found := feeds_among(SideFiles(stem).all_feeds, model.lazy.proto.graph):
            return found
    return []


def _inputs_fed(graph: onnx.GraphProto, feeds: Path) -> set[str]:
    """Return the inputs that a feeds file is for. Only an adapter is for those that have a default."""
    inputs = {info.name for info in graph.input}
    if not feeds.name.endswith(FEEDS_ENDINGS["adapter"]):
        inputs -= {tensor.name for tensor in graph.initializer}
    return inputs & (written_array_names(feeds) or set())
