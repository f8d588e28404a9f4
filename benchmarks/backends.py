"""What one compile saves on IREE, OpenVINO and onnxruntime: LoRA fine-tunes of two MiniLM layers at 1x64.

Usage: backends.py CORPUS [--variants N] [--backend NAME] [--part compiles|runs|lazy]
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from measure import TRACEFOLD, in_turn, table
from run_cost import low_rank, matrices, write_variants
from tracefold import TraceCache, lazy, optimize
from tracefold.backends import BackendName, iree, openvino

BACKENDS: list[BackendName] = ["iree", "openvino", "onnxruntime"]
LAST_VALUE = "/encoder/layer.1/output/LayerNorm/Add_1_output_0"
STEPS, BAKED_STEPS = 200, 10
# Each peer is one process without tracefold's compiler. It compiles every model, and runs it once.
START = "import sys, numpy as np\ninputs, *paths = sys.argv[1:]\nfeed = dict(np.load(inputs))\n"
PEERS = {
    "iree": f"""
import pathlib, iree.runtime as rt
from tracefold.backends.iree import compile_file
for path in map(pathlib.Path, paths):
    compile_file(path, path.with_name("peer.vmfb"), {[*iree.FLAGS, iree.DATA_TILING]})
    module = rt.load_vm_flatbuffer(path.with_name("peer.vmfb").read_bytes(), driver="local-task")
    y = module.main(*feed.values()).to_host().copy()""",
    "openvino": f"""
from tracefold.backends.openvino import import_openvino
core = import_openvino().Core()
for path in paths:
    y = core.compile_model(path, "CPU", {openvino.PROPERTIES})(feed)[0]""",
    "onnxruntime": """
from tracefold.runtime_import import ort
for path in paths:
    [y] = ort.InferenceSession(path).run(None, feed)""",
}
END = "\nnp.save(inputs + '.npy', y)"


def prepare(corpus: Path, count: int, folder: Path) -> tuple[Path, list[Path], Path]:
    """Write the base, fine-tunes of rank 8 in its query and value matrices, and inputs."""
    base, inputs = folder / "base.onnx", folder / "inputs.npz"
    sizes = {"batch_size": 1, "sequence_length": 64}
    optimize(corpus / "minilm.onnx", base, keep_output=LAST_VALUE, dim=sizes, opset=18, verify=False)
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 64))
    np.savez(inputs, input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    return base, write_variants(base, matrices(onnx.load(base), "query", "value"), low_rank, count, folder), inputs


def timed(*command: object) -> tuple[float, bytes]:
    start = time.perf_counter()
    finished = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, finished.stdout


def compile_rows(backend: str, base: Path, paths: Sequence[Path], inputs: Path) -> Iterator[list[object]]:
    """Time a process with all fine-tunes but the last, and then one with the last and the same cache."""
    out, cache = base.with_name("out"), base.with_name(f"{backend}.cache")
    flags = ["--backend", backend, "--base", base, "--cache", cache, "--inputs", inputs, "--runs", 1, "-o", out]
    for title, given in ((f"{len(paths) - 1} fine-tunes", paths[:-1]), ("one more, in a second process", paths[-1:])):
        before, _ = timed(sys.executable, "-c", START + PEERS[backend] + END, inputs, *given)
        after, printed = timed(*TRACEFOLD, "run", *given, *flags, "--json", "-q")
        report = json.loads(printed)
        got = np.load(report["models"][-1]["outputs"])[LAST_VALUE]
        np.testing.assert_allclose(got, np.load(f"{inputs}.npy"), atol=1e-4 * np.abs(got).max())
        compiles = f"{report['compiles']} ({len(given)})"
        yield [backend, title, compiles, f"{before:.2f}", f"{after:.2f}", f"{before / after:.1f}"]


def run_row(backend: BackendName, base: Path, path: Path, inputs: Path) -> list[object]:
    feed = dict(np.load(inputs))
    caches = {"baked": TraceCache(backend=backend), "fed": TraceCache(backend=backend, base=base)}
    times = in_turn({name: partial(each.load(path).run, feed) for name, each in caches.items()}, rounds=101, repeats=5)
    baked, fed = times["baked"], times["fed"]
    return [backend, f"{baked * 1000:.2f}", f"{fed * 1000:.2f}", f"{fed / baked:.2f}"]


def descend(backend: BackendName, steps: int, promotes: bool) -> tuple[int, float]:
    """Return the compiles and the seconds of a linear regression whose step size decays."""
    data = np.random.default_rng(0).standard_normal((256, 17), np.float32)
    start, cache = time.perf_counter(), TraceCache(backend=backend)
    with lazy.using(cache), nullcontext() if promotes else lazy.no_promotion():
        x, y = lazy.Tensor(data[:, :16]), lazy.Tensor(data[:, 16:])
        w = lazy.Tensor(np.zeros((16, 1), np.float32)).as_input()
        for step in range(steps):
            w = w - 0.001 * 0.99**step * (x.T @ (x @ w - y))
            w.numpy()
    return cache.compiles, time.perf_counter() - start


def lazy_row(backend: BackendName) -> list[object]:
    (compiles, seconds), (_, baked) = descend(backend, STEPS, True), descend(backend, BAKED_STEPS, False)
    return [backend, compiles, f"{seconds:.2f}", f"{baked * STEPS / BAKED_STEPS:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--variants", type=int, default=20)
    parser.add_argument("--backend", action="append", choices=BACKENDS)
    parser.add_argument("--part", action="append", choices=["compiles", "runs", "lazy"])
    arguments = parser.parse_args()
    backends, parts = arguments.backend or BACKENDS, arguments.part or ["compiles", "runs", "lazy"]
    with tempfile.TemporaryDirectory() as folder:
        base, paths, inputs = prepare(arguments.corpus, arguments.variants + 1, Path(folder))
        if "compiles" in parts:
            heads = ["Backend", "Models", "Compiles (alone)", "Backend alone, s", "tracefold, s", "Times faster"]
            table(heads, (row for each in backends for row in compile_rows(each, base, paths, inputs)))
        if "runs" in parts:
            heads = ["Backend", "Baked run, ms", "With `--base`, ms", "Ratio"]
            table(heads, (run_row(each, base, paths[0], inputs) for each in backends))
    if "lazy" in parts:
        heads = ["Backend", "Compiles", f"{STEPS} steps, s", f"Compiling each step, s (from {BAKED_STEPS})"]
        table(heads, map(lazy_row, backends))


if __name__ == "__main__":
    main()
