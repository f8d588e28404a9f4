"""Reads the texts and labels of a table: CSV, JSON Lines, Parquet, or plain text with an example on each line.

Files of lines go through the standard library, which can tell on which line a row stands. DuckDB reads the others.
"""

from __future__ import annotations

import csv
import glob
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

from tracefold.errors import TracefoldError, brief, some, unreadable
from tracefold.options.training import DataOptions
from tracefold.training.data.extra import data_library

_TEXT_COLUMNS, _LABEL_COLUMNS = ("text", "sentence"), ("label", "labels", "target")
_SEPARATORS = "\x1f,;\t|"  # The first is in no text, so that a table of one column keeps its commas.
_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 1 << 30
_UNDECODED = re.compile("[\ud800-\udfff]")

Cells = tuple[str, dict[str, object]]  # where a row stands, and its values by column


class Row(NamedTuple):
    """One example of a table."""

    place: str  # such as "reviews.csv, line 7"
    text: str
    label: str | None  # None if the table has no such column


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def read_rows(path: Path, options: DataOptions, reads_labels: bool) -> Iterator[Row]:
    """Yield a table's examples. Empty rows are passed over, and any other that is no example is an error."""
    columns: tuple[str, str | None] | None = None
    try:
        for place, cells in _READERS[path.suffix.lower()](path, options):
            if all(value is None or not str(value).strip() for value in cells.values()):
                continue
            if columns is None or (columns[1] is None and reads_labels):
                columns = _columns(list(cells), options, place, reads_labels)
            text, label = columns
            yield Row(place, _cell(cells, text, place), label and _cell(cells, label, place))
    except OSError as error:
        raise unreadable(path, error) from error
    if columns is None:
        raise TracefoldError("has no examples", file=path, hint="Give a header, and a row for each example.")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _wanted(options: DataOptions) -> tuple[Sequence[str], Sequence[str]]:
    """Return the names that the column of texts may have, and those for the column of labels."""
    text, label = options.text_column, options.label_column
    return _TEXT_COLUMNS if text is None else [_key(text)], _LABEL_COLUMNS if label is None else [_key(label)]


def _columns(names: Sequence[str], options: DataOptions, path: object, reads_labels: bool) -> tuple[str, str | None]:
    def find(wanted: Sequence[str], flag: str, is_needed: bool) -> str | None:
        found = [name for name in names if _key(name) in wanted]
        if len(found) > 1:
            raise TracefoldError(f"has the columns {some(found)}", file=path, hint=f"Name one with {flag}.")
        if is_needed and not found:
            cause = f"has no column called {' or '.join(map(repr, wanted))}, only {some([n[:40] for n in names], 12)}"
            raise TracefoldError(cause, file=path, hint=f"Put the names in the first row, or pass {flag}.")
        return next(iter(found), None)

    texts, labels = _wanted(options)
    text = find(texts, "--text-column", is_needed=True) or ""
    return text, find(labels, "--label-column", options.label_column is not None) if reads_labels else None


def _cell(cells: dict[str, object], column: str, place: str) -> str:
    value = cells.get(column)
    if isinstance(value, list | dict | bytes):
        raise TracefoldError(f"{column!r} is a {type(value).__name__}", file=place, hint="Give one text or number.")
    text = "" if value is None or value != value else unicodedata.normalize("NFC", str(value)).strip()
    if not text:
        raise TracefoldError(f"{column!r} is empty", file=place, hint="Fill it in, or delete the row.")
    return _decoded(text, place)


def _decoded(text: str, place: str) -> str:
    if _UNDECODED.search(text):
        raise TracefoldError("is not UTF-8", file=place, hint="Save the file as UTF-8; Excel calls that CSV UTF-8.")
    return text


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            yield _decoded(line, f"{path}, line {number}")


