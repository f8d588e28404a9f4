"""One call of `inspect`: models as they are, but for promotion and for what training adds."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from tracefold.arrivals import Arrival, decide_one
from tracefold.build import Built, run_passes
from tracefold.dump import log, structured
from tracefold.dump.trace import trace
from tracefold.options import Options
from tracefold.programs.memory import Memory
from tracefold.storage.reader import ModelLike


def inspect(sources: Sequence[ModelLike], options: Options, form: str, verbose: bool) -> tuple[list[str], list[str]]:
    """Return the lines of a dump, and notes for the user. Each model knows only those before it."""
    memory, lines, notes, described = Memory(), list[str](), list[str](), []
    for source in sources:
        arrival = Arrival(source, options, alone=len(sources) == 1 or not options.promote)
        built = run_passes(arrival.load(), options, decide_one(arrival, options, memory).promoted, verbose)
        notes += arrival.notes
        if form == "json":
            described.append(structured.as_json(built.view))
        else:
            lines += _lines(built, form, named=len(sources) > 1)
    if form == "json":
        lines = [json.dumps({"version": structured.JSON_VERSION, "models": described}, indent=2)]
    return lines, notes


def _lines(built: Built, form: str, named: bool) -> Iterator[str]:
    if form == "log":
        yield from [log.heading(built.view.model.label)] * named
        yield from (*built.log, *log.orders(built.view))
    else:
        yield from trace(built.view) if form == "trace" else structured.as_dot(built.view)
