"""How many of the onnx package's operator tests, and of the twelve families, convert to other opsets.

Usage: opsets.py FAMILIES [sweep|families]
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnx

import tracefold
from measure import table

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/tables")]
import opset_sweep  # type: ignore[import-not-found]

STATUSES = {
    "reference": "Right in `onnx.reference`",
    "onnxruntime": "Right in onnxruntime",
    "checker": "Unchanged, not run",
    "no types": "Refused: no such type",
    "refused": "Refused otherwise",
    "wrong": "Wrong",
}


def outcomes_at(target: int) -> list[Any]:
    return list(opset_sweep.sweep(opset_sweep.cases(), [target]))


def sweep_row(label: str, outcomes: list[Any]) -> list[object]:
    counts = Counter(each.status for each in outcomes)
    share = counts["refused"] / (len(outcomes) - counts["no types"])
    return [label, *(f"{counts[status]:,}" for status in STATUSES), f"{share:.1%}"]


def print_sweep() -> None:
    with ProcessPoolExecutor(2) as pool:
        outcomes = [each for part in pool.map(outcomes_at, opset_sweep.TARGETS) for each in part]
    down = [each for each in outcomes if each.is_down]
    groups = {f"Down to {target}": [each for each in down if each.target == target] for target in opset_sweep.TARGETS}
    groups["Down, all"] = down
    groups["Down, with constant inputs"] = [each for each in down if each.is_baked]
    groups["Up, all"] = [each for each in outcomes if not each.is_down]
    table(["Conversions", *STATUSES.values(), "Share refused"], (sweep_row(*group) for group in groups.items()))
    print("Refused:", Counter(each.op for each in outcomes if each.status == "refused").most_common())
    print("Wrong:", [each for each in outcomes if each.status == "wrong"])


def nodes_at(path: Path, target: int | None) -> str:
    """Return the number of nodes of a verified and valid result, or why there is none."""
    try:
        result = tracefold.optimize(path, opset=target, verify=True)
    except tracefold.TracefoldError as error:
        return error.cause
    onnx.checker.check_model(result.model, full_check=True)
    return f"{len(result.model.graph.node):,}" if result.report["models"][0]["verified"] else "not verified"


def family_rows(families: Path) -> Iterator[list[object]]:
    for folder in sorted(each for each in families.iterdir() if each.is_dir()):
        paths = [folder / exporter / "dynamic.onnx" for exporter in ("dynamo", "script")]
        yield [folder.name, *(" / ".join(nodes_at(path, target) for path in paths) for target in (None, 13, 11))]


if __name__ == "__main__":
    parts = sys.argv[2:] or ["sweep", "families"]
    if "sweep" in parts:
        print_sweep()
    if "families" in parts:
        table(["Nodes, dynamo / TorchScript", "Own opset", "Opset 13", "Opset 11"], family_rows(Path(sys.argv[1])))
