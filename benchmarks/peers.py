"""tracefold beside other optimizers: whole processes, in turn, in one environment.

Usage: peers.py CORPUS [MODEL...]
"""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from measure import TRACEFOLD, Usage, in_turn, median, table, usage

ROUNDS, SECONDS_EACH = 5, 6  # A tool drops out of the turns once it has had this long.
FLAG_ROUNDS, WITH_FLAGS = 3, ("bert", "resnet50")
OURS, VERIFIED, OFFLINE = "tracefold", "tracefold, verified", "onnxruntime"
SCRIPTS = {
    "onnxslim": "import onnxslim; onnxslim.slim(source, target)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(onnx.load(source))[0], target)",
    "onnxscript": "import onnx_ir, onnxscript.optimizer as o; onnx_ir.save(o.optimize(onnx_ir.load(source)), target)",
    "polygraphy": "import onnx; from polygraphy.backend.onnx import fold_constants as f; "
    "onnx.save(f(onnx.load(source)), target)",
    OFFLINE: "import onnxruntime as r; o = r.SessionOptions(); o.optimized_model_filepath = target; "
    "o.graph_optimization_level = r.GraphOptimizationLevel.ORT_ENABLE_BASIC; r.InferenceSession(source, o)",
}
_COMPILE = "import compileall, {0}; compileall.compile_dir({0}.__path__[0], quiet=1)"
PYTHON_PEERS = [name for name in SCRIPTS if name != OFFLINE]
TOOLS = [OURS, VERIFIED, *SCRIPTS]


class Judged(NamedTuple):
    nodes: int
    bytes_added: int
    agrees: bool


Results = dict[str, tuple[Usage, Judged]]  # by tool


def command(tool: str, source: Path, target: Path) -> list[object]:
    if tool in SCRIPTS:
        return [sys.executable, "-c", f"import sys; source, target = sys.argv[1:]; {SCRIPTS[tool]}", source, target]
    flags = ["--strip-metadata", "--verify" if tool == VERIFIED else "--no-verify"]  # Most peers drop it unasked.
    return [*TRACEFOLD, "optimize", source, "-o", target, *flags]


def judge(source: Path, target: Path) -> Judged:
    """Count a result's nodes, and compare it with its original on both sets of sample inputs."""
    dump = subprocess.run([*TRACEFOLD, "inspect", str(target), "--format", "json"], capture_output=True, check=True)
    nodes = json.loads(dump.stdout)["models"][0]["nodes"]
    for node in nodes:
        nodes += [inner for graph in node.get("subgraphs", ()) for inner in graph["nodes"]]
    samples = [source.with_suffix(suffix) for suffix in (".inputs.npz", ".inputs2.npz")]
    agrees = all(usage([*TRACEFOLD, "verify", source, target, "--inputs", sample]).succeeded for sample in samples)
    added = target.stat().st_size - source.stat().st_size
    return Judged(sum(node["op"] != "Constant" for node in nodes), added, agrees)


def measure(source: Path) -> Results:
    """Return the results of the tools that succeed."""
    runs: dict[str, list[Usage]] = {tool: [] for tool in TOOLS}
    judged: dict[str, Judged] = {}
    for _ in range(ROUNDS):
        for tool in (tool for tool in TOOLS if sum(run.seconds for run in runs[tool]) < SECONDS_EACH):
            with tempfile.TemporaryDirectory() as folder:
                runs[tool].append(usage(command(tool, source, target := Path(folder, "out.onnx"))))
                if tool not in judged and runs[tool][-1].succeeded:
                    judged[tool] = judge(source, target) if tool != VERIFIED else judged[OURS]
    return {tool: (used, judged[tool]) for tool in TOOLS if (used := median(runs[tool])).succeeded}


def show(title: str, results: dict[str, Results], cell: Callable[[Usage, Judged], str], tools: list[str]) -> None:
    rows = ([name, *(cell(*of[tool]) if tool in of else "failed" for tool in tools)] for name, of in results.items())
    table([title, *tools], rows)


def fewest_nodes(results: Results) -> int:
    return min(results[peer][1].nodes for peer in SCRIPTS if peer in results)


def ratios(results: Results) -> list[float]:
    def seconds(tool: str, peers: list[str]) -> float:
        fastest = min((results[peer][0].seconds for peer in peers if peer in results), default=math.nan)
        return results[tool][0].seconds / fastest

    speeds = [seconds(OURS, [OFFLINE]), seconds(OURS, PYTHON_PEERS), seconds(VERIFIED, PYTHON_PEERS)]
    return [*speeds, results[OURS][1].nodes / fewest_nodes(results)]


