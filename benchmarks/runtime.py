"""How fast optimized models run in onnxruntime, with all its optimizations on, beside their originals.

Times are CPU time on one thread, which varies far less than the clock does.

Usage: runtime.py CORPUS [MODEL...]
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import tracefold
from measure import in_turn, table


def load(path: Path, fused: Path) -> tuple[Any, Counter[str]]:
    """Return a session, and the ops that are left after onnxruntime's own fusions."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(fused)
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(str(path), options)
    nodes = onnx.load(fused).graph.node
    return session, Counter(node.op_type for node in nodes if node.domain or "Normalization" in node.op_type)


def row(source: Path) -> list[object]:
    feed = dict(np.load(source.with_suffix(".inputs.npz")))
    with tempfile.TemporaryDirectory() as folder:
        tracefold.optimize(source, target := Path(folder, "out.onnx"), verify=False)
        (old, fused_before), (new, fused_after) = (load(path, Path(folder, "fused.onnx")) for path in (source, target))
    runs = {"old": partial(old.run, None, feed), "new": partial(new.run, None, feed)}
    times = in_turn(runs, rounds=21, clock=time.process_time)
    lost = ", ".join(f"{count} {op}" for op, count in (fused_before - fused_after).items()) or "none"
    return [source.stem, *(f"{t * 1000:.1f}" for t in times.values()), f"{times['new'] / times['old']:.2f}", lost]


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    sources = [corpus / f"{name}.onnx" for name in sys.argv[2:]] or sorted(corpus.glob("*.onnx"))
    table(["model", "original, ms", "optimized, ms", "ratio", "fused ops lost"], map(row, sources))
