"""Words the failures of the operating system, so that none is blamed on a model."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracefold.errors import TracefoldError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_RAISE_THE_LIMIT = "Raise the limit on open files (ulimit -n)."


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
