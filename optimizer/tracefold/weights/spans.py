"""References to byte ranges of files, and the means to read and hash them."""

from __future__ import annotations

import io
import math
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import numpy.typing as npt
import xxhash

from tracefold.errors import DISK_FULL, TracefoldError, unreadable, writing_hint
from tracefold.weights.blocks import CHUNK, Array, raw_blocks

Bytes = bytes | memoryview
_MOST_OPEN = 64
_SHARE_OF_LIMIT = 8
_HASHED_AT_ONCE = CHUNK // 2
_READ_BY_ELEMENT = 128  # Up to this many bytes of a transpose are read without computing all of it.
_hasher = xxhash.xxh3_128  # SHA-256 would take longer than all the rest of a run.


def _most_open() -> int:
    """Return how many sources may be open at once, and how many spills: a small share of what the process may open."""
    if sys.platform == "win32":
        return _MOST_OPEN
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return _MOST_OPEN
    return max(2, min(_MOST_OPEN, limit // _SHARE_OF_LIMIT))


class Source:
    """A file that spans point into.

    It is held open, so spans outlive the file's name. Past `_most_open()` files the oldest is closed and
    reopened on demand. A file that was changed in the meantime is an error, never different weights.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.RLock()
        self._file: io.RawIOBase | None = None
        with self._lock:
            status = os.fstat(self._open().fileno())
        self.size = status.st_size
        self._stamp = (status.st_size, status.st_mtime_ns)

    def _open(self) -> io.RawIOBase:
        """Return the file, opened. The caller holds the lock, or another thread could close it at once."""
        if self._file is None:
            close_sources(keep=_most_open() - 1)
            self._file = io.FileIO(self.path)
            self._closer = weakref.finalize(self, self._file.close)
            _open_sources[self] = None
        return self._file

    def close(self) -> None:
        """Give up the file handle, unless another thread is reading through it."""
        if self._lock.acquire(blocking=False):
            self._closer()
            self._file = None
            _open_sources.pop(self, None)
            self._lock.release()

    @contextmanager
    def opened(self) -> Iterator[io.RawIOBase]:
        with self._lock:
            try:
                file = self._open()
            except FileNotFoundError as error:
                raise self.changed() from error
            except OSError as error:
                raise unreadable(self.path, error) from error
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != self._stamp:
                raise self.changed()
            yield file

    def changed(self) -> TracefoldError:
        return TracefoldError("changed while its weights were in use", file=self.path, hint="Run again.")

    def read(self, offset: int, length: int) -> npt.NDArray[np.uint8]:
        data = np.empty(length, np.uint8)
        with self.opened() as file:
            file.seek(offset)
            self._fill(data.data, file)
        return data

    def digest(self, offset: int, length: int) -> str:
        """Hash a range of bytes. One small buffer serves for all of it, and so stays in the processor's cache."""
        state, buffer = _hasher(), np.empty(min(length, _HASHED_AT_ONCE), np.uint8).data
        with self.opened() as file:
            file.seek(offset)
            for start in range(0, length, _HASHED_AT_ONCE):
                part = buffer[: length - start]
                self._fill(part, file)
                state.update(part)
        return state.hexdigest()

    def _fill(self, buffer: memoryview, file: io.RawIOBase) -> None:
        while buffer:
            try:
                count = file.readinto(buffer)
            except OSError as error:
                raise unreadable(self.path, error) from error
            if not count:
                raise self.changed()
            buffer = buffer[count:]


_open_sources: weakref.WeakKeyDictionary[Source, None] = weakref.WeakKeyDictionary()  # the oldest first


def close_sources(keep: int = 0) -> None:
    """Close the oldest sources that nobody is reading, until only `keep` are open."""
    for reference in _open_sources.keyrefs():  # a copy, as other threads open and close files meanwhile
        source = reference()
        if source is not None and len(_open_sources) > keep:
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
                _open_spills.append(weakref.ref(self, _open_spills.remove))
            yield self._file

    def add(self, parts: Iterable[Bytes]) -> Span:
        state = _hasher()  # Hashing now spares reading it back.
        try:
            with self.opened() as file:
                start = self.size
                for part in parts:
                    view = memoryview(part)
                    state.update(view)
                    file.seek(self.size)
                    while view:
                        written = file.write(view) or 0
                        view = view[written:]
                        self.size += written
                return Span(self, start, self.size - start, state.hexdigest())
        except OSError as error:
            hint = writing_hint(error)
            if error.errno in DISK_FULL:
                hint = "Free some space there, or point TMPDIR at another folder."
            raise TracefoldError(f"cannot hold folded weights: {error.strerror}", file=self.path, hint=hint) from error


_open_spills: list[weakref.ref[Spill]] = []


def spill_for_model() -> Spill:
    """Return a new spill, or share the latest if many are open. A nameless file cannot be closed and reopened."""
    spills = list(_open_spills)
    if len(spills) >= _most_open():
        latest = spills[-1]()
        if latest is not None:
            return latest
    return Spill()


@dataclass(slots=True, unsafe_hash=True)
class Span:
    """A range of bytes in a file."""

    source: Source
    offset: int
    length: int
    digest: str | None = field(default=None, compare=False)  # once it is known

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, length: int) -> Bytes:
        return self.source.read(self.offset + start, length).data

    def chunks(self, start: int = 0) -> Iterator[Bytes]:
        for offset in range(start, self.length, CHUNK):
            yield self.read(offset, min(CHUNK, self.length - offset))


@dataclass(slots=True, eq=False)
class Transposed:
    """The transpose of the matrix in a span. It is computed when it is read, which is usually once, for writing."""

    span: Span
    rows: int  # of the matrix in the span
    width: int  # the bytes of one element
    digest: str | None = None

    def __len__(self) -> int:
        return self.span.length

    def read(self, start: int, length: int) -> Bytes:
        if length > _READ_BY_ELEMENT:
            return np.ascontiguousarray(self._array()).reshape(-1).view(np.uint8)[start : start + length].data
        first, skipped = divmod(start, self.width)
        stop = math.ceil((start + length) / self.width)
        data = b"".join(self._element(index) for index in range(first, stop))
        return data[skipped : skipped + length]

    def _element(self, index: int) -> Bytes:
        column, row = divmod(index, self.rows)  # in the matrix of the span
        row_bytes = len(self) // self.rows
        return self.span.read(row * row_bytes + column * self.width, self.width)

    def chunks(self) -> Iterator[Bytes]:
        return raw_blocks(self._array())

    def _array(self) -> Array:
        return np.frombuffer(self.span.read(0, len(self)), f"u{self.width}").reshape(self.rows, -1).T


Payload = Span | Transposed | bytes


def read(payload: Payload, start: int = 0, length: int | None = None) -> Bytes:
    """Return a payload's bytes, or a part of them."""
    available = len(payload) - start
    if length is None or length > available:
        length = available
    if isinstance(payload, bytes):
        return memoryview(payload)[start : start + length]
    return payload.read(start, length)


def chunks(payload: Payload) -> Iterator[Bytes]:
    if isinstance(payload, bytes):
        return (read(payload, offset, CHUNK) for offset in range(0, len(payload), CHUNK))
    return payload.chunks()


def hashed_chunks(payload: Span | Transposed) -> Iterator[Bytes]:
    """Yield a payload's chunks, and set its digest after the last."""
    state = _hasher()
    for chunk in payload.chunks():
        state.update(chunk)
        yield chunk
    payload.digest = state.hexdigest()


def digest(payload: Payload) -> str:
    """Return a 128-bit hash of the bytes."""
    if isinstance(payload, bytes):
        return _hasher(payload).hexdigest()
    if payload.digest is None and isinstance(payload, Span):
        payload.digest = payload.source.digest(payload.offset, payload.length)
    if payload.digest is None:
        for _ in hashed_chunks(payload):
            pass  # Reading to the end sets the digest.
    assert payload.digest is not None
    return payload.digest


def digest_of_array(array: Array) -> str:
    """Return the digest of an array's bytes in C order, without copying them."""
    return _hasher(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
