"""Calls a function in a child process, so that a compiler that crashes or hangs costs only that child."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from tracefold import limits
from tracefold.errors import TracefoldError

_Result = TypeVar("_Result")


class ChildError(Exception):
    """A call that failed. Its text is the exception's, or says how the child ended."""

    def __init__(self, reason: str, log: str = "", is_timeout: bool = False) -> None:
        super().__init__(reason)
        self.log, self.is_timeout = log, is_timeout  # The log is what the child printed.


def in_child(call: Callable[[], _Result], data_bytes: int) -> _Result:
    """Return the result of a call that can be pickled. The time that it may take grows with `data_bytes`."""
    seconds = limits.compile_seconds(data_bytes)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))}
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()"]
    try:
        child = subprocess.run(command, input=pickle.dumps(call), capture_output=True, timeout=seconds, env=environment)
    except subprocess.TimeoutExpired:
        reason = f"it takes more than {seconds:.3g} s (TRACEFOLD_LIMIT_SCALE raises the limit)"
        raise ChildError(reason, is_timeout=True) from None
    log = child.stderr.decode(errors="replace")
    if child.returncode or not child.stdout:
        status = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
        raise ChildError(f"it crashed ({status})", log)
    result: _Result
    result, error = pickle.loads(child.stdout)
    if error is not None:
        raise ChildError(error, log)
    return result


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a compiler prints must not mix with the reply.
    reply: tuple[object, str | None]
    try:
        reply = (pickle.load(sys.stdin.buffer)(), None)
    except TracefoldError as error:
        reply = (None, error.cause)
    except Exception as error:
        reply = (None, str(error) or type(error).__name__)
    pickle.dump(reply, replies)
    replies.flush()
    os._exit(0)  # Tearing a compiler down takes time, and may crash.
