"""How time and memory grow with nodes, with models and with weights.

Usage: scaling.py
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from measure import TRACEFOLD, Usage, median, table, usage

NODES_PER_BLOCK = 9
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


def write_heavy(path: Path, layers: int = 48, width: int = 4000) -> None:
    """Write 3 GB of distinct weights as external data."""
    import numpy as np
    import onnx

    text = " ".join(f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Identity(m{i})" for i in range(layers))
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


def write_all(folder: Path) -> None:
    for nodes in (9_000, 90_000):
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


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, name], check=True)  # This process has to stay small.
        heavy = usage([*TRACEFOLD, "optimize", folder / "heavy.onnx", "-o", folder / "light.onnx", "--no-verify"])
        assert heavy.succeeded
        print(f"A 3 GB model: {heavy.seconds:.1f} s, {heavy.mebibytes:.0f} MiB")
        table(["Growth", "Flags", "Small, s", "Large, s", "Ratio", "Small, MiB", "Large, MiB"], growth(folder))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        write_all(Path(sys.argv[1]))
    else:
        main()
