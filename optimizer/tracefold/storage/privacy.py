"""Keeps a file as private as those that it was made from."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tracefold.options import PathLike


class Access(NamedTuple):
    """A file's mode and group, which say who besides its owner may read it."""

    mode: int
    group: int


OWNER_ONLY = Access(0o600, -1)


def access_of(paths: Iterable[PathLike]) -> set[Access]:
    """Return the access to each file. One that is gone may have been private, and counts as such."""
    found = set()
    for path in paths:
        try:
            status = os.stat(path)
            found.add(Access(status.st_mode, status.st_gid))
        except OSError:
            found.add(OWNER_ONLY)
    return found


def restrict(path: Path, limits: Iterable[Access]) -> None:
    """Take all permissions on a file from those who may not read under one of `limits`."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    for limit in limits:
        if not limit.mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
            if not limit.mode & stat.S_IRGRP or limit.group != status.st_gid:
                mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)
