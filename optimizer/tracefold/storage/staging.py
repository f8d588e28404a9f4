"""Makes output files appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tracefold.errors import TracefoldError, writing
from tracefold.storage.locks import locked, try_lock, uninterrupted
from tracefold.storage.privacy import Access, access_of, restrict
from tracefold.weights.spans import close_sources

_PREFIX = ".tracefold-staging-"
_SETTLED_SECONDS = 60  # A younger staging folder may be one that its run has yet to lock.


class Staging(ExitStack):
    """Files that are written in a hidden folder beside their place, and then renamed. Only the user can enter it."""

    def __init__(self, limits: Iterable[Access] = ()) -> None:
        """Start with no files. None will be more open than `limits`, or than the file that it replaces."""
        super().__init__()
        self.limits = set(limits)
        self._folders: dict[Path, Path] = {}

    def path(self, final: Path) -> Path:
        """Return where to write the file that `commit` will rename to `final`."""
        with writing(final):
            if _is_special(final):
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
            self.enter_context(try_lock(folder))
        _remove_abandoned_folders(parent)
        return folder

    def commit(self, finals: Sequence[Path], durable: bool = False) -> None:
        """Rename the staged files in order. `durable` flushes them to the disk first."""
        self._prepare(finals, durable)
        with locked(final.parent for final in finals):
            self._swap(finals, remove_first=())

    def _prepare(self, finals: Sequence[Path], durable: bool) -> None:
        """Make the staged files ready to be renamed. Each gets the permissions of the file that it replaces."""
        if sys.platform == "win32":
            close_sources()  # Windows cannot replace an open file.
        for final in finals:
            with writing(final):
                if durable:
                    with self.path(final).open("rb+") as file:
                        os.fsync(file.fileno())
                if final.is_file():
                    with suppress(FileNotFoundError):  # Another run is replacing it.
                        _copy_access(final, self.path(final))
                restrict(self.path(final), self.limits)

    def _swap(self, finals: Sequence[Path], remove_first: Iterable[Path]) -> None:
        """Move old files away and the staged ones in. A failure or a signal leaves all the old or all the new."""
        moves: list[tuple[Path, Path]] = []
        removed: list[Path] = []
        can_undo = True
        try:
            with uninterrupted():
                for path in filter(os.path.lexists, remove_first):
                    aside = self.path(path).with_name(f"{_PREFIX}replaced-{len(removed)}")
                    removed.append(aside)
                    with writing(path):
                        path.replace(aside)
                    moves.append((path, aside))
                for final in finals:
                    staged, overwrites = self.path(final), os.path.lexists(final)
                    with writing(final):
                        staged.replace(final)
                    moves.append((staged, final))
                    if overwrites:  # The old file is gone, and the new one may need those before it.
                        can_undo = False
        except BaseException:
            if can_undo:
                _undo(moves)
            raise
        for path in removed:
            with suppress(OSError):
                path.unlink()


def _copy_access(old: Path, new: Path) -> None:
    """Give a file the mode and the group of another. If the group cannot be set, it gets no permissions."""
    shutil.copymode(old, new)
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, old.stat().st_gid)
    restrict(new, access_of([old]))


def _remove_abandoned_folders(parent: Path) -> None:
    """Remove the staging folders of runs that were killed. A run that is alive holds the lock of its own."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _SETTLED_SECONDS:
                with try_lock(folder):
                    shutil.rmtree(folder)


def _undo(moves: Sequence[tuple[Path, Path]]) -> None:
    with uninterrupted(), suppress(OSError):
        for origin, place in reversed(moves):
            place.replace(origin)


def _is_special(path: Path) -> bool:
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except OSError:
        return False


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
