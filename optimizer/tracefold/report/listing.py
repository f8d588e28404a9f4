"""Reads from an earlier report which files its run wrote."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracefold.errors import unreadable
from tracefold.storage.naming import canonical
from tracefold.storage.ownership import Listing

_File = tuple[str | None, int | None]  # a path relative to the report, and a model's size with its data
_CELL = r"((?:[^|\\\n]|\\.)*)"
_HTML_FILES = re.compile(r'<meta name="tracefold-files" content="([^"]*)">')
_MODEL_ROW = re.compile(rf"^\| {_CELL} \| {_CELL} \| {_CELL} \| {_CELL} \| [\d,]+ → ([\d,]+) \|", re.MULTILINE)


def listed_files(report: Path) -> Listing:
    """Return the files that a report in any format lists, and None for any other file."""
    if not report.is_file():
        return None
    try:
        text = report.read_text(encoding="utf-8")
        if listed := _HTML_FILES.search(text) if text.startswith("<!doctype html>") else None:
            files = json.loads(html.unescape(listed[1]))
        else:
            files = _in_markdown(text) if text.startswith("# tracefold report") else _in_json(json.loads(text))
        return {canonical(report.parent / name): size for name, size in files if name}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        raise unreadable(report, error) from error


def _in_json(report: dict[str, Any]) -> Iterator[_File]:
    if not {"version", "compiles"} <= report.keys():
        raise ValueError("not a report")
    yield report.get("output"), None  # of `train`
    for entry in report.get("models", ()):
        yield entry["output"], entry["bytes"]["after"]
        training = entry["training"] or {}
        yield from ((name, None) for name in (entry["feeds"], training.get("step"), training.get("state")))


def _in_markdown(text: str) -> Iterator[_File]:
    for _, output, feeds, _, size in _MODEL_ROW.findall(text):
        yield _unescaped(output), int(size.replace(",", ""))
        yield _unescaped(feeds), None
    for names in re.findall(r"(?m)^- Training files: (.*)", text):
        yield from ((_unescaped(name), None) for name in names.split(", "))


def _unescaped(text: str) -> str:
    return html.unescape(re.sub(r"\\(.)", r"\1", text))
