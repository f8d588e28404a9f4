"""Nodes and bytes on the twelve families beside the best other optimizer.

Usage: cleanup.py FAMILIES
"""

from __future__ import annotations

import io
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

from measure import table
from peers import SCRIPTS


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
    families = [folder for folder in sorted(Path(sys.argv[1]).iterdir()) if folder.is_dir()]
    rows = [
        [
            family.name,
            *(cell for name in ("script", "dynamo") for cell in beside_best_peer(family / name / "unfolded.onnx")),
        ]
        for family in families
    ]
    table(["Family", "TorchScript: nodes", "bytes", "dynamo: nodes", "bytes"], rows)
