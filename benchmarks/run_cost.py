"""What each way of promoting costs in every run, beside the same variant with its weights baked in.

Usage: run_cost.py CORPUS
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime as ort
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from measure import TRACEFOLD, in_turn, table, usage
from tracefold import load_feeds

RANK = 8
Array = npt.NDArray[np.float32]
Feed = dict[str, Array]
Change = Callable[[np.random.Generator, Array], Array]


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle sessions must not take the cores.
    return ort.InferenceSession(str(path), options)


def low_rank(rng: np.random.Generator, matrix: Array) -> Array:
    rows, columns = matrix.shape
    return matrix + 0.003 * rng.standard_normal((rows, RANK), np.float32) @ rng.standard_normal(
        (RANK, columns), np.float32
    )


def retrained(rng: np.random.Generator, weight: Array) -> Array:
    return weight * rng.uniform(0.99, 1.01, weight.shape).astype(np.float32)


def matrices(model: onnx.ModelProto, *words: str) -> list[str]:
    """Return the stored matrices of the MatMuls that have one of these words in their name."""
    stored = {tensor.name for tensor in model.graph.initializer}
    products = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in stored]
    return [node.input[1] for node in products if any(word in node.name for word in words)]


def write_variants(base: Path, names: Sequence[str], change: Change, count: int, folder: Path) -> list[Path]:
    model, rng = onnx.load(base), np.random.default_rng(0)
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in names]
    originals = [onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors]
    paths = [folder / f"v{index}.onnx" for index in range(count)]
    for path in paths:
        for tensor, array in zip(tensors, originals, strict=True):
            tensor.CopyFrom(onnx.numpy_helper.from_array(change(rng, array), tensor.name))
        onnx.save(model, path)
    return paths


def compare(title: str, paths: Sequence[Path], feed: Feed, ways: Sequence[Sequence[object]]) -> Iterator[list[object]]:
    folder = paths[0].parent
    assert usage([*TRACEFOLD, "optimize", paths[0], "-o", folder / "baked.onnx"]).succeeded
    baked = partial(session(folder / "baked.onnx").run, None, feed)
    baked_nodes = len(onnx.load(folder / "baked.onnx").graph.node)
    for index, arguments in enumerate(ways):
        out = folder / f"way{index}"
        assert usage([*TRACEFOLD, "optimize", *paths, *arguments, "--verify", "-o", f"{out}/"]).succeeded
        report = json.loads((out / "report.json").read_text())
        entry = report["models"][0]
        fed = partial(session(out / entry["output"]).run, None, feed | load_feeds(out / entry["feeds"]))
        np.testing.assert_allclose(fed()[0], baked()[0], atol=1e-4 * np.abs(baked()[0]).max())
        times = in_turn({"baked": baked, "fed": fed}, rounds=41, repeats=3)
        yield [
            title,
            f"`{' '.join(flag for flag in arguments if isinstance(flag, str))}`",
            report["compiles"]["after"],
            f"{(out / entry['feeds']).stat().st_size / 1e6:.2f}",
            f"{entry['nodes']['after']} ({baked_nodes})",
            f"{times['fed'] * 1000:.3g} ({times['baked'] * 1000:.3g})",
            f"{times['fed'] / times['baked']:.2f}",
        ]


def changed_weights(
    title: str, base: Path, names: Sequence[str], change: Change, ways: Sequence[Sequence[object]]
) -> Iterator[list[object]]:
    feed = dict(np.load(base.with_suffix(".inputs.npz")))
    with tempfile.TemporaryDirectory() as folder:
        yield from compare(title, write_variants(base, names, change, 2, Path(folder)), feed, ways)


def refitted_pipelines() -> Iterator[list[object]]:
    """Each is fitted to one half of the UCI optical digits."""
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"v{half}.onnx") for half in range(2)]
        for half, path in enumerate(paths):
            pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(images[half::2], labels[half::2])
            onnx.save(to_onnx(pipeline, images[:1], options={"zipmap": False}), path)
        yield from compare("A scaler and a logistic regression", paths, {"X": images[:32]}, [["--promote"]])


def rows(corpus: Path) -> Iterator[list[object]]:
    minilm, resnet = corpus / "minilm.onnx", corpus / "resnet50.onnx"
    model = onnx.load(minilm)
    with_base: list[list[object]] = [["--promote"], ["--base", minilm]]
    for where, words in (("query and value", ["query", "value"]), ("all matrices", [""])):
        yield from changed_weights(f"MiniLM, rank 8 in {where}", minilm, matrices(model, *words), low_rank, with_base)
    weights = [tensor.name for tensor in onnx.load(resnet).graph.initializer if tensor.data_type == tensor.FLOAT]
    folding = [["--promote"], ["--promote", "--fold-feeds"]]
    yield from changed_weights("ResNet-50, every weight", resnet, weights, retrained, folding)
    yield from refitted_pipelines()


def run_cost_table(corpus: Path) -> None:
    table(["Changed", "Flags", "Programs", "Feeds, MB", "Nodes (baked)", "Run, ms (baked)", "Ratio"], rows(corpus))


if __name__ == "__main__":
    run_cost_table(Path(sys.argv[1]))
