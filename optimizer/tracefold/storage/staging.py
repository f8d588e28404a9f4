"""Makes output files appear whole or not at all."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracefold.errors import TracefoldError
from tracefold.storage.spans import close_sources

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PREFIX = ".tracefold-staging-"
_SETTLED_SECONDS = 60


class Staging(ExitStack):
    """Files are written under their final names in a hidden folder beside their place, then renamed."""

    def __init__(self) -> None:
        super().__init__()
        self._folders: dict[Path, Path] = {}

    def path(self, final: Path) -> Path:
        """Return where to write the file that `commit` will rename to `final`."""
        with writing(final):
            if final.exists() and not final.is_file():
                raise TracefoldError("is not a regular file", file=final, hint="Choose another output name.")
            if final.parent not in self._folders:
                self._folders[final.parent] = self._make_folder(final.parent)
        return self._folders[final.parent] / final.name

    def _make_folder(self, parent: Path) -> Path:
        for missing in reversed([folder for folder in (parent, *parent.parents) if not folder.exists()]):
            missing.mkdir(exist_ok=True)
            self.callback(_remove_if_empty, missing)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(OSError):
            self.enter_context(_locked(folder))
        for other in parent.glob(f"{_PREFIX}*"):  # left by runs that were killed
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _SETTLED_SECONDS:
                    with _locked(other):
                        shutil.rmtree(other)
        return folder

    def commit(self, finals: Sequence[Path], remove_first: Iterable[Path] = (), durable: bool = False) -> None:
        """Remove some files, then rename the staged ones in order. `durable` flushes them to the disk first."""
        if sys.platform == "win32":
            close_sources()
        for final in finals:
            with writing(final):
                if durable:
                    with self.path(final).open("rb+") as file:
                        os.fsync(file.fileno())
                if final.is_file() and not final.is_symlink():
                    shutil.copymode(final, self.path(final))
        for path in remove_first:
            with writing(path):
                path.unlink(missing_ok=True)
        for final in finals:
            with writing(final):
                self.path(final).replace(final)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that ends with the process; raise OSError if it is taken or there are no such locks."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "folders cannot be locked")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error that names `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in DISK_FULL
        hint = "Free some space or write to another disk." if full else "Choose a place that you can write to."
        raise TracefoldError(f"cannot be written: {error.strerror or error}", file=path, hint=hint) from error