def _split(lines: Iterable[str], separator: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(lines: Sequence[str], options: DataOptions) -> tuple[int, str]:
    """Return the index of the first line that has the most of the wanted names, and the separator that shows them."""
    wanted = set(chain(*_wanted(options)))

    def fit(choice: tuple[int, str]) -> tuple[int, int]:
        names = list(map(_key, next(_split([lines[choice[0]]], choice[1], strict=False), [])))
        found = len(wanted.intersection(names))
        return found, len(names) if not found and choice[0] == 0 else 0  # For a message, the first line's columns.

    return max(product(range(len(lines)), _SEPARATORS), key=fit, default=(0, ","))


def _read_csv(path: Path, options: DataOptions) -> Iterator[Cells]:
    csv.field_size_limit(_LONGEST_CELL)
    above, separator = _find_header(list(islice(_lines(path), _LINES_ABOVE_HEADER + 1)), options)
    reader, place = _split(islice(_lines(path), above, None), separator, strict=True), f"{path}, line {above + 1}"
    hint = 'Put quotes around a cell that has a separator or a quote in it, and double each quote inside: "a ""b""".'
    try:
        if (header := next(reader, None)) is None:
            return
        named = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        _columns(header, options, path, reads_labels=True)  # A name that stands twice would be lost below.
        while True:
            place = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[named:]):
                raise TracefoldError(f"has {len(cells)} cells, and the header names {named}", file=place, hint=hint)
            yield place, dict.fromkeys(header) | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise TracefoldError(f"has a stray quote ({error})", file=place, hint=hint) from error


def _read_text(path: Path, options: DataOptions) -> Iterator[Cells]:
    """Read a text from each line, unless the first is a table's header, as Excel's tab-delimited text has."""
    names = {_key(name).strip('"') for name in re.split(f"[{_SEPARATORS}]", next(filter(str.strip, _lines(path)), ""))}
    if options.text_column or options.label_column or names.intersection(_TEXT_COLUMNS):
        return _read_csv(path, options)
    return ((f"{path}, line {number}", {"text": line}) for number, line in enumerate(_lines(path), 1))


def _read_json_lines(path: Path, options: DataOptions) -> Iterator[Cells]:
    hint = 'Write one object on each line, such as {"text": "...", "label": "..."}.'
    for number, line in enumerate(_lines(path), 1):
        place = f"{path}, line {number}"
        try:
            cells = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise TracefoldError(f"is not JSON ({getattr(error, 'msg', error)})", file=place, hint=hint) from error
        if not isinstance(cells, dict):
            raise TracefoldError("is not a JSON object", file=place, hint=hint)
        yield place, cells


def _read_with_duckdb(path: Path, options: DataOptions) -> Iterator[Cells]:
    duckdb = data_library("duckdb")
    path.open("rb").close()  # for the usual message if it cannot be read
    settings = {"threads": 1, "temp_directory": "", "autoinstall_known_extensions": False}
    function = "read_json" if path.suffix.lower() == ".json" else "read_parquet"
    try:
        with duckdb.connect(config=settings) as connection:
            table, file = f"FROM {function}(?, hive_partitioning = false)", [glob.escape(str(path))]
            header = [name for name, *_ in connection.execute(f"{table} LIMIT 0", file).description]
            names = list(filter(None, _columns(header, options, path, reads_labels=True)))
            connection.execute(f"SELECT {', '.join(f'#{header.index(name) + 1}' for name in names)} {table}", file)
            for number, values in enumerate(iter(connection.fetchone, None), 1):
                yield f"{path}, row {number}", dict(zip(names, values, strict=True)) | {"": number}
    except duckdb.Error as error:
        raise TracefoldError(f"cannot be read: {brief(error)}", file=path, hint="Save it again.") from error


_READERS = {
    ".txt": _read_text,
    **dict.fromkeys([".csv", ".tsv"], _read_csv),
    **dict.fromkeys([".jsonl", ".ndjson"], _read_json_lines),
    **dict.fromkeys([".parquet", ".json"], _read_with_duckdb),
}
