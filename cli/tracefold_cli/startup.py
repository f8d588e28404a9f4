"""Sets up the process for a short run. These are choices for a whole process, so the library makes none."""

from __future__ import annotations

import gc
import os
import signal
import sys
from types import FrameType


def treat_signals_as_interrupts() -> None:
    """Clean up after `kill` and after a closed terminal as after Ctrl-C. Under nohup, SIGHUP stays ignored."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _interrupt_once)


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt, and ignore the signal from now on, as a closing terminal hangs up twice."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def tune_for_short_run() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Few runs use BLAS, and its threads spin as they start.
    gc.set_threshold(200_000, 1, 1)  # Graphs are many small objects that live long; rescanning them is waste.


def skip_final_collection() -> None:
    """Freeze all objects, so that the interpreter does not walk every graph once more on its way out."""
    if "iree.runtime" not in sys.modules:  # It would print a page on the objects that were not freed.
        gc.freeze()
