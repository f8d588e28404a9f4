"""--float16 on real models: size, error with real rounding, and time beside a plain run and onnxruntime's converter.

Usage: float16.py CORPUS [NAME...]

Any folder will do that has NAME.onnx with NAME.inputs.npz. The conversion does not see those inputs.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import TRACEFOLD, table, usage

PEER = """
import sys, onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def outputs_with_rounding(path: str, inputs: str) -> list[Any]:
    """Run a model with each float16 value of its main graph rounded, as float16 hardware would."""
    import numpy as np
    import onnx
    import onnxruntime

    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = model.graph
    halves = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:  # onnxruntime keeps the Casts around two Identity nodes.
                node.output[index] = f"{name}.wide"
                nodes.append(onnx.helper.make_node("Identity", [f"{name}.wide"], [f"{name}.rounded"]))
                nodes.append(onnx.helper.make_node("Identity", [f"{name}.rounded"], [name]))
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, dict(np.load(inputs))))


def print_error(original: str, converted: str, inputs: str) -> None:
    """Print the largest error of the first output, as a share of its largest value."""
    import numpy as np

    want, got = (outputs_with_rounding(path, inputs)[0] for path in (original, converted))
    if want.shape != got.shape:
        print("another length")
    else:
        print(f"{np.abs(want - got).max() / np.abs(want).max():.2%}" if np.isfinite(got).all() else "not finite")


def error(original: Path, converted: Path) -> str:
    """Return the error, from a process of its own, so that this one stays small."""
    command = [sys.executable, __file__, "--error", original, converted, original.with_suffix(".inputs.npz")]
    return (
        subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False).stdout.strip()
        or "does not run"
    )


def row(source: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.onnx"), Path(folder, "theirs.onnx")
        plain = usage([*TRACEFOLD, "optimize", source, "-o", Path(folder, "plain.onnx")])
        used = usage([*TRACEFOLD, "optimize", source, "-o", ours, "--float16"])
        if not used.succeeded:
            return [source.stem, "refused"]
        usage([sys.executable, "-c", PEER, source, theirs])
        [entry] = json.loads(Path(folder, "ours.report.json").read_text())["models"]
        return [
            source.stem,
            f"{entry['bytes']['after'] / entry['bytes']['before']:.3f}",
            sum(kept["op"] in LAYERS for kept in entry["kept_float32"]),
            error(source, ours),
            error(source, theirs),
            f"{used.seconds:.1f}",
            f"{used.seconds / plain.seconds:.1f}",
            f"{used.mebibytes:,.0f}",
        ]


if __name__ == "__main__":
    if sys.argv[1] == "--error":
        print_error(*sys.argv[2:])
    else:
        corpus = Path(sys.argv[1])
        names = sys.argv[2:] or [path.stem for path in sorted(corpus.glob("*.onnx")) if "int8" not in path.stem]
        heads = ["Model", "Size", "Layers in float32", "Error", "onnxruntime's converter", "Seconds"]
        table([*heads, "Times a plain run", "Peak MiB"], (row(corpus / f"{name}.onnx") for name in names))