def at_opset_23(source: Path, results: Results) -> list[object]:
    """The peers keep the model's own opset."""
    import numpy as np  # Only now, as the memory of this process would count for the tools that it starts.

    from run_cost import session

    feed, fewest = dict(np.load(source.with_suffix(".inputs.npz"))), fewest_nodes(results)
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "out.onnx")
        if not usage([*TRACEFOLD, "optimize", source, "-o", target, "--opset", 23, "--verify"]).succeeded:
            return [source.stem, "refused", "", "", ""]
        nodes = json.loads(target.with_suffix(".report.json").read_text())["models"][0]["nodes"]["after"]
        runs = {str(path): partial(session(path).run, None, feed) for path in (target, source)}
        times = in_turn(runs, rounds=5 if source.stem in ("vit", "whisper_tiny") else 21)
    return [source.stem, nodes, f"{nodes / fewest:.2f}", *(f"{seconds * 1000:.1f}" for seconds in times.values())]


def flag_costs(source: Path) -> list[object]:
    """Return the time of the verified command with each flag, over its time without."""

    def seconds(*arguments: object) -> float:
        used = median([usage([*TRACEFOLD, "optimize", *arguments, "-o", f"{folder}/out/"]) for _ in range(FLAG_ROUNDS)])
        return used.seconds if used.succeeded else math.nan

    with tempfile.TemporaryDirectory() as folder:
        fixed = Path(folder, "fixed.onnx")
        usage([*TRACEFOLD, "optimize", source, "-o", fixed, "--dim", "batch=1", "--no-verify"])
        plain = seconds(source)
        costs = [seconds(source, "--opset", 23) / plain, seconds(source, "--promote") / plain]
        costs.append(seconds(fixed, "--dynamic-batch") / seconds(fixed))
    return [source.stem, *(f"{cost:.1f}" for cost in costs)]


def show_targets(results: dict[str, Results]) -> None:
    shares = [ratios(found)[2] for found in results.values()]
    peak = max(found[VERIFIED][0].mebibytes for found in results.values())
    rows = [
        ("Time, of the fastest Python peer's: geometric mean", f"{statistics.geometric_mean(shares):.2f}", 0.35),
        ("The same, on the worst model", f"{max(shares):.2f}", 0.6),
        ("Peak MiB on any model", f"{peak:.0f}", 300),
    ]
    table(["Verified", "Measured", "Target"], rows)


def main(corpus: Path, names: list[str]) -> None:
    sources = [corpus / f"{name}.onnx" for name in names] or sorted(corpus.glob("*.onnx"), key=os.path.getsize)
    for package in ("tracefold", "tracefold_cli"):  # As pip did for the peers. An editable install has no bytecode.
        subprocess.run([sys.executable, "-c", _COMPILE.format(package)], check=True)
    results = {}
    for source in sources:
        results[name := f"{source.stem}, {source.stat().st_size / 1e6:.0f} MB"] = found = measure(source)
        print(name, *(f"{tool} {used.seconds:.2f} s" for tool, (used, _) in found.items()), sep="; ", file=sys.stderr)
    once = [tool for tool in TOOLS if tool != VERIFIED]
    show("Seconds", results, lambda used, _: f"{used.seconds:.2f}", TOOLS)
    show("Peak MiB", results, lambda used, _: f"{used.mebibytes:,.0f}", TOOLS)
    show("Nodes", results, lambda _, found: f"{found.nodes:,}" + " (differs)" * (not found.agrees), once)
    show("MB added", results, lambda _, found: f"{found.bytes_added / 1e6:.2f}", once)
    heads = ["Of onnxruntime", "Of the fastest Python peer", "Verified, of that peer", "Of the fewest nodes"]
    rows = {name: ratios(found) for name, found in results.items()}
    rows["Geometric mean"] = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    table(["Model", *heads], ([name, *(f"{ratio:.2f}" for ratio in row)] for name, row in rows.items()))
    show_targets(results)
    heads = ["Time over the plain verified run (target: 2)", "`--opset 23`", "`--promote`", "`--dynamic-batch`"]
    table(heads, (flag_costs(source) for source in sources if source.stem in WITH_FLAGS))
    heads = ["Model", "Nodes with `--opset 23`", "Of the fewest", "Run, ms", "Original, ms"]
    table(heads, map(at_opset_23, sources, results.values()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
