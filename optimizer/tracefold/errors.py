"""The exceptions that tracefold raises on purpose, and helpers for their wording."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_RAISE_THE_LIMIT = "Raise the limit on open files (ulimit -n)."


class TracefoldError(Exception):
    """Bad input or failed I/O. The message gives the file, the cause and the next step."""

    def __init__(self, cause: str, *, file: object = None, hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.hint = hint

    def __str__(self) -> str:
        where = "" if self.file is None else f"{self.file}: "
        if "\n" in self.cause:
            return f"{where}{self.cause}\n{self.hint}".rstrip()
        return f"{where}{self.cause.rstrip('.')}. {self.hint}".rstrip()


class OptionError(TracefoldError, ValueError):
    """An option has an impossible value, or two options contradict each other."""


class CheckError(TracefoldError):
    """Verification or the compile limit failed. `report` says what happened; no model was written."""

    def __init__(self, cause: str, *, file: object = None, hint: str = "", report: dict[str, Any] | None = None):
        super().__init__(cause, file=file, hint=hint)
        self.report = report or {}


def suggest(typed: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to what the user typed."""
    known = list(dict.fromkeys(names))
    if not known:
        return "There are none to choose from."
    core = typed.strip("*?").lower()
    lowered = {name.lower(): name for name in reversed(known)}
    close = difflib.get_close_matches(core, lowered, n=3, cutoff=0.5) or [n for n in lowered if core in n][:3]
    near = [lowered[name] for name in close]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, known[:8]))}{' and others' if len(known) > 8 else ''}."


def counted(count: int, noun: str) -> str:
    """Return "1 compile" or "2 compiles"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Sequence[str], most: int = 4) -> str:
    """Return the first few names, and how many more there are."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def brief(error: object) -> str:
    """Return another library's error as one line of reasonable length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def reading_hint(error: OSError) -> str:
    if error.errno in _NO_DESCRIPTORS:
        return _RAISE_THE_LIMIT
    if isinstance(error, FileNotFoundError):
        return "Check the path."
    if error.errno == errno.EIO:
        return "Check the disk."
    return "Check the path and its permissions."


def writing_hint(error: OSError) -> str:
    if error.errno in _NO_DESCRIPTORS:
        return _RAISE_THE_LIMIT
    if error.errno in DISK_FULL:
        return "Free some space or write to another disk."
    return "Choose a place that you can write to."


def unreadable(path: object, error: OSError) -> TracefoldError:
    return TracefoldError(f"cannot be read: {error.strerror or error}", file=path, hint=reading_hint(error))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names `path`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written: {error.strerror or error}"
        raise TracefoldError(cause, file=path, hint=writing_hint(error)) from error
