"""A history kept in a SQLite file that parallel runs can share."""

from __future__ import annotations

import json
import os
import sqlite3
import time
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from tracefold.errors import TracefoldError, brief, unreadable, writing
from tracefold.fingerprint.outline import Outline
from tracefold.history.memory import COMPARED, History, StructureRecord
from tracefold.storage.locks import SLICE_SECONDS, Wait
from tracefold.storage.privacy import Access, restrict
from tracefold.storage.staging import Staging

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
# A history of version 1 may lack these tables, and a release that does not know them leaves them alone.
_OPTIONAL_TABLES = [
    "CREATE TABLE IF NOT EXISTS files (program TEXT NOT NULL, layout TEXT NOT NULL, PRIMARY KEY (program, layout))",
    "CREATE TABLE IF NOT EXISTS plans (key TEXT PRIMARY KEY, plan BLOB NOT NULL)",
]
_SELECT_RECORDS = "SELECT outline, promoted, models FROM structures"
_START_OVER = "Restore it, or delete it to start a new history."


class DamagedHistoryError(TracefoldError):
    """A file that cannot be read as a history."""


class NewProgram(NamedTuple):
    """A program that a run had to compile, and why."""

    digest: str
    structure: str
    source: str
    reason: str


@dataclass(frozen=True)
class ProgramEntry:
    """A recorded program. Each field is a key of `history show --json`."""

    program: str
    source: str
    reason: str
    seen: str


@dataclass(frozen=True)
class StructureEntry:
    """A recorded structure with its programs. Each field is a key of `history show --json`."""

    structure: str
    models: int
    promoted: list[str]
    programs: list[ProgramEntry]


