"""tracefold beside other optimizers: whole processes, in turn, in one environment.

Usage: peers.py CORPUS [MODEL...]
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import TRACEFOLD, Usage, median, table, usage

ROUNDS = 3
OURS, VERIFIED, OFFLINE = "tracefold", "tracefold, verified", "onnxruntime"
_SCRIPTS = {
    "onnxslim": "import onnxslim; onnxslim.slim(source, target)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(onnx.load(source))[0], target)",
    "onnxscript": "import onnx_ir, onnxscript.optimizer as o; onnx_ir.save(o.optimize(onnx_ir.load(source)), target)",
    "polygraphy": "import onnx; from polygraphy.backend.onnx import fold_constants as f; "
    "onnx.save(f(onnx.load(source)), target)",
    OFFLINE: "import onnxruntime as r; o = r.SessionOptions(); o.optimized_model_filepath = target; "
    "o.graph_optimization_level = r.GraphOptimizationLevel.ORT_ENABLE_BASIC; r.InferenceSession(source, o)",
}
_COMPILE = "import compileall, {0}; compileall.compile_dir({0}.__path__[0], quiet=1)"
PYTHON_PEERS = [name for name in _SCRIPTS if name != OFFLINE]


def command(tool: str, source: Path, target: Path) -> list[object]:
    if tool in _SCRIPTS:
        return [sys.executable, "-c", f"import sys; source, target = sys.argv[1:]; {_SCRIPTS[tool]}", source, target]
    return [*TRACEFOLD, "optimize", source, "-o", target, "--verify" if tool == VERIFIED else "--no-verify"]


def judge(source: Path, target: Path) -> dict[str, Any]:
    """Count a result's nodes, and compare it with its original on both sets of sample inputs."""
    dump = subprocess.run([*TRACEFOLD, "inspect", str(target), "--format", "json"], capture_output=True, check=True)
    nodes = json.loads(dump.stdout)["models"][0]["nodes"]
    for node in nodes:
        nodes += [inner for graph in node.get("subgraphs", ()) for inner in graph["nodes"]]
    samples = source.parent.glob(f"{source.stem}.inputs*.npz")
    agrees = all(usage([*TRACEFOLD, "verify", source, target, "--inputs", sample]).succeeded for sample in samples)
    return {"nodes": sum(node["op"] != "Constant" for node in nodes), "bytes": target.stat().st_size, "agrees": agrees}


def measure(source: Path) -> dict[str, dict[str, Any]]:
    runs: dict[str, list[Usage]] = {tool: [] for tool in (OURS, VERIFIED, *_SCRIPTS)}
    results: dict[str, dict[str, Any]] = {}
    for _ in range(ROUNDS):
        for tool in runs:
            with tempfile.TemporaryDirectory() as folder:
                runs[tool].append(usage(command(tool, source, target := Path(folder, "out.onnx"))))
                if tool not in results and runs[tool][-1].succeeded:
                    results[tool] = results[OURS] if tool == VERIFIED and OURS in results else judge(source, target)
    return {tool: result | median(runs[tool])._asdict() for tool, result in results.items()}


def main(corpus: Path, names: list[str]) -> None:
    sources = [corpus / f"{name}.onnx" for name in names] or sorted(corpus.glob("*.onnx"))
    for package in ("tracefold", "tracefold_cli"):  # As pip did for the peers. An editable install has no bytecode.
        subprocess.run([sys.executable, "-c", _COMPILE.format(package)], check=True)
    results = {}
    for source in sources:
        results[source.stem] = tools = measure(source)
        size = source.stat().st_size
        table(
            [f"{source.stem}, {size / 1e6:.0f} MB", "s", "MiB", "nodes", "MB added", "agrees"],
            (
                [
                    tool,
                    f"{r['seconds']:.2f}",
                    f"{r['mebibytes']:.0f}",
                    r["nodes"],
                    f"{(r['bytes'] - size) / 1e6:.2f}",
                    r["agrees"],
                ]
                for tool, r in tools.items()
            ),
        )

    def best(tools: dict[str, dict[str, Any]], key: str, among: list[str]) -> Any:
        return min((tools[tool][key] for tool in among if tool in tools), default=float("nan"))

    ratios = {name: tools[OURS]["nodes"] / best(tools, "nodes", list(_SCRIPTS)) for name, tools in results.items()}
    table(
        [
            "model",
            "nodes / best peer",
            "time / fastest Python peer",
            "time / onnxruntime",
            "verified / onnxslim, onnxsim",
        ],
        (
            [
                name,
                f"{ratios[name]:.2f}",
                f"{tools[OURS]['seconds'] / best(tools, 'seconds', PYTHON_PEERS):.2f}",
                f"{tools[OURS]['seconds'] / best(tools, 'seconds', [OFFLINE]):.2f}",
                f"{tools[VERIFIED]['seconds'] / best(tools, 'seconds', ['onnxslim', 'onnxsim']):.2f}",
            ]
            for name, tools in results.items()
        ),
    )
    print(f"\nGeometric mean of the node ratios: {statistics.geometric_mean(ratios.values()):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
