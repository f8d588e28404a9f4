"""What `tracefold diff` finds in a BERT and how long it takes, and the size of an HTML report.

Usage: diff.py CORPUS
"""

from __future__ import annotations

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from measure import TRACEFOLD, Usage, median, table, usage
from scaling import write_chain

if TYPE_CHECKING:
    import onnx

ROUNDS = 5
NODES = (9_000, 90_000)
BERTS = {
    "renamed": "Values renamed, nodes reordered",
    "swapped": "Also Tanh for Erf in layer 7",
    "lora": "Rank 8 added to 24 matrices",
    "tuned": "Every weight changed",
}
CHAINS = {"one": "One op swapped", "all": "One op swapped in each block"}


def scramble(model: onnx.ModelProto) -> None:
    """Rename all inner values, and shuffle the nodes and the initializers."""
    graph, rng = model.graph, random.Random(0)
    names = {name: name for name in ("", *(info.name for info in (*graph.input, *graph.output)))}

    def rename(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    graph.node.sort(key=lambda _: rng.random())
    graph.initializer.sort(key=lambda _: rng.random())
    for node in graph.node:
        node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
    for tensor in graph.initializer:
        tensor.name = rename(tensor.name)
    del graph.value_info[:]


def write_berts(source: Path, folder: Path) -> None:
    import numpy as np
    import onnx

    model, rng = onnx.load(source), np.random.default_rng(0)
    scramble(model)
    onnx.save(model, folder / "renamed.onnx")
    [erf] = [node for node in model.graph.node if node.op_type == "Erf" and "/layer.7/" in node.name]
    erf.op_type = "Tanh"
    onnx.save(model, folder / "swapped.onnx")
    erf.op_type = "Erf"
    adapted = {node.input[1] for node in model.graph.node if node.name.endswith(("query/MatMul", "value/MatMul"))}
    for kind in ("lora", "tuned"):
        for tensor in model.graph.initializer:
            if tensor.name in adapted or (kind == "tuned" and tensor.data_type == tensor.FLOAT):
                dims = tuple(tensor.dims)
                step = rng.random(dims) if kind == "tuned" else rng.random((dims[0], 8)) @ rng.random((8, dims[1]))
                tensor.raw_data = (onnx.numpy_helper.to_array(tensor) + step / 1000).astype(np.float32).tobytes()
        onnx.save(model, folder / f"{kind}.onnx")


def write_chains(folder: Path) -> None:
    import onnx

    for count in NODES:
        write_chain(folder / f"chain{count}.onnx", count)
        model = onnx.load(folder / f"chain{count}.onnx")
        scramble(model)
        activations = [node for node in model.graph.node if node.op_type == "Tanh"]
        for kind, nodes in zip(CHAINS, (activations[:1], activations), strict=True):
            for node in nodes:
                node.op_type = "Erf"
            onnx.save(model, folder / f"{kind}{count}.onnx")


def in_turn(commands: Sequence[Sequence[object]]) -> list[Usage]:
    rounds = [[usage([*TRACEFOLD, *command]) for command in commands] for _ in range(ROUNDS)]
    medians = [median(runs) for runs in zip(*rounds, strict=True)]
    assert all(each.succeeded for each in medians)
    return medians


def found(first: Path, second: Path) -> str:
    command = [*TRACEFOLD, "diff", str(first), str(second), "--format", "json"]
    report: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    changes = report["changes"]
    ranks = {change["values"]["rank"] for change in changes if change["values"]} - {None}
    if len(changes) == 1:
        return f"{report['verdict']}: {changes[0]['message']}"
    return f"{report['verdict']}: {len(changes):,} changes" + "".join(f", rank {rank}" for rank in sorted(ranks))


def berts(source: Path, folder: Path) -> Iterator[list[object]]:
    for kind, what in BERTS.items():
        other = folder / f"{kind}.onnx"
        diff, optimize = in_turn(
            [["diff", source, other], ["optimize", source, "-o", folder / "o.onnx", "--no-verify"]]
        )
        seconds = (f"{value:.2f}" for value in (diff.seconds, 2 * optimize.seconds))
        yield [what, found(source, other), *seconds, f"{diff.mebibytes:.0f}"]


def growth(folder: Path) -> Iterator[list[object]]:
    for kind, what in CHAINS.items():
        pairs = [(folder / f"chain{count}.onnx", folder / f"{kind}{count}.onnx") for count in NODES]
        small, large = (each.seconds for each in in_turn([["diff", *pair] for pair in pairs]))
        yield [what, found(*pairs[1]), f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"]


def pages(corpus: Path, folder: Path) -> Iterator[list[object]]:
    for name in ("minilm", "piper"):
        flags = ["-o", folder / "o.onnx", "--report", folder / "r.html"]
        assert usage([*TRACEFOLD, "optimize", corpus / f"{name}.onnx", *flags]).succeeded
        yield [name, f"{(folder / 'r.html').stat().st_size / 1000:.0f}"]


def main(corpus: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, corpus, name], check=True)  # This process has to stay small.
        heads = ["The second BERT", "Found", "`diff`, s", "Twice `optimize --no-verify`, s", "`diff`, MiB"]
        table(heads, berts(corpus / "bert.onnx", folder))
        table(["The second chain", "Found", *(f"{count:,} nodes, s" for count in NODES), "Ratio"], growth(folder))
        table(["HTML report", "kB"], pages(corpus, folder))


if __name__ == "__main__":
    if sys.argv[2:]:
        write_berts(Path(sys.argv[1]) / "bert.onnx", Path(sys.argv[2]))
        write_chains(Path(sys.argv[2]))
    else:
        main(Path(sys.argv[1]))
