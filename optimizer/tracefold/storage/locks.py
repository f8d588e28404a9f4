"""Keeps other runs and signals out of a step that must not be split."""

from __future__ import annotations

import errno
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SLICE_SECONDS = 0.05  # of a wait; signals are handled between two slices
QUIET_SECONDS = 1.0  # A shorter wait is not reported.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_logger = logging.getLogger("tracefold")


class Wait:
    """A wait for a lock, which is logged once if it lasts."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._told = False

    def has_lasted(self, seconds: float) -> None:
        if seconds >= QUIET_SECONDS and not self._told:
            self._told = True
            _logger.warning("%s: waiting for another run or program that has it locked", self._path)


@contextmanager
def try_lock(folder: Path) -> Iterator[None]:
    """Hold a lock that ends with the process, and keeps out its other threads too.

    Raise BlockingIOError if it is taken, and another OSError if there are no such locks.
    """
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
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Wait for the lock of each folder. All runs take them in one order, so none waits for another for ever."""
    distinct = {}
    for folder in folders:
        status = folder.stat()
        distinct[status.st_dev, status.st_ino] = folder
    with ExitStack() as held:
        for _, folder in sorted(distinct.items()):
            _wait_for(folder, held)
        yield


def _wait_for(folder: Path, held: ExitStack) -> None:
    wait, start = Wait(folder.absolute()), time.monotonic()
    while True:
        try:
            held.enter_context(try_lock(folder))
        except BlockingIOError:
            wait.has_lasted(time.monotonic() - start)
            time.sleep(SLICE_SECONDS)
        except OSError:  # Windows and some network file systems cannot lock a folder.
            return
        else:
            return


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, SIGTERM and SIGHUP until the block ends. Python interrupts only the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def remember(number: int, frame: object) -> None:
        received.append(number)

    try:
        with ExitStack() as handlers:
            for number in signal.Signals:
                if number.name not in _STOP_SIGNALS:
                    continue
                handler = signal.getsignal(number)
                if handler is not None:  # None is a handler from outside Python, which could not be put back.
                    handlers.callback(signal.signal, number, handler)
                    signal.signal(number, remember)
            yield
    finally:
        for pending in dict.fromkeys(received):
            signal.raise_signal(pending)
