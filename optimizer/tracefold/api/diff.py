"""Compares two models by structure, for `tracefold.diff` and `tracefold diff`."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any, Literal

from tracefold.diffing.models import compare
from tracefold.diffing.records import DiffReport, DiffVerdict
from tracefold.errors import OptionError
from tracefold.report import diff as views
from tracefold.storage.reader import ModelLike, read_model

Format = Literal["text", "json", "markdown", "html"]


class DiffResult:
    """How one model differs from another."""

    def __init__(self, report: DiffReport) -> None:
        self._report = report
        self.verdict: DiffVerdict = report.verdict

    @cached_property
    def report(self) -> dict[str, Any]:
        return views.as_json(self._report)

    @property
    def changes(self) -> list[dict[str, Any]]:
        return list(self.report["changes"])

    def render(self, format: Format = "text") -> str:
        """Return what `tracefold diff --format` prints."""
        if format == "text":
            return "".join(f"{line}\n" for line in views.as_text(self._report))
        if format == "markdown":
            return "".join(f"{line}\n" for line in views.as_markdown(self._report))
        if format == "json":
            return json.dumps(self.report, indent=2) + "\n"
        if format == "html":
            from tracefold.report.html.pages import diff_page

            return diff_page(self._report)
        raise OptionError(f"there is no format {format!r}", hint="Choose text, json, markdown or html.")

    def __str__(self) -> str:
        return self.render()


def diff(a: ModelLike, b: ModelLike) -> DiffResult:
    """Tell how `b` differs from `a`, whatever their inner names and the order of their nodes. Neither is run."""
    return DiffResult(compare(read_model(a), read_model(b)))
