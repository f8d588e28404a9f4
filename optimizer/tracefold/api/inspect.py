"""`tracefold inspect`: models as they are, but for promotion and for what training adds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tracefold.compiler.compiler import Compiler
from tracefold.compiler.deciding import decide
from tracefold.dump import log, structured
from tracefold.dump.dot import as_dot
from tracefold.dump.summary import summary
from tracefold.dump.trace import trace
from tracefold.options import Options
from tracefold.passes.contract import PassContext
from tracefold.promotion.policy import PromotionPolicy
from tracefold.storage.reader import ModelLike

Format = Literal["log", "trace", "json", "dot", "summary"]


class Inspection(NamedTuple):
    lines: list[str]
    notes: list[str]


def inspect_models(models: Sequence[ModelLike], options: Options, form: Format, verbose: bool) -> Inspection:
    """With promotion, each model knows only those before it."""
    compiler, policy = Compiler(options), PromotionPolicy()
    lines: list[str] = []
    notes: list[str] = []
    json_models: list[structured.ModelJson] = []
    for model in models:
        [source], [decision] = decide([compiler.read(model)], policy, options)
        context = compiler.transform(source, decision.promoted)
        notes += [*source.notes, *context.notes]
        if form == "json":
            json_models.append(structured.as_json(context.view(verbose)))
            continue
        if form == "log" and len(models) > 1:
            lines.append(log.heading(source.label))
        lines += _text(context, form, verbose)
    if form == "json":
        lines = [json.dumps({"version": structured.JSON_VERSION, "models": json_models}, indent=2)]
    return Inspection(lines, notes)


def _text(context: PassContext, form: Format, verbose: bool) -> Iterable[str]:
    if form == "summary":
        return summary(context.model)
    view = context.view(verbose)
    if form == "log":
        return log.model_log(context.records, view)
    if form == "trace":
        return trace(view)
    return as_dot(view)
