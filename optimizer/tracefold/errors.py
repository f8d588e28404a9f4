"""The exceptions that tracefold raises on purpose, and helpers for their wording."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_RAISE_THE_LIMIT = "Raise the limit on open files (ulimit -n)."
_MOST_SUGGESTED, _MOST_CHOICES = 3, 8
_LONGEST_DETAIL = 400  # characters of another library's error


class TracefoldError(Exception):
    """An error for bad input or failed I/O. The message gives the file, the cause and the next step."""

    def __init__(self, cause: str, *, file: object = None, hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.hint = hint

    def __str__(self) -> str:
        if self.file is None:
            return self._cause_and_hint()
        return f"{self.file}: {self._cause_and_hint()}"

    def _cause_and_hint(self) -> str:
        if "\n" in self.cause:
            return f"{self.cause}\n{self.hint}".rstrip()
        return f"{self.cause.rstrip('.')}. {self.hint}".rstrip()


class OptionError(TracefoldError, ValueError):
    """An error for an impossible value of an option, or for two options that contradict each other."""


class CheckError(TracefoldError):
    """An error for a failed verification or compile limit. `report` says what happened; no model was written."""

    def __init__(self, cause: str, *, file: object = None, hint: str = "", report: dict[str, Any] | None = None):
        super().__init__(cause, file=file, hint=hint)
        self.report = report or {}


def present(value: _T | None) -> _T:
    """Return a value that cannot be None here. If it is, that is a bug in tracefold and not the model's fault."""
    assert value is not None
    return value


def suggest(typed: str, names: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to what the user typed."""
    known = list(dict.fromkeys(names))
    if not known:
        return "There are none to choose from."
    nearest = _nearest(typed, known)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    choices = ", ".join(map(repr, known[:_MOST_CHOICES]))
    if len(known) > _MOST_CHOICES:
        choices += " and others"
    return f"Choose from {choices}."


def _nearest(typed: str, names: Sequence[str]) -> list[str]:
    """Return the names that are spelled like `typed`, or else those that contain it. Case does not count."""
    wanted = typed.strip("*?").lower()
    by_lowercase = {name.lower(): name for name in reversed(names)}
    found = difflib.get_close_matches(wanted, by_lowercase, n=_MOST_SUGGESTED, cutoff=0.5)
    if not found:
        found = [name for name in by_lowercase if wanted in name][:_MOST_SUGGESTED]
    return [by_lowercase[name] for name in found]


def counted(count: int, noun: str) -> str:
    """Return "1 compile" or "2 compiles"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def some(names: Sequence[str], most: int = 4) -> str:
    """Return the first few names, and how many more there are."""
    shown = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown


def brief(error: object) -> str:
    """Return another library's error as one line of reasonable length."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) > _LONGEST_DETAIL:
        return text[:_LONGEST_DETAIL] + "..."
    return text


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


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
