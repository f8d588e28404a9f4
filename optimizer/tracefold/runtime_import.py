"""Imports onnxruntime with its telemetry off. Every other module takes `ort` from here."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tracefold.errors import TracefoldError

__all__ = ["OLDEST", "ort", "require_supported_version"]

OLDEST = (1, 32)  # Earlier ones get the signs, maxima and minima of large int64 values wrong.
_SWITCH = "ORT_DISABLE_TELEMETRY"


@contextmanager
def _telemetry_off() -> Iterator[None]:
    """Set the variable for the block, unless the user has given it a value. onnxruntime reads it as it is imported."""
    given = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = given or "1"
    try:
        yield
    finally:
        if given is None:
            del os.environ[_SWITCH]
        else:
            os.environ[_SWITCH] = given


with _telemetry_off():
    import onnxruntime as ort


def require_supported_version() -> None:
    """Refuse an old onnxruntime. pip checks only the CPU build, and another build may have taken its place."""
    if tuple(map(int, re.findall(r"\d+", ort.__version__)[:2])) < OLDEST:
        raise TracefoldError(f"onnxruntime {ort.__version__} is too old; install {OLDEST[0]}.{OLDEST[1]} or later")
