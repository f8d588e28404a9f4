"""Nodes and bytes on the twelve families beside the best other optimizer, and --float16 on real models.

Usage: cleanup.py CORPUS FAMILIES
"""

from __future__ import annotations

import io
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path

from measure import TRACEFOLD, table, usage
from peers import SCRIPTS


def float16_rows(corpus: Path) -> Iterator[list[object]]:
    for name, flag in (("bert", "--no-verify"), ("bert", "--verify"), ("t5_encoder", "--verify")):
        with tempfile.TemporaryDirectory() as folder:
            used = usage([*TRACEFOLD, "optimize", corpus / f"{name}.onnx", "--float16", flag, "-o", f"{folder}/"])
            [entry] = json.loads(Path(folder, "report.json").read_text())["models"]
        sizes = f"{entry['bytes']['before'] / 1e6:.0f} to {entry['bytes']['after'] / 1e6:.0f}"
        kept = len(entry["kept_float32"])
        yield [name, entry["verified"], sizes, kept, f"{used.seconds:.1f}", f"{used.mebibytes:,.0f}"]


def nodes_and_bytes(path: Path) -> tuple[int, int]:
    import onnx

    nodes = list(onnx.load(path).graph.node)
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return sum(node.op_type != "Constant" for node in nodes), path.stat().st_size


def beside_best_peer(source: Path) -> list[str]:
    """Nothing is timed, so all run in this process."""
    import tracefold

    with tempfile.TemporaryDirectory() as folder:
        target, peers = Path(folder, "out.onnx"), []
        for script in SCRIPTS.values():
            with suppress(Exception), redirect_stdout(io.StringIO()):  # A peer that fails does not count.
                exec(script, {"source": str(source), "target": str(target)})
                peers.append(nodes_and_bytes(target))
        tracefold.optimize(source, target, strip_metadata=True, verify=True)
        ours = nodes_and_bytes(target)
    return [f"{own:,} ({min(theirs):,})" for own, theirs in zip(ours, zip(*peers, strict=True), strict=True)]


if __name__ == "__main__":
    table(
        ["`--float16`", "Verified", "MB", "Nodes kept in float32", "Seconds", "Peak MiB"],
        float16_rows(Path(sys.argv[1])),
    )
    families = [folder for folder in sorted(Path(sys.argv[2]).iterdir()) if folder.is_dir()]
    rows = [
        [
            family.name,
            *(cell for name in ("script", "dynamo") for cell in beside_best_peer(family / name / "unfolded.onnx")),
        ]
        for family in families
    ]
    table(["Family", "TorchScript: nodes", "bytes", "dynamo: nodes", "bytes"], rows)
