"""The CPU cores that this process may use, as `taskset`, a scheduler or a container's cpuset restricts them."""

from __future__ import annotations

import os
import sys
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def allowed_cpus() -> frozenset[int] | None:
    """Return the logical CPUs that this process is kept to, or None if it may use all."""
    if sys.platform != "linux":
        return None
    allowed = frozenset(os.sched_getaffinity(0))
    if len(allowed) >= os.sysconf("SC_NPROCESSORS_ONLN"):
        return None
    return allowed


def thread_count() -> int:
    """Return a session's `intra_op_num_threads`.

    With its default of 0, onnxruntime starts a thread for each physical core of the machine and pins it there, allowed
    or not. With any other count it pins nothing, so the threads inherit the affinity.
    """
    allowed = allowed_cpus()
    if allowed is None:
        return 0
    asked = os.environ.get("ORT_INTRA_OP_NUM_THREADS", "")  # onnxruntime reads this only in place of its default.
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), len(allowed))
    return len({_physical_core(cpu) for cpu in allowed})


def available() -> int:
    return thread_count() or os.cpu_count() or 1


def _physical_core(cpu: int) -> str:
    """Return a key that the hyperthreads of one core share."""
    try:
        return (_CPUS / f"cpu{cpu}" / "topology" / "thread_siblings_list").read_text(encoding="ascii")
    except OSError:
        return str(cpu)
