"""A `Memory` kept in a SQLite file that parallel runs can share."""

from __future__ import annotations

import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tracefold.errors import TracefoldError, brief
from tracefold.programs.memory import COMPARED, Memory, Record
from tracefold.programs.outline import Outline

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"TrFo", "big")
_WAIT_SECONDS = 3600
_TABLES = [
    """CREATE TABLE structures (fingerprint TEXT PRIMARY KEY, frame TEXT NOT NULL, family TEXT NOT NULL,
       outline BLOB NOT NULL, promoted TEXT NOT NULL, models INTEGER NOT NULL, seen TEXT NOT NULL)""",
    "CREATE INDEX structures_by_frame ON structures (frame)",
    "CREATE INDEX structures_by_family ON structures (family)",
    """CREATE TABLE programs (digest TEXT PRIMARY KEY, structure TEXT NOT NULL, source TEXT NOT NULL,
       reason TEXT NOT NULL, seen TEXT NOT NULL)""",
]
_RECORDS = "SELECT outline, promoted, models FROM structures"
_START_OVER = "Restore it, or delete it to start a new history."


class History(Memory):
    """Reads on demand and writes only in `save`. A missing or empty file is an empty history."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)
        self._held: sqlite3.Connection | None = None
        self._check_header()
        if (verdict := self._query("PRAGMA quick_check(1)")) not in ([], [("ok",)]):
            raise self._corrupt(verdict[0][0])

    def _check_header(self) -> None:
        """Judge the file before SQLite opens it, which could change it."""
        try:
            with self.path.open("rb") as file:
                header = file.read(100)
        except FileNotFoundError:
            return
        except OSError as error:
            raise TracefoldError(f"cannot be read: {error.strerror}", file=self.path, hint="Check the path.") from error
        if not header:
            return
        if not header.startswith(b"SQLite format 3\0") or int.from_bytes(header[68:72], "big") != _APPLICATION_ID:
            raise TracefoldError("is not a tracefold history", file=self.path, hint="Name another file.")
        if (version := int.from_bytes(header[60:64], "big")) > VERSION:
            cause = f"is a history of version {version}, from a newer tracefold"
            raise TracefoldError(cause, file=self.path, hint="Upgrade tracefold, or name another file.")

    def _corrupt(self, detail: object) -> TracefoldError:
        return TracefoldError(f"the history is corrupt ({brief(detail)})", file=self.path, hint=_START_OVER)

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._held is not None:
                yield self._held
            else:
                with closing(sqlite3.connect(self.path.absolute(), timeout=_WAIT_SECONDS, isolation_level=None)) as new:
                    yield new
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname == "SQLITE_ERROR":
                raise self._corrupt(error) from error
            hint = "Check that it and its folder can be written, and that the disk has room."
            raise TracefoldError(f"the history cannot be used: {error}", file=self.path, hint=hint) from error
        except sqlite3.DatabaseError as error:
            raise self._corrupt(error) from error

    def _query(self, statement: str, *arguments: object) -> list[Any]:
        if self._held is None and not self.path.exists():
            return []
        with self._connection() as connection:
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                return []
            return connection.execute(statement, arguments).fetchall()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. What is saved inside counts only if the block ends without an error."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            hint = "Choose a place that you can write to."
            raise TracefoldError(f"cannot be written: {error.strerror}", file=self.path, hint=hint) from error
        with self._connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                for statement in [
                    *_TABLES,
                    f"PRAGMA application_id={_APPLICATION_ID}",
                    f"PRAGMA user_version={VERSION}",
                ]:
                    connection.execute(statement)
            self._held = connection
            try:
                yield
                connection.execute("COMMIT")
            finally:
                self._held = None

    def _record(self, row: tuple[bytes, str, int]) -> Record:
        try:
            promoted = {int(slot): str(name) for slot, name in json.loads(row[1]).items()}
            return Record(Outline.unpack(row[0]), promoted, row[2])
        except (zlib.error, ValueError, TypeError, AttributeError) as error:
            raise self._corrupt(error) from error

    def find(self, structure: str) -> Record | None:
        if record := super().find(structure):
            return record
        rows = self._query(f"{_RECORDS} WHERE fingerprint = ?", structure)
        return self._record(rows[0]) if rows else None

    def relatives(self, outline: Outline) -> Iterable[Outline]:
        rows = self._query(
            f"{_RECORDS} WHERE frame = ? OR family = ? ORDER BY rowid DESC LIMIT ?",
            *(outline.frame, outline.family, COMPARED),
        )
        return [*super().relatives(outline), *(self._record(row).outline for row in rows)]

    def knows(self, program: str) -> bool:
        return bool(self._query("SELECT 1 FROM programs WHERE digest = ?", program))

    def save(self, programs: Iterable[tuple[str, str, str, str]]) -> None:
        """Under `locked`, write what was observed, and new programs as (digest, structure, source, reason)."""
        assert self._held is not None
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for structure, record in self.records.items():
            outline = record.outline
            row = (structure, outline.frame, outline.family, outline.pack(), json.dumps(record.promoted), record.models)
            self._held.execute("INSERT OR REPLACE INTO structures VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, now))
        for program in programs:
            texts = [text.encode(errors="replace").decode() for text in program]
            self._held.execute("INSERT OR IGNORE INTO programs VALUES (?, ?, ?, ?, ?)", (*texts, now))

    def contents(self) -> list[dict[str, Any]]:
        """Describe each structure and its programs, the oldest first."""
        programs: dict[str, list[dict[str, str]]] = {}
        for structure, *rest in self._query(
            "SELECT structure, digest, source, reason, seen FROM programs ORDER BY rowid"
        ):
            programs.setdefault(structure, []).append(
                dict(zip(("program", "source", "reason", "seen"), rest, strict=True))
            )
        records = map(self._record, self._query(f"{_RECORDS} ORDER BY rowid"))
        return [
            {
                "structure": record.outline.structure,
                "models": record.models,
                "promoted": [name for _, name in sorted(record.promoted.items())],
                "programs": programs.get(record.outline.structure, []),
            }
            for record in records
        ]

    def clear(self) -> None:
        with self.locked():
            self._query("DELETE FROM structures")
            self._query("DELETE FROM programs")
