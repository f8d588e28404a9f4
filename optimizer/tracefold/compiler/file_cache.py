"""Remembers the models that were read from files, for as long as those files do not change."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from tracefold.compiler.compiler import Compiler
from tracefold.compiler.source import SourceModel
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


def _stamps(path: str, source: SourceModel) -> list[_Stamp] | None:
    """The model is found by its path, which may be a link that now leads elsewhere."""
    try:
        statuses = [os.stat(path), *(file.stat() for file in source.file.files[1:])]
    except OSError:
        return None
    return [_Stamp(max(each.st_mtime_ns, each.st_ctime_ns), each.st_ino, each.st_size) for each in statuses]


class FileCache:
    def __init__(self, compiler: Compiler, capacity: int) -> None:
        self._compiler, self._capacity = compiler, capacity
        self._lock = threading.Lock()
        self._known: OrderedDict[str, tuple[SourceModel, list[_Stamp]]] = OrderedDict()

    def read(self, model: ModelLike) -> tuple[SourceModel, bool]:
        """Also return whether the same object will be returned again if the model does not change."""
        if not isinstance(model, str | os.PathLike):
            return self._compiler.read(model), False
        path, start = os.path.abspath(model), time.time_ns()
        known = self._known.get(path)
        if known is not None and _stamps(path, known[0]) == known[1]:
            return known[0], True
        source = self._compiler.read(model)
        source.drop_graph()
        stamps = _stamps(path, source)
        if not stamps or not all(stamp.is_settled_at(start) for stamp in stamps):
            return source, False
        with self._lock:
            self._known[path] = (source, stamps)
            if len(self._known) > self._capacity:
                self._known.popitem(last=False)
        return source, True
