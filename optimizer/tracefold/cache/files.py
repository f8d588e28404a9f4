"""Remembers the models that were read from files, for as long as those files do not change."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from tracefold.compiler.compiler import Compiler
from tracefold.program.variant import Variant
from tracefold.storage.reader import ModelLike

_SECOND_NS = 10**9
# A file changed more recently than one tick of its clock could change again without its time showing it.
_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * _SECOND_NS


class _Stamp(NamedTuple):
    changed_ns: int
    inode: int
    size: int

    def is_settled_at(self, time_ns: int) -> bool:
        has_fractions = self.changed_ns % _SECOND_NS != 0
        return self.changed_ns < time_ns - (_TICK_NS if has_fractions else _COARSE_TICK_NS)


def _stamps(path: str, variant: Variant) -> list[_Stamp] | None:
    """Return the stamps of a model's files. Its own is found by its path, which may be a link that has changed."""
    try:
        statuses = [os.stat(path), *(file.stat() for file in variant.source.files[1:])]
    except OSError:
        return None
    return [_Stamp(max(each.st_mtime_ns, each.st_ctime_ns), each.st_ino, each.st_size) for each in statuses]


class FileCache:
    """Reads models, and keeps the latest few whose files have not changed since."""

    def __init__(self, compiler: Compiler, capacity: int) -> None:
        self._compiler, self._capacity = compiler, capacity
        self._lock = threading.Lock()
        self._known: OrderedDict[str, tuple[Variant, list[_Stamp]]] = OrderedDict()

    def read(self, model: ModelLike) -> tuple[Variant, bool]:
        """Return a model, and whether the same object will be returned again if its files do not change."""
        if not isinstance(model, str | os.PathLike):
            return self._compiler.read(model), False
        path, start = os.path.abspath(model), time.time_ns()
        known = self._known.get(path)
        if known is not None and _stamps(path, known[0]) == known[1]:
            return known[0], True
        variant = self._compiler.read(model)
        variant.identify()
        stamps = _stamps(path, variant)
        if not stamps or not all(stamp.is_settled_at(start) for stamp in stamps):
            return variant, False
        with self._lock:
            self._known[path] = (variant, stamps)
            if len(self._known) > self._capacity:
                self._known.popitem(last=False)
        return variant, True
