"""What `TraceCache` and lazy tensors add to the work that they run.

Usage: in_process.py CORPUS
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from measure import in_turn, table
from run_cost import session
from tracefold import TraceCache, lazy


def row(title: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object], repeats: int) -> list[object]:
    times = in_turn({"ours": ours, "theirs": theirs}, rounds=41, repeats=repeats)
    microseconds = [f"{seconds * 1e6:,.1f}" for seconds in times.values()]
    return [title, microseconds[0], peer, microseconds[1], f"{times['ours'] / times['theirs']:.2f}"]


def descent(weights: Any, gradient: Any, finish: Callable[[Any], object]) -> Callable[[], object]:
    """Return one step of an update whose step size decays."""
    steps = count()

    def step() -> object:
        nonlocal weights
        weights = weights - 0.1 * 0.999 ** next(steps) * gradient
        return finish(weights)

    return step


def rows(corpus: Path) -> Iterator[list[object]]:
    path, feed, cache = corpus / "minilm.onnx", dict(np.load(corpus / "minilm.inputs.npz")), TraceCache()
    bare = partial(session(path).run, None, feed)
    yield row("MiniLM, a handle's `run`", partial(cache.load(path).run, feed), "a bare session", bare, 3)
    yield row("MiniLM, `run(path)`", partial(cache.run, path, feed), "a bare session", bare, 3)
    for size, repeats in ((8, 200), (1024, 5)):
        weights, gradient = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        ours = descent(lazy.Tensor(weights).as_input(), lazy.Tensor(gradient), lazy.Tensor.numpy)
        yield row(f"Lazy update of {size} x {size}", ours, "numpy", descent(weights, gradient, id), repeats)


def in_process_table(corpus: Path) -> None:
    table(["Work", "Time, µs", "Beside", "Time, µs", "Ratio"], rows(corpus))


if __name__ == "__main__":
    in_process_table(Path(sys.argv[1]))
