"""Timing whole processes and printing tables. It imports little, as a child's peak memory starts at its parent's."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TRACEFOLD = [sys.executable, "-m", "tracefold_cli"]


class Usage(NamedTuple):
    seconds: float
    mebibytes: float
    succeeded: bool
    cpu_seconds: float  # with those of its children


def _resident(pid: int) -> int:
    """Return the KiB that a process and its descendants hold."""
    with suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return pages * os.sysconf("SC_PAGESIZE") // 1024 + sum(_resident(int(child)) for child in children)
    return 0


def usage(command: Sequence[object]) -> Usage:
    """Run a command. Its peak is the kernel's figure, or its sampled sum with its children if that is more."""
    start, samples, done = time.perf_counter(), [0], threading.Event()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(_resident(process.pid))

    threading.Thread(target=sample).start()
    _, process.returncode, used = os.wait4(process.pid, 0)
    done.set()
    seconds, peak = time.perf_counter() - start, max(used.ru_maxrss, *samples) / 1024
    return Usage(seconds, peak, process.returncode == 0, used.ru_utime + used.ru_stime)


def median(runs: Sequence[Usage]) -> Usage:
    return Usage(
        statistics.median(run.seconds for run in runs),
        max(run.mebibytes for run in runs),
        all(run.succeeded for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
    )


def in_turn(
    work: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return the median seconds of one call of each function. They take turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, function in work.items():
            function()  # Warm the caches that the others have emptied.
            start = clock()
            for _ in range(repeats):
                function()
            times[name].append((clock() - start) / repeats)
    return {name: statistics.median(values) for name, values in times.items()}


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n|" + " --- |" * len(heads), flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
