"""References to byte ranges of files, and the means to read and copy them."""

from __future__ import annotations

import errno
import io
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from tracefold.errors import TracefoldError

Bytes = bytes | memoryview
CHUNK = 1 << 20
_MOST_OPEN = 64


class Source:
    """A file that spans point into.

    It is held open, so spans outlive the file's name. Past `_MOST_OPEN` files the oldest is closed and
    reopened on demand. A file that was changed in the meantime is an error, never different weights.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.RLock()
        self._file: io.RawIOBase | None = None
        status = os.fstat(self._open().fileno())
        self.size = status.st_size
        self._stamp = (status.st_size, status.st_mtime_ns)

    def _open(self) -> io.RawIOBase:
        if self._file is None:
            self._file = io.FileIO(self.path)
            self._closer = weakref.finalize(self, self._file.close)
            _open_sources.append(weakref.ref(self))
            if len(_open_sources) > _MOST_OPEN and (oldest := _open_sources.popleft()()):
                oldest.close()
        return self._file

    def close(self) -> None:
        """Give up the file handle, unless another thread is reading through it."""
        if self._lock.acquire(blocking=False):
            self._closer()
            self._file = None
            self._lock.release()

    @contextmanager
    def opened(self) -> Iterator[io.RawIOBase]:
        with self._lock:
            try:
                file = self._open()
            except OSError as error:
                raise self.changed() from error
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self._stamp:
                raise self.changed()
            yield file

    def changed(self) -> TracefoldError:
        return TracefoldError("changed while its weights were in use", file=self.path, hint="Run again.")

    def read(self, offset: int, length: int) -> npt.NDArray[np.uint8]:
        data = np.empty(length, np.uint8)
        view, done = data.data, 0
        with self.opened() as file:
            file.seek(offset)
            while done < length:
                count = file.readinto(view[done:])
                if not count:
                    raise self.changed()
                done += count
        return data


_open_sources: deque[weakref.ref[Source]] = deque()


def close_sources() -> None:
    """Close every source, for systems that cannot replace an open file."""
    while _open_sources:
        if source := _open_sources.popleft()():
            source.close()


class Spill(Source):
    """A nameless temporary file for large computed tensors."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir())
        self.size = 0
        self._lock = threading.RLock()
        self._file = None

    @contextmanager
    def opened(self) -> Iterator[io.RawIOBase]:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with the last span
                weakref.finalize(self, self._file.close)
            yield self._file

    def add(self, parts: Iterable[Bytes]) -> Span:
        start = self.size
        try:
            with self.opened() as file:
                for part in parts:
                    view = memoryview(part)
                    file.seek(self.size)
                    while view:
                        written = file.write(view) or 0
                        view = view[written:]
                        self.size += written
        except OSError as error:
            hint = "Free some space there, or point TMPDIR at another folder."
            raise TracefoldError(f"cannot hold folded weights: {error.strerror}", file=self.path, hint=hint) from error
        return Span(self, start, self.size - start)


@dataclass(frozen=True, slots=True)
class Span:
    source: Source
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length


Payload = Span | bytes


def read(payload: Payload, start: int = 0, length: int | None = None) -> Bytes:
    """Return a payload's bytes, or a part of them."""
    length = len(payload) - start if length is None else min(length, len(payload) - start)
    if isinstance(payload, Span):
        return payload.source.read(payload.offset + start, length).data
    return memoryview(payload)[start : start + length]


def chunks(payload: Payload, start: int = 0) -> Iterator[Bytes]:
    for offset in range(start, len(payload), CHUNK):
        yield read(payload, offset, CHUNK)


def copy(payload: Payload, target: BinaryIO) -> None:
    """Append a payload to a file: in the kernel where the system can, otherwise in chunks."""
    done = _copy_in_kernel(payload, target) if isinstance(payload, Span) and len(payload) >= CHUNK // 16 else 0
    for chunk in chunks(payload, done):
        target.write(chunk)


def _copy_in_kernel(span: Span, target: BinaryIO) -> int:
    if not hasattr(os, "copy_file_range") or isinstance(target, io.BytesIO):
        return 0
    target.flush()
    start, done = target.tell(), 0
    with span.source.opened() as file:
        try:
            while done < span.length:
                count = min(span.length - done, 64 * CHUNK)
                count = os.copy_file_range(file.fileno(), target.fileno(), count, span.offset + done, start + done)
                if not count:
                    break
                done += count
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
    target.seek(start + done)
    return done
