"""Fills the templates. They escape whatever they are given."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tracefold.compiler.compiled import Build
from tracefold.diffing.records import DiffReport
from tracefold.errors import counted, printable
from tracefold.events import Event, RuleHits
from tracefold.passes.folding import NotFolded
from tracefold.passes.ties import Copied
from tracefold.report import diff, view
from tracefold.report.dump.summary import byte_parts, weights_by_size
from tracefold.report.html.charts import charts_of
from tracefold.report.html.graphs import lay_out
from tracefold.report.records import ModelEntry, OptimizeReport, TrainReport
from tracefold.rewrite.record import Folded, RuleRegion
from tracefold.rules import GENERATION_RULES, STANDARD_RULES
from tracefold.storage.decode import decode

_MOST_WEIGHED, _MOST_WEIGHTS = 3, 8  # programs whose bytes are shown, and weights of each
_WHY_COPIED = {"train": "so that each of its readers trains its own", "infer": "as --insert-constants asks"}


@cache
def _environment() -> Environment:
    loader = PackageLoader("tracefold.report.html", "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, finalize=_shown, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"counted": counted, "lay_out": lay_out, "size": view.size_text, "worded": _worded}
    environment.filters["number"] = "{:,}".format
    environment.globals |= {"view": view, "diff": diff}
    return environment


def _shown(value: object) -> object:
    """Spell out control characters, such as those that would reverse the text after a name."""
    return value if isinstance(value, Markup) else printable(str(value))


def _worded(event: Event) -> Markup:
    """Return an event's sentence with its names as code."""
    parts = enumerate(map(printable, view.name_parts(event)))
    return Markup().join(Markup("<code>%s</code>") % part if place % 2 else part for place, part in parts)


def _page(template: str, **values: object) -> str:
    """Return a page in ASCII, which no pipe or code page can damage."""
    return _environment().get_template(template).render(values).encode("ascii", "xmlcharrefreplace").decode() + "\n"


def diff_page(report: DiffReport) -> str:
    return _page("diff.html", report=report)


def train_page(report: TrainReport) -> str:
    return _page("train.html", report=report, charts=charts_of(report), files=json.dumps([[report.output, None]]))


def optimize_page(report: OptimizeReport, builds: Sequence[Build]) -> str:
    programs: dict[str, list[ModelEntry]] = {}
    firsts: dict[str, Build] = {}
    for entry, build in zip(report.models, builds, strict=True):
        programs.setdefault(entry.program, []).append(entry)
        firsts.setdefault(entry.program, build)
    shown = list(firsts.values())
    return _page(
        "optimize.html",
        report=report,
        programs=programs,
        weighed=list(map(_bytes, shown[:_MOST_WEIGHED])),
        rules=_rules(shown),
        summaries=(STANDARD_RULES + GENERATION_RULES).summaries(),
        constants=list(dict.fromkeys(row for build in shown for row in _constants(build))),
        files=json.dumps(list(_files(report))),
    )


def _files(report: OptimizeReport) -> Iterator[tuple[str | None, int | None]]:
    """Yield what the run wrote, so that a later one knows what it may replace."""
    for entry in report.models:
        yield entry.output, entry.bytes.after
        side_files = [entry.feeds, *([entry.training.step, entry.training.state] if entry.training else [])]
        yield from ((name, None) for name in side_files if name)


def _bytes(build: Build) -> dict[str, object]:
    source, result = (decode(file.lazy, file.label) for file in (build.variant.source, build.compiled.snapshot.file))
    before, after = byte_parts(source), byte_parts(result)
    after["feeds"] = sum(weight.stored_bytes for weight in build.feeds.values())
    parts = [(part, before[part], after[part]) for part, _ in (before | after).most_common()]
    return {"source": source.label, "parts": parts, "weights": weights_by_size(result)[:_MOST_WEIGHTS]}


def _rules(builds: Sequence[Build]) -> list[tuple[str, int, list[tuple[RuleRegion, int]]]]:
    """Return each rule with how often it applied, and its regions with how often each occurs. The commonest lead."""
    hits, counts = Counter[str](), Counter[object]()
    samples: dict[object, RuleRegion] = {}
    for build in builds:
        for event in build.events(RuleHits):
            hits[event.rule] += event.count
        for region in build.events(RuleRegion):
            samples.setdefault((region.rule, region.ops), region)
            counts[region.rule, region.ops] += region.count
    regions = [(samples[key], count) for key, count in counts.most_common()]
    return [(rule, total, [each for each in regions if each[0].rule == rule]) for rule, total in hits.most_common()]


def _constants(build: Build) -> Iterator[tuple[str, str, str]]:
    """Yield what was done, to which constant, and why."""
    bindings = build.compiled.snapshot.bindings
    for name in build.feeds:
        differs = len({weight.digest() for weight in bindings[name].values}) > 1
        why = "it differs between the models" if differs else "it differs from an earlier model or the base"
        yield "Promoted", name, "it was asked for by name, or was an input already" if bindings[name].is_named else why
    for copy in build.events(Copied):
        yield "Copied", copy.name, f"from {copy.original_name}, {_WHY_COPIED[copy.purpose]}"
    yield from (("Not folded", left.node, left.reason) for left in build.events(NotFolded))
    yield from (("Folded", each.name, f"{each.rule} gave {each.value}") for each in build.events(Folded))
