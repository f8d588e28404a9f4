"""What promotion saves on 100 MiniLM variants that differ in their last two matrices, and when it stops paying.

Usage: promotion.py CORPUS
"""

from __future__ import annotations

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from in_process import in_process_table
from measure import TRACEFOLD, in_turn, table, usage
from run_cost import matrices, retrained, run_cost_table, session, write_variants
from tracefold import load_feeds
from tracefold.backends.openvino import import_openvino

VARIANTS = 100
Run = Callable[[Mapping[str, Any]], Any]


def compile_onnxruntime(path: Path) -> Run:
    compiled = session(path)
    return lambda feed: compiled.run(None, feed)[0]


def compile_openvino(core: Any, path: Path) -> Run:
    request = core.compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


def cached(paths: list[Path]) -> list[Path]:
    """Read the files once, so that no timing depends on whose turn it is to fetch them from the disk."""
    for path in paths:
        path.read_bytes()
    return paths


def compare(
    name: str, build: Callable[[Path], Run], paths: list[Path], out: Path, feed: dict[str, Any], own: float
) -> list[object]:
    entries = json.loads((out / "report.json").read_text())["models"]
    [program] = {entry["output"] for entry in entries}
    cached(paths)
    start = time.perf_counter()
    expected = [build(path)(feed) for path in paths]
    before = time.perf_counter() - start

    def from_feeds(load: Callable[[Path], Mapping[str, Any]]) -> float:
        start = time.perf_counter()
        run = build(out / program)
        results = [run({**feed, **load(out / entry["feeds"])}) for entry in entries]
        seconds = time.perf_counter() - start
        np.testing.assert_allclose(results, expected, atol=1e-4 * np.abs(expected).max())
        return seconds

    with_numpy, after, run = from_feeds(np.load), from_feeds(load_feeds), build(out / program)
    fed = feed | dict(np.load(out / entries[0]["feeds"]))
    times = in_turn({"baked": partial(build(paths[0]), feed), "promoted": partial(run, fed)}, rounds=31, repeats=5)
    slower = times["promoted"] - times["baked"]
    break_even = math.ceil(1 + (before - after) / VARIANTS / slower) if slower > 0 else "never"
    totals = [f"{before:.1f}", f"{after:.2f}", *(f"{before / t:.1f}" for t in (after, with_numpy, after + own))]
    return [name, *totals, *(f"{seconds * 1000:.1f}" for seconds in times.values()), break_even]


def variants_table(corpus: Path) -> None:
    feed = dict(np.load(corpus / "minilm.inputs.npz"))
    base = corpus / "minilm.onnx"
    last_two = matrices(onnx.load(base), "")[-2:]
    with tempfile.TemporaryDirectory() as name:
        paths, out = write_variants(base, last_two, retrained, VARIANTS, Path(name)), Path(name, "out")
        os.sync()  # Writing them back would slow whatever is timed first.
        unverified, own = (
            usage([*TRACEFOLD, "optimize", *cached(paths), "--promote", "-o", folder, flag])
            for folder, flag in ((Path(name, "unverified"), "--no-verify"), (out, "--verify"))
        )
        assert unverified.succeeded and own.succeeded
        print(f"tracefold's own work: {own.seconds:.1f} s, or {unverified.seconds:.1f} s without verification")
        backends: dict[str, Callable[[Path], Run]] = {
            "onnxruntime": compile_onnxruntime,
            "OpenVINO": partial(compile_openvino, import_openvino().Core()),
        }
        table(
            [
                "Backend",
                "Originals, s",
                "Promoted, s",
                "Speed-up",
                "With numpy.load",
                "With own work",
                "Baked run, ms",
                "Promoted run, ms",
                "Break-even runs",
            ],
            (compare(backend, build, paths, out, feed, own.seconds) for backend, build in backends.items()),
        )


if __name__ == "__main__":
    for part in (run_cost_table, variants_table, in_process_table):
        part(Path(sys.argv[1]))