class StoredHistory(History):
    """A history in a file. It reads on demand and writes only in `save`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)
        self._transaction: sqlite3.Connection | None = None  # while `locked` has a transaction open
        self._wait = Wait(self.path)
        self.reopen()

    def reopen(self) -> None:
        """Forget what was observed but not saved, and judge the file as it is now."""
        self.records.clear()
        self.plans.clear()
        self._check_header()
        problems = [text for (text,) in self._query("PRAGMA quick_check(1)") if text != "ok"]
        if problems:
            raise self._corrupt(problems[0])

    def _check_header(self) -> None:
        """Judge the file before SQLite opens it for writing, which could change it."""
        try:
            if self.path.is_file() and not self.path.stat().st_size:
                return
            if not self.path.exists():
                return
        except OSError as error:
            raise unreadable(self.path, error) from error
        application, version = self._header()
        if application != _APPLICATION_ID:
            raise DamagedHistoryError("is not a tracefold history", file=self.path, hint="Name another file.")
        if version > VERSION:
            cause = f"is a history of version {version}, from a newer tracefold"
            raise DamagedHistoryError(cause, file=self.path, hint="Upgrade tracefold, or name another file.")

    def _header(self) -> tuple[int, int]:
        """Return the application's id and the version, or zeros for what is not a database.

        Only SQLite may open the file: closing any other descriptor of it would drop all of this process's locks.
        An immutable database is neither locked, nor recovered, nor given a journal.
        """
        if not self.path.is_file():
            return 0, 0
        address = f"{self.path.absolute().as_uri()}?mode=ro&immutable=1"
        with self._translate_errors(), closing(sqlite3.connect(address, uri=True)) as connection:
            try:
                connection.execute("PRAGMA writable_schema=ON")  # Accept a file that a commit has yet to fill.
                [application] = connection.execute("PRAGMA application_id").fetchone()
                [version] = connection.execute("PRAGMA user_version").fetchone()
            except sqlite3.DatabaseError as error:
                if _code(error) == "SQLITE_NOTADB":
                    return 0, 0
                raise
        return application, version

    def _corrupt(self, detail: object) -> TracefoldError:
        return DamagedHistoryError(f"the history is corrupt ({brief(detail)})", file=self.path, hint=_START_OVER)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if _code(error) == "SQLITE_ERROR":
                raise self._corrupt(error) from error
            hint = "Check that it and its folder can be written, and that the disk has room."
            raise TracefoldError(f"the history cannot be used: {error}", file=self.path, hint=hint) from error
        except sqlite3.DatabaseError as error:
            raise self._corrupt(error) from error
        except UnicodeDecodeError as error:  # SQLite's own message quotes the damaged schema.
            raise self._corrupt("it has text that is not UTF-8") from error

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors():
            if self._transaction is not None:
                yield self._transaction
                return
            with closing(sqlite3.connect(self.path.absolute(), timeout=SLICE_SECONDS, isolation_level=None)) as new:
                yield new

    def _execute(self, connection: sqlite3.Connection, statement: str, *arguments: object) -> list[Any]:
        """Return a statement's rows. A lock is awaited in slices, as Python handles no signal inside SQLite."""
        start = time.monotonic()
        while time.monotonic() - start < _WAIT_SECONDS:
            try:
                return connection.execute(statement, arguments).fetchall()
            except sqlite3.OperationalError as error:
                if not _code(error).startswith("SQLITE_BUSY"):
                    raise
            self._wait.has_lasted(time.monotonic() - start)
        cause = f"the history was locked for {_WAIT_SECONDS:,} seconds"
        raise TracefoldError(cause, file=self.path, hint="End the run or the program that holds it, and run again.")

    def _query(self, statement: str, *arguments: object) -> list[Any]:
        if self._transaction is None and not self.path.exists():
            return []
        with self._connection() as connection:
            if self._execute(connection, "PRAGMA user_version") == [(0,)]:
                return []
            return self._execute(connection, statement, *arguments)

    @contextmanager
    def locked(self, limits: Collection[Access] = ()) -> Iterator[None]:
        """Keep other writers out. What is saved inside counts only if the block ends without an error.

        The file is first made as private as `limits`, since it is about to describe those models.
        """
        with writing(self.path), self._translate_errors():
            self._restrict(limits)
        with self._connection() as connection:
            self._execute(connection, "PRAGMA cache_spill=OFF")  # Then only the commit has to wait for readers.
            self._execute(connection, "BEGIN IMMEDIATE")
            _create_missing_tables(connection)
            self._transaction = connection
            try:
                yield
                self._execute(connection, "COMMIT")
            finally:
                self._transaction = None

    def _restrict(self, limits: Collection[Access]) -> None:
        if not self.path.exists():  # It appears with its mode set, and never through a descriptor of this process.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with Staging() as staging, suppress(OSError):  # Another run was first, or there are no hard links.
                staged = staging.path(self.path)
                staged.touch(0o644)
                restrict(staged, limits)
                os.link(staged, self.path)
            sqlite3.connect(self.path.absolute()).close()
        restrict(self.path, limits)

    def _record(self, row: tuple[bytes, str, int]) -> StructureRecord:
        packed_outline, promoted_json, models = row
        try:
            promoted = {int(slot): str(name) for slot, name in json.loads(promoted_json).items()}
            return StructureRecord(Outline.unpack(packed_outline), promoted, models)
        except (zlib.error, ValueError, TypeError, AttributeError) as error:
            raise self._corrupt(error) from error

    def find(self, structure: str) -> StructureRecord | None:
        if record := super().find(structure):
            return record
        rows = self._query(f"{_SELECT_RECORDS} WHERE fingerprint = ?", structure)
        if not rows:
            return None
        return self._record(rows[0])

    def recall_plan(self, key: str) -> Any:
        if key in self.plans or not self._query("SELECT 1 FROM sqlite_master WHERE name = 'plans'"):
            return super().recall_plan(key)
        rows = self._query("SELECT plan FROM plans WHERE key = ?", key)
        if not rows:
            return None
        try:
            return json.loads(zlib.decompress(rows[0][0]))
        except (zlib.error, ValueError, TypeError) as error:
            raise self._corrupt(error) from error

    def relatives(self, outline: Outline) -> Iterable[Outline]:
        statement = f"{_SELECT_RECORDS} WHERE frame = ? OR family = ? ORDER BY rowid DESC LIMIT ?"
        rows = self._query(statement, outline.topology_hash, outline.io_names_hash, COMPARED)
        return [*super().relatives(outline), *(self._record(row).outline for row in rows)]

    def knows(self, program: str) -> bool:
        return bool(self._query("SELECT 1 FROM programs WHERE digest = ?", program))

    def save(self, programs: Iterable[NewProgram]) -> None:
        """Write what was observed, and the new programs. Call it under `locked`."""
        assert self._transaction is not None
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for structure, record in self.records.items():
            outline = record.outline
            row = (
                structure,
                outline.topology_hash,
                outline.io_names_hash,
                outline.pack(),
                json.dumps(record.promoted),
                record.models,
            )
            self._transaction.execute("INSERT OR REPLACE INTO structures VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, now))
        for key, plan in self.plans.items():
            packed = zlib.compress(json.dumps(plan).encode())
            self._transaction.execute("INSERT OR REPLACE INTO plans VALUES (?, ?)", (key, packed))
        for program in programs:
            texts = [text.encode(errors="replace").decode() for text in program]
            self._transaction.execute("INSERT OR IGNORE INTO programs VALUES (?, ?, ?, ?, ?)", (*texts, now))

    def keep_latest(self, count: int) -> None:
        """Forget all but the structures and the plans that were saved last. Call it under `locked`."""
        for table in ("structures", "plans"):
            latest = f"SELECT rowid FROM {table} ORDER BY rowid DESC LIMIT ?"
            self._query(f"DELETE FROM {table} WHERE rowid NOT IN ({latest})", count)

    def layouts(self, program: str) -> set[str]:
        """Return a digest for each distinct file that a program has been written as. Call it under `locked`."""
        return {layout for (layout,) in self._query("SELECT layout FROM files WHERE program = ?", program)}

    def save_layout(self, program: str, layout: str) -> None:
        assert self._transaction is not None
        self._transaction.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (program, layout))

    def contents(self) -> list[StructureEntry]:
        """Return each structure with its programs, the oldest first."""
        programs: dict[str, list[ProgramEntry]] = {}
        rows = self._query("SELECT structure, digest, source, reason, seen FROM programs ORDER BY rowid")
        for structure, digest, source, reason, seen in rows:
            programs.setdefault(structure, []).append(ProgramEntry(digest, source, reason, seen))
        entries = []
        for row in self._query(f"{_SELECT_RECORDS} ORDER BY rowid"):
            record = self._record(row)
            structure = record.outline.structure
            promoted = [name for _, name in sorted(record.promoted.items())]
            entries.append(StructureEntry(structure, record.models, promoted, programs.get(structure, [])))
        return entries

    def clear(self) -> None:
        with self.locked():
            self._query("DELETE FROM structures")
            self._query("DELETE FROM programs")
            self._query("DELETE FROM files")
            self._query("DELETE FROM plans")


def _code(error: sqlite3.Error) -> str:
    """Return the name of SQLite's error code. Python gives none where it cannot decode a column's text."""
    return getattr(error, "sqlite_errorname", "SQLITE_ERROR")


def _create_missing_tables(connection: sqlite3.Connection) -> None:
    [version] = connection.execute("PRAGMA user_version").fetchone()
    if version == 0:
        for statement in _TABLES:
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id={_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version={VERSION}")
    for statement in _OPTIONAL_TABLES:
        connection.execute(statement)
