"""How time and memory grow with nodes, with models and with weights.

Usage: scaling.py [targets|growth]
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from measure import TRACEFOLD, Usage, median, table, usage

NODES_PER_BLOCK = 9
NAMES = (300, 3000)
# A long run averages a machine's fast and slow spells, so short ones (0) surround it (1) and are averaged too.
TURN = [0, 0, 1, 0, 0]


def write_chain(path: Path, nodes: int, variant: int = 0) -> None:
    """Write blocks of a layer with a shared bias, a transposed weight and a computed Reshape."""
    import numpy as np
    import onnx

    blocks = nodes // NODES_PER_BLOCK
    text = " ".join(
        f"t{i} = Transpose(w{i}) m{i} = MatMul(h{i}, t{i}) a{i} = Add(m{i}, bias) s{i} = Shape(a{i}) "
        f"n{i} = Gather(s{i}, first) c{i} = Concat<axis=0>(n{i}, rest) r{i} = Reshape(a{i}, c{i}) "
        f"i{i} = Identity(r{i}) h{i + 1} = Tanh(i{i})"
        for i in range(blocks)
    )
    interface = f"(float[N,4] h0) => (float[N,4] h{blocks}) <int64[1] first = {{0}}, int64[1] rest = {{4}}>"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> chain {interface} {{ {text} }}')
    rng = np.random.default_rng(0)
    arrays = {f"w{i}": rng.standard_normal((4, 4), np.float32) for i in range(blocks)}
    arrays["bias"] = np.full(4, variant + 1, np.float32)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path)


def write_heavy(path: Path, layers: int = 64, width: int = 4000) -> None:
    """Write 4 GB of distinct weights as external data."""
    import numpy as np
    import onnx

    text = " ".join(
        f"m{i} = MatMul(h{i}, w{i}) s{i} = Shape(m{i}) r{i} = Reshape(m{i}, s{i}) h{i + 1} = Tanh(r{i})"
        for i in range(layers)
    )
    interface = f"(float[N,{width}] h0) => (float[N,{width}] h{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> heavy {interface} {{ {text} }}')
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    with path.with_suffix(".data").open("wb") as data:
        for i in range(layers):
            tensor = model.graph.initializer.add(name=f"w{i}", dims=weight.shape, data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = tensor.EXTERNAL
            for key, value in (("location", f"{path.stem}.data"), ("offset", data.tell()), ("length", weight.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            np.roll(weight, i).tofile(data)
    path.write_bytes(model.SerializeToString())


def write_many_names(folder: Path, count: int) -> None:
    """Write a model with so many outputs to cut before, and one with so many inputs to bake."""
    import numpy as np
    import onnx

    header, each = '<ir_version: 10, opset_import: ["": 18]> names', range(count)
    outputs = ", ".join(f"float[N,4] y{i}" for i in each)
    nodes = " ".join(f"h{i + 1} = Tanh(h{i}) y{i} = Neg(h{i + 1})" for i in each)
    text = f"{header} (float[N,4] h0) => ({outputs}) {{ {nodes} }}"
    onnx.save(onnx.parser.parse_model(text), folder / f"cut{count}.onnx")
    inputs = ", ".join(f"float[4] b{i}" for i in each)
    nodes = " ".join(f"h{i + 1} = Add(h{i}, b{i})" for i in each)
    text = f"{header} (float[N,4] h0, {inputs}) => (float[N,4] h{count}) {{ {nodes} }}"
    onnx.save(onnx.parser.parse_model(text), folder / f"bake{count}.onnx")
    arrays: dict[str, Any] = {f"b{i}": np.full(4, i + 1, np.float32) for i in each}
    np.savez(folder / f"bake{count}.npz", **arrays)


def write_all(folder: Path) -> None:
    for count in NAMES:
        write_many_names(folder, count)
    for nodes in (90, 9_000, 50_000, 90_000):
        write_chain(folder / f"nodes{nodes}.onnx", nodes)
    for variant in range(200):
        write_chain(folder / f"v{variant}.onnx", 450, variant)
    write_heavy(folder / "heavy.onnx")


def growth(folder: Path) -> Iterator[list[object]]:
    nodes = [[folder / f"nodes{count}.onnx"] for count in (9_000, 90_000)]
    models = [[folder / f"v{variant}.onnx" for variant in range(count)] for count in (20, 200)]
    cases = [("9,000 to 90,000 nodes", nodes, flags) for flags in ([], ["--train"])]
    cases += [("20 to 200 models", models, flags) for flags in ([], ["--promote"], ["--train"])]
    for what, sizes, flags in cases:
        commands = [[*TRACEFOLD, "optimize", *paths, "-o", f"{folder}/out/", "--no-verify", *flags] for paths in sizes]
        runs: tuple[list[Usage], list[Usage]] = ([], [])
        for size in TURN:
            runs[size].append(usage(commands[size]))
        small, large = (median(side)._replace(seconds=fmean(run.seconds for run in side)) for side in runs)
        assert small.succeeded and large.succeeded
        yield [
            what,
            *(flags or ["none"]),
            f"{small.seconds:.1f}",
            f"{large.seconds:.1f}",
            f"{large.seconds / small.seconds:.1f}",
            f"{small.mebibytes:,.0f}",
            f"{large.mebibytes:,.0f}",
        ]


def targets(folder: Path) -> Iterator[list[object]]:
    def optimize(stem: str, *flags: object) -> Usage:
        used = usage([*TRACEFOLD, "optimize", folder / f"{stem}.onnx", "-o", folder / "out.onnx", *flags])
        assert used.succeeded
        return used

    for flag, target in (("--no-verify", ""), ("--verify", 500)):
        heavy = optimize("heavy", flag)
        yield [f"A 4 GB model, `{flag}`: MiB (in {heavy.seconds:.1f} s)", f"{heavy.mebibytes:.0f}", target]
    few, many = (optimize(f"nodes{count}", "--no-verify").mebibytes for count in (90, 50_000))
    yield ["KiB for each node, `--no-verify`", f"{(many - few) * 1024 / 50_000:.1f}", 2]
    yield ["50,000 nodes verified: s of CPU", f"{optimize('nodes50000', '--verify').cpu_seconds:.1f}", 10]
    cuts = [optimize(f"cut{count}", *(f"--cut-input=h{i + 1}" for i in range(count))) for count in NAMES]
    bakes = [optimize(f"bake{count}", "--bake", folder / f"bake{count}.npz") for count in NAMES]
    for flag, (short, long) in (("--cut-input", cuts), ("--bake", bakes)):
        what = f"`{flag}`: 3,000 names ({long.cpu_seconds:.1f} s of CPU) over 300"
        yield [what, f"{long.cpu_seconds / short.cpu_seconds:.1f}", 10]


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, "write", name], check=True)  # This process has to stay small.
        if "targets" in parts:
            table(["Case", "Measured", "At most"], targets(folder))
        if "growth" in parts:
            table(["Growth", "Flags", "Small, s", "Large, s", "Ratio", "Small, MiB", "Large, MiB"], growth(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_all(Path(sys.argv[2]))
    else:
        main(sys.argv[1:] or ["targets", "growth"])
