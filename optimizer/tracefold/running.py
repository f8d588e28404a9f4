"""One call of `run`: models through one cache, timed."""

from __future__ import annotations

import json
import os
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
from tracefold.runtime.sandbox import RunError
from tracefold.storage.arrays import is_written_by_tracefold, read_arrays, widened, write_arrays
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
    programs = Programs(_SESSIONS_KEPT, provider)
    arrays = None if given is None else read_arrays(given)
    entries: list[dict[str, Any]] = []
    files = [] if folder is None else _output_files(sources, Path(folder), given)
    with Staging() as staging:
        for index, source in enumerate(sources):
            progress(f"Running {source}", index, len(sources))
            bound = programs.bind(source, promote)
            feed, outputs = _first_run(bound, arrays, given)
            if files:
                with writing(files[index]):
                    write_arrays(staging.path(files[index]), _as_arrays(outputs, source))
            entries.append(_entry(bound, feed, runs) | {"outputs": str(files[index]) if files else None})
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


def _output_files(sources: Sequence[PathLike], folder: Path, given: PathLike | None) -> list[Path]:
    """Name each model's file of outputs. It may replace only what an earlier run wrote."""
    if folder.exists() and not folder.is_dir():
        raise TracefoldError("is not a folder", file=folder, hint="Give -o a folder for the STEM.outputs.npz files.")
    stems = Stems()
    files = [folder / f"{stems.unique(Path(source).stem)}.outputs.npz" for source in sources]
    for file in filter(Path.is_file, files):
        if given is not None and os.path.samefile(file, given):
            cause = "holds the inputs, and the outputs would replace it"
            raise TracefoldError(cause, file=file, hint="Give -o another folder.")
        if not is_written_by_tracefold(file):
            cause = "was not written by tracefold, and the outputs would replace it"
            raise TracefoldError(cause, file=file, hint="Move it, or give -o another folder.")
    return files


def _first_run(bound: Bound, arrays: Mapping[str, Array] | None, given: object) -> tuple[inputs.Feed, dict[str, Any]]:
    graph, label = bound.seen.stored.skeleton.proto.graph, bound.seen.stored.label
    try:
        inputs.check_passable(graph)
    except RunError as error:
        raise TracefoldError(f"cannot be run: {error}", file=label) from error
    if arrays is None and inputs.required(graph):
        feed, outputs = _run_on_generated_inputs(bound)
    else:
        feed = inputs.conform_to(graph, arrays or {}, given)
        outputs = bound.run(feed)
    return feed, dict(zip((info.name for info in graph.output), outputs, strict=True))


def _run_on_generated_inputs(bound: Bound) -> tuple[inputs.Feed, list[Any]]:
    """Return the first set of inputs that the model runs on, with its outputs."""
    stored = bound.seen.stored
    failures: list[str] = []
    try:
        for feed in inputs.generate(stored.skeleton.proto.graph):
            try:
                return feed, bound.run(feed)
            except TracefoldError as error:
                failures.append(error.cause)
    except inputs.CannotGuessError as error:
        if not failures:
            cause = f"its inputs cannot be generated: {error}"
            raise TracefoldError(cause, file=stored.label, hint="Pass --inputs.") from error
    hint = "The inputs were generated; if it needs particular sizes or values, pass --inputs."
    raise TracefoldError(failures[0], file=stored.label, hint=hint)


def _as_arrays(outputs: Mapping[str, Any], source: PathLike) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        for key, array in _saved_form(name, value):
            if key in arrays:
                cause = f"an output and an item of a sequence would both be saved as {key!r}"
                raise TracefoldError(cause, file=source, hint="Rename that output, or leave out -o.")
            arrays[key] = array
    return arrays


def _saved_form(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    """Yield an output as arrays that `numpy.load` reads and --inputs takes back. An empty optional has none."""
    if isinstance(value, np.ndarray):
        yield name, widened(value)
    elif value == []:
        yield name, np.empty(0, np.float32)
    elif isinstance(value, list) and isinstance(value[0], np.ndarray):
        for index, item in enumerate(value):
            yield f"{name}.{index}", item
    elif value is not None:  # a map, or a sequence of maps
        yield name, np.array(json.dumps(value))


def _entry(bound: Bound, feed: inputs.Feed, runs: int) -> dict[str, Any]:
    packed, seconds = bound.packed(feed), []
    for _ in range(runs):
        start = time.perf_counter()
        bound.run_packed(packed)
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
