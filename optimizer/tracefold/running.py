"""One call of `run`: models through one cache, timed."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.cache import Bound, Programs
from tracefold.delivery import PathLike, Stems
from tracefold.dump import log
from tracefold.errors import TracefoldError
from tracefold.products import Progress
from tracefold.runtime import inputs
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.blocks import Array
from tracefold.storage.staging import Staging, writing

VERSION = 1
_SESSIONS_KEPT = 8


def run_models(
    sources: Sequence[PathLike],
    *,
    given: PathLike | None,
    folder: PathLike | None,
    promote: bool,
    provider: str | None,
    runs: int,
    tell: Callable[[str], None],
    progress: Progress,
) -> dict[str, Any]:
    """Run each model once for its outputs and `runs` more times for its speed. Return the report."""
    programs, stems = Programs(_SESSIONS_KEPT, provider), Stems()
    arrays = None if given is None else read_arrays(given)
    entries: list[dict[str, Any]] = []
    files: list[Path] = []
    with Staging() as staging:
        for index, source in enumerate(sources):
            progress(f"Running {source}", index, len(sources))
            bound = programs.bind(source, promote)
            feed, outputs = _first_run(bound, arrays, given)
            if folder is not None:
                files.append(Path(folder, f"{stems.unique(Path(source).stem)}.outputs.npz"))
                with writing(files[-1]):
                    write_arrays(staging.path(files[-1]), dict(_as_arrays(outputs)))
            entries.append(_entry(bound, feed, runs) | {"outputs": str(files[-1]) if files else None})
            state = f"compiled ({bound.compiled.reason})" if bound.is_new else "reused a session"
            tell(log.line("TraceCache", f"{source}: {state}"))
        staging.commit(files)
    return {
        "version": VERSION,
        "sessions": programs.compiles,
        "hits": programs.hits,
        "compile_seconds": sum(entry["compile_seconds"] for entry in entries),
        "run_seconds": statistics.median(entry["run_seconds"] for entry in entries),
        "promotion_cost": _promotion_cost(entries),
        "models": entries,
    }


def _first_run(bound: Bound, arrays: Mapping[str, Array] | None, given: object) -> tuple[inputs.Feed, dict[str, Any]]:
    graph, label = bound.seen.stored.skeleton.proto.graph, bound.seen.stored.label
    names = [info.name for info in graph.output]
    if arrays is not None:
        feed = inputs.conform_to(graph, arrays, given)
        return feed, dict(zip(names, bound.run(feed), strict=True))
    failures: list[object] = []
    try:
        for feed in inputs.generate(graph):
            try:
                return feed, dict(zip(names, bound.run(feed), strict=True))
            except TracefoldError as error:
                failures.append(error.cause)
    except inputs.CannotGuessError as error:
        failures.append(error)
    raise TracefoldError(f"no inputs could be generated for it: {failures[0]}", file=label, hint="Pass --inputs.")


def _as_arrays(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sequence of tensors is saved as NAME.0, NAME.1 and so on; maps are saved as JSON text."""
    for name, value in outputs.items():
        if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif value is not None:
            yield name, value if isinstance(value, np.ndarray) else np.array(json.dumps(value))


def _entry(bound: Bound, feed: inputs.Feed, runs: int) -> dict[str, Any]:
    session, whole, seconds = bound.compiled.session, bound.feeds | feed, []
    for _ in range(runs):
        start = time.perf_counter()
        session.run(None, whole)
        seconds.append(time.perf_counter() - start)
    return {
        "source": bound.seen.stored.label,
        "structure": bound.seen.outline.structure,
        "compiled": bound.is_new,
        "reason": bound.compiled.reason if bound.is_new else None,
        "promoted": list(bound.feeds),
        "compile_seconds": bound.compiled.seconds if bound.is_new else 0.0,
        "run_seconds": statistics.median(seconds),
    }


def _promotion_cost(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Compare runs with promoted and with baked constants, for each structure that had both."""
    groups: dict[str, tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]] = {}
    for entry in entries:
        groups.setdefault(entry["structure"], ([], []))[bool(entry["promoted"])].append(entry)
    return [
        {
            "structure": structure,
            "baked_seconds": statistics.median(entry["run_seconds"] for entry in baked),
            "promoted_seconds": statistics.median(entry["run_seconds"] for entry in promoted),
        }
        for structure, (baked, promoted) in groups.items()
        if baked and promoted
    ]
