"""The cache folder, which keeps compiled programs and what promotion has learned between processes.

All lies in a subfolder that is named after the format's version, and that only the user can enter:

    history.db        what promotion has learned
    programs/KEY/     a program's files, and their digests. It appears by a rename, and is dated by its last use.
    locks/K/          locked while a program whose key starts with K is looked for or compiled
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import xxhash

import tracefold
from tracefold.errors import TracefoldError, writing
from tracefold.history.database import DamagedHistoryError, StoredHistory
from tracefold.options import PathLike
from tracefold.storage.locks import locked
from tracefold.storage.privacy import OWNER_ONLY, restrict
from tracefold.storage.staging import Staging

VERSION = 1
_DIGESTS = "digests.json"
_STRUCTURES_KEPT = 256
_CPU_FIELDS = r"(?m)^(?:vendor_id|cpu family|model|model name|flags|Features|CPU implementer|CPU part|isa)\s*:.*"
_Result = TypeVar("_Result")


class CacheFolder:
    """A cache on disk that many processes may share. Beyond `limit` bytes, the least recently used programs go."""

    def __init__(self, path: PathLike, limit: int) -> None:
        self._given, self._limit = Path(path).absolute(), limit
        self._root = self._given / f"tracefold-{VERSION}"
        self._programs, self._history = self._root / "programs", self._root / "history.db"
        self._open()

    def _open(self) -> None:
        """Make the folders that are missing, and refuse those into which another user could put code."""
        if self._given.exists() and not self._given.is_dir():
            raise TracefoldError("is not a folder", file=self._given, hint="Name a folder for the cache.")
        for folder in (self._given, self._root, self._programs):
            with writing(folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                status = folder.stat()
            if sys.platform == "win32":
                continue
            if status.st_uid != os.geteuid():
                raise _refusal(folder, "it belongs to another user", "Name a folder of your own.")
            if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise _refusal(folder, "others can write to it", "Name a private folder, or run `chmod go-w` on it.")

    def fetch(self, key: object, save: Callable[[Path], None], load: Callable[[Path], _Result]) -> _Result:
        """Return what `load` makes of the files under a JSON key. If none are there whole, `save` writes them first."""
        name = hashlib.sha256(json.dumps([tracefold.__version__, _cpu(), key]).encode()).hexdigest()[:32]
        entry, lock = self._programs / name, self._root / "locks" / name[:2]
        self._open()
        with writing(lock):
            lock.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with locked([lock]):
                with suppress(OSError, ValueError, TracefoldError):  # It is missing, damaged, or being evicted.
                    if json.loads((entry / _DIGESTS).read_bytes()) == _digests(entry):
                        os.utime(entry)
                        return load(entry)
                return self._add(entry, save, load)
        finally:
            self._evict()

    def _add(self, entry: Path, save: Callable[[Path], None], load: Callable[[Path], _Result]) -> _Result:
        shutil.rmtree(entry, ignore_errors=True)
        with Staging() as staging, writing(entry):
            staged = staging.path(self._root / entry.name)
            staged.mkdir(0o700)
            save(staged)
            loaded = load(staged)
            (staged / _DIGESTS).write_text(json.dumps(_digests(staged)), encoding="ascii")
            for file in staged.iterdir():
                restrict(file, [OWNER_ONLY])
            if _size(staged) <= self._limit:
                with suppress(OSError):  # Where folders cannot be locked, another process may have been first.
                    staged.rename(entry)
            return loaded

    def _evict(self) -> None:
        entries = []
        for entry in self._programs.glob("*"):
            with suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, _size(entry), entry))
        total = 0
        for _, size, entry in sorted(entries, reverse=True):
            total += size
            if total > self._limit:
                shutil.rmtree(entry, ignore_errors=True)

    def with_history(self, use: Callable[[StoredHistory], _Result]) -> _Result:
        """Call a function with the history as it is now. A damaged one is started anew."""
        self._open()
        try:
            return use(StoredHistory(self._history))
        except DamagedHistoryError:
            with writing(self._history):
                self._history.unlink(missing_ok=True)
            return use(StoredHistory(self._history))

    def learn(self, history: StoredHistory) -> None:
        """Save what a history has observed. Of two processes that saw one structure, the later one's view stays."""
        with suppress(DamagedHistoryError), history.locked([OWNER_ONLY]):
            history.save([])
            history.keep_latest(_STRUCTURES_KEPT)


def _refusal(folder: Path, why: str, hint: str) -> TracefoldError:
    return TracefoldError(f"cannot be the cache, which holds code that will be run: {why}", file=folder, hint=hint)


def _digests(entry: Path) -> dict[str, str]:
    """Return the digest of each of an entry's files, and its key."""
    found = {"": entry.name}
    for path in entry.iterdir():
        if path.name != _DIGESTS:
            with path.open("rb") as file:
                found[path.name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return found


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in entry.iterdir())


@cache
def _cpu() -> list[str]:
    """Return the processor's model and features. Where the system does not tell them, the machine's name stands in."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            fields = sorted(set(re.findall(_CPU_FIELDS, file.read())))
    except OSError:
        fields = []
    return [sys.platform, platform.machine(), *(fields or [platform.processor(), platform.node()])]
