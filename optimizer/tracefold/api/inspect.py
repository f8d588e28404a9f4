"""Shows models for `tracefold inspect`: edited and promoted as asked, but not folded."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tracefold.compiler.compiler import Compiler
from tracefold.events import Note, events_of
from tracefold.history.memory import History
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.program import Program
from tracefold.report.dump import log, structured
from tracefold.report.dump.dot import as_dot
from tracefold.report.dump.summary import summary
from tracefold.report.dump.trace import trace
from tracefold.report.dump.view import View
from tracefold.storage.reader import ModelLike

Format = Literal["log", "trace", "json", "dot", "summary"]


class Inspection(NamedTuple):
    """The text that shows some models, and the warnings about them."""

    lines: list[str]
    notes: list[str]


def inspect_models(models: Sequence[ModelLike], given: Mapping[str, Any], form: Format, verbose: bool) -> Inspection:
    """Return the text that shows some models, and the warnings. With promotion, each knows only those before it."""
    pipeline = pipeline_of(options_for("inspect", given, fold=False, step=False, keep_metadata=True))
    compiler, history = Compiler(pipeline), History(is_kept=len(models) > 1)
    result, json_models = Inspection([], []), []
    for model in models:
        [variant] = compiler.merge([compiler.read(model)], history)
        program = compiler.optimize([variant])
        program.run(pipeline.emit)
        result.notes.extend(map(str, events_of(Note, [*variant.snapshot.records, *program.records])))
        if form == "json":
            json_models.append(structured.as_json(View.of(program, verbose)))
            continue
        if form == "log" and len(models) > 1:
            result.lines.append(log.heading(variant.label))
        result.lines.extend(_text(program, form, verbose))
    if form == "json":
        result.lines.append(json.dumps({"version": structured.JSON_VERSION, "models": json_models}, indent=2))
    return result


def _text(program: Program, form: Format, verbose: bool) -> Iterable[str]:
    if form == "summary":
        return summary(program.model)
    if form == "log":
        return log.program_log(program, verbose)
    return (trace if form == "trace" else as_dot)(View.of(program, verbose))
