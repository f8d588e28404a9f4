"""Writes payloads to a file. A second thread transposes and hashes those to come, so no digest costs another pass."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import BinaryIO

from tracefold.errors import DISK_FULL
from tracefold.weights import spans
from tracefold.weights.blocks import CHUNK
from tracefold.weights.spans import Bytes, Payload, Span

_Batch = list[Span | Bytes]
_COPIED_IN_KERNEL = CHUNK // 16  # the least bytes of a span
_WORTH_A_THREAD = 8 * CHUNK  # the least bytes of a file
_BATCHES_AHEAD = 4


def write(pieces: Sequence[Payload], file: BinaryIO) -> None:
    batches = _batches(part for piece in pieces for part in _parts(piece))
    if sum(map(len, pieces)) >= _WORTH_A_THREAD:
        batches = _prefetched(batches)
    with closing(batches):
        for batch in batches:
            for part in batch:
                if isinstance(part, Span):
                    copied = _copy_in_kernel(part, file)
                    file.writelines(part.chunks(start=copied))
                else:
                    file.write(part)


def _parts(piece: Payload) -> Iterable[Span | Bytes]:
    """Return a piece as spans for the kernel to copy and bytes to write. Its digest is computed on the way."""
    if isinstance(piece, bytes):
        return [piece]
    if isinstance(piece, Span) and len(piece) >= _COPIED_IN_KERNEL:
        spans.digest(piece)
        return [piece]
    if piece.digest is None:
        return spans.hashed_chunks(piece)
    return piece.chunks()


def _batches(parts: Iterable[Span | Bytes]) -> Generator[_Batch]:
    batch: _Batch = []
    size = 0
    for part in parts:
        batch.append(part)
        size += len(part)
        if size >= CHUNK:
            yield batch
            batch, size = [], 0
    yield batch


def _prefetched(batches: Iterator[_Batch]) -> Generator[_Batch]:
    """Yield the same batches, while a second thread makes the next few."""
    with ThreadPoolExecutor(1) as pool:
        try:
            pending = deque(pool.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))
        except RuntimeError:  # The process may start no more threads.
            yield from batches
            return
        while (batch := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, batches, None))
            yield batch


def _copy_in_kernel(span: Span, target: BinaryIO) -> int:
    """Copy as much of a span as the system will, and return how much that was."""
    if not hasattr(os, "copy_file_range"):
        return 0
    target.flush()
    start, done = target.tell(), 0
    with span.source.opened() as file:
        descriptor = os.dup(file.fileno())  # The other thread reads the source meanwhile.
    try:
        while done < span.length:
            count = min(span.length - done, 64 * CHUNK)
            count = os.copy_file_range(descriptor, target.fileno(), count, span.offset + done, start + done)
            if not count:
                break
            done += count
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
    finally:
        os.close(descriptor)
    target.seek(start + done)
    return done
