"""`tracefold run`: models through one cache, timed."""

from __future__ import annotations

import json
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.cache.bound import BoundSession, Origin
from tracefold.cache.sessions import SessionCache
from tracefold.compiler.compiler import Progress
from tracefold.errors import TracefoldError, writing
from tracefold.options import PathLike
from tracefold.report.dump import log
from tracefold.report.records import PromotionCost, RunEntry, RunReport
from tracefold.runtime.feeds import Feed, check_passable, conform_to, required
from tracefold.runtime.sandbox import RunError
from tracefold.storage.arrays import read_arrays, widened, write_arrays, written_array_names
from tracefold.storage.naming import Stems
from tracefold.storage.privacy import access_of
from tracefold.storage.staging import Staging
from tracefold.verify.probes.ladder import generate
from tracefold.verify.probes.values import CannotGuessError
from tracefold.weights.blocks import Array

_SESSIONS_KEPT = 8


def run_models(
    sources: Sequence[PathLike],
    *,
    given: PathLike | None,
    folder: PathLike | None,
    promote: bool,
    provider: str | None,
    runs: int,
    progress: Progress,
    **options: Any,
) -> RunReport:
    """Run each model once for its outputs and `runs` more times for its speed."""
    sessions = SessionCache(_SESSIONS_KEPT, promote, provider, **options)
    arrays = None
    if given is not None:
        arrays = read_arrays(given)
    files = []
    if folder is not None:
        files = _output_files(sources, Path(folder), given)
    entries: list[RunEntry] = []
    with Staging(access_of([] if given is None else [given])) as staging:
        progress("Compiling", 0, len(sources))
        for index, (bound, origin) in enumerate(_bind_each(sessions, sources)):
            source = sources[index]
            progress(f"Running {source}", index, len(sources))
            feed, outputs = _first_run(bound, arrays, given)
            saved = None
            if files:
                saved = files[index]
                staging.limits |= access_of(bound.variant.source.files)
                with writing(saved):
                    write_arrays(staging.path(saved), _as_arrays(outputs, source))
            entries.append(_entry(bound, origin, _median_seconds(bound, feed, runs), saved))
        staging.commit(files)
    return _report(sessions, entries)


def _bind_each(sessions: SessionCache, sources: Sequence[PathLike]) -> Iterator[tuple[BoundSession, Origin]]:
    """Yield the models' sessions. A plain run takes one model after another, to time the first with its constants."""
    options = sessions.promotion
    if sessions.backend_name == "onnxruntime" and not (options.base or options.fold_feeds or options.promote_shapes):
        return (sessions.bind(source, sessions.promotes) for source in sources)
    return sessions.bind_all(sessions.compilers[True].read_all(sources), sessions.promotes)


def _report(sessions: SessionCache, entries: list[RunEntry]) -> RunReport:
    return RunReport(
        backend=sessions.backend_name,
        sessions=sessions.counts[Origin.COMPILED] + sessions.counts[Origin.FOLDER],
        hits=sessions.counts[Origin.MEMORY],
        compiles=sessions.counts[Origin.COMPILED],
        cache_hits=sessions.counts[Origin.FOLDER],
        compile_seconds=sum(entry.compile_seconds for entry in entries),
        run_seconds=statistics.median(entry.run_seconds for entry in entries),
        promotion_cost=_promotion_costs(entries),
        models=entries,
    )


def run_log(report: RunReport) -> Iterator[str]:
    for entry in report.models:
        outcome = (Origin.FOLDER if entry.cache_hit else Origin.MEMORY).value
        if entry.compiled:
            outcome = f"compiled ({entry.reason})"
        yield log.line("TraceCache", f"{entry.source}: {outcome}")


def _output_files(sources: Sequence[PathLike], folder: Path, given: PathLike | None) -> list[Path]:
    """Return each model's file of outputs. It may replace only what an earlier run wrote."""
    if folder.exists() and not folder.is_dir():
        raise TracefoldError("is not a folder", file=folder, hint="Give -o a folder for the STEM.outputs.npz files.")
    stems = Stems()
    files = [folder / f"{stems.unique(Path(source).stem)}.outputs.npz" for source in sources]
    for file in filter(Path.is_file, files):
        if given is not None and os.path.samefile(file, given):
            cause = "holds the inputs, and the outputs would replace it"
            raise TracefoldError(cause, file=file, hint="Give -o another folder.")
        if written_array_names(file) is None:
            cause = "was not written by tracefold, and the outputs would replace it"
            raise TracefoldError(cause, file=file, hint="Move it, or give -o another folder.")
    return files


def _first_run(bound: BoundSession, arrays: Mapping[str, Array] | None, given: object) -> tuple[Feed, dict[str, Any]]:
    graph, label = bound.variant.source.lazy.proto.graph, bound.variant.label
    try:
        check_passable(graph)
    except RunError as error:
        raise TracefoldError(f"cannot be run: {error}", file=label) from error
    if arrays is None and required(graph):
        feed, outputs = _run_on_generated_inputs(bound)
    else:
        feed = conform_to(graph, arrays or {}, given)
        outputs = bound.run(feed)
    return feed, dict(zip((info.name for info in graph.output), outputs, strict=True))


def _run_on_generated_inputs(bound: BoundSession) -> tuple[Feed, list[Any]]:
    """Return the first set of inputs that the model runs on, with its outputs."""
    model = bound.variant.source
    failures: list[str] = []
    try:
        for feed in generate(model.lazy):
            try:
                return feed, bound.run(feed)
            except TracefoldError as error:
                failures.append(error.cause)
    except CannotGuessError as error:
        if not failures:
            cause = f"its inputs cannot be generated: {error}"
            raise TracefoldError(cause, file=model.label, hint="Pass --inputs.") from error
    hint = "The inputs were generated; if it needs particular sizes or values, pass --inputs."
    raise TracefoldError(failures[0], file=model.label, hint=hint)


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


def _median_seconds(bound: BoundSession, feed: Feed, runs: int) -> float:
    inputs, seconds = bound.with_feeds(feed), []
    for _ in range(runs):
        start = time.perf_counter()
        bound.run_unchecked(inputs)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _entry(bound: BoundSession, origin: Origin, run_seconds: float, saved: Path | None) -> RunEntry:
    reason, compile_seconds = None, 0.0
    if origin is Origin.COMPILED:
        reason, compile_seconds = bound.session.reason, bound.session.compile_seconds
    return RunEntry(
        source=bound.variant.label,
        structure=bound.variant.structure,
        compiled=origin is Origin.COMPILED,
        cache_hit=origin is Origin.FOLDER,
        reason=reason,
        promoted=list(bound.feeds),
        compile_seconds=compile_seconds,
        run_seconds=run_seconds,
        outputs=str(saved) if saved else None,
    )


def _promotion_costs(entries: Sequence[RunEntry]) -> list[PromotionCost]:
    """Return the time of a run with promoted and with baked constants, for each structure that had both."""
    by_structure: dict[str, list[RunEntry]] = {}
    for entry in entries:
        by_structure.setdefault(entry.structure, []).append(entry)
    costs = []
    for structure, group in by_structure.items():
        baked = [entry.run_seconds for entry in group if not entry.promoted]
        promoted = [entry.run_seconds for entry in group if entry.promoted]
        if baked and promoted:
            costs.append(PromotionCost(structure, statistics.median(baked), statistics.median(promoted)))
    return costs
