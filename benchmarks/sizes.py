"""--promote-shapes and --dynamic-batch on static exports, against PyTorch's outputs and proper dynamic exports.

Usage: sizes.py CORPUS FAMILIES
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import corpus as real_models
from measure import TRACEFOLD, in_turn, table, usage
from run_cost import session
from tracefold import load_feeds

MIXED, UNSEEN = ("1x12", "2x12", "3x12", "2x9", "3x20"), ("4x7", "1x31")
REAL = {
    "resnet50": ("ResNetForImageClassification", "microsoft/resnet-50", "logits"),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224", "logits"),
    "bert": ("BertModel", "google-bert/bert-base-uncased", "last_hidden_state"),
}


class Program:
    """What one call of tracefold wrote."""

    def __init__(self, models: Sequence[Path], *flags: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            assert usage([*TRACEFOLD, "optimize", *models, *flags, "--verify", "-o", f"{folder}/"]).succeeded, models
            entries = json.loads(Path(folder, "report.json").read_text())["models"]
            self.is_one = len({entry["output"] for entry in entries}) == 1
            self.feeds = [load_feeds(Path(folder, entry["feeds"])) if entry["feeds"] else {} for entry in entries]
            self.session = session(Path(folder, entries[0]["output"]))

    def outcome(self, sample: Path, export: int = 0) -> str:
        feed = dict(np.load(sample))
        expected = feed.pop("expected")
        try:
            [got] = self.session.run(None, feed | self.feeds[export])
        except Exception:  # onnxruntime's exceptions share no base class.
            return "fails"
        return "right" if agree(expected, got) else "wrong"

    def is_right_at(self, samples: Sequence[Path]) -> bool:
        return self.is_one and all(self.outcome(sample) == "right" for sample in samples)

    def time_beside(self, other: Program, feed: dict[str, Any], rounds: int, repeats: int) -> float:
        runs = {
            "ours": partial(self.session.run, None, feed | self.feeds[0]),
            "theirs": partial(other.session.run, None, feed),
        }
        times = in_turn(runs, rounds, repeats)
        return times["ours"] / times["theirs"]


def agree(expected: Any, got: Any) -> bool:
    return bool(got.shape == expected.shape and np.abs(got - expected).max() <= 1e-4 * np.abs(expected).max())


def family_rows(families: Path, exporter: str) -> Iterator[list[object]]:
    counts, ratios = Counter[str](), dict[str, list[float]](promoted=[], freed=[])
    for folder in sorted(families.glob(f"*/{exporter}")):
        is_text = (folder / "2x12.onnx").exists()
        one, two, three, five, eight = (folder / (f"{n}x12" if is_text else str(n)) for n in (1, 2, 3, 5, 8))
        samples = [path.with_suffix(".npz") for path in (one, five, eight)]
        programs = {
            "promoted": Program([two.with_suffix(".onnx"), three.with_suffix(".onnx")], "--promote-shapes"),
            "freed": Program([two.with_suffix(".onnx")], "--dynamic-batch"),
            "freed from 1": Program([one.with_suffix(".onnx")], "--dynamic-batch"),
        }
        counts.update(name for name, program in programs.items() if program.is_right_at(samples))
        proper = Program([folder / "dynamic.onnx"], "--no-fold")
        feed = {name: array for name, array in np.load(samples[-1]).items() if name != "expected"}
        for name, found in ratios.items():
            found.append(programs[name].time_beside(proper, feed, rounds=31, repeats=5))
        if is_text:
            mixed = Program([folder / f"{size}.onnx" for size in MIXED], "--promote-shapes")
            outcomes = {mixed.outcome(folder / f"{size}.npz", index) for index, size in enumerate(MIXED)}
            counts["mixed"] += mixed.is_one and outcomes == {"right"}
            counts.update(mixed.outcome(folder / f"{size}.npz") for size in UNSEEN)
    unseen = " / ".join(str(counts[outcome]) for outcome in ("right", "fails", "wrong"))
    times = [f"{statistics.geometric_mean(found):.2f} ({max(found):.2f})" for found in ratios.values()]
    yield [exporter, counts["promoted"], counts["mixed"], unseen, counts["freed"], counts["freed from 1"], *times]


def real_rows(corpus: Path) -> Iterator[list[object]]:
    for name, (kind, repository, output) in REAL.items():
        feed = {key: array[[0, -1, 0]] for key, array in np.load(corpus / f"{name}.inputs.npz").items()}
        with tempfile.TemporaryDirectory() as folder:
            path, single = Path(folder, "static.onnx"), {key: array[1:2] for key, array in feed.items()}
            real_models.export(real_models.pretrained(kind, repository), output, [single] * 2, path, dynamo=False)
            freed = Program([path], "--dynamic-batch")
        proper = Program([corpus / f"{name}.onnx"], "--no-fold")
        is_right = agree(proper.session.run(None, feed)[0], freed.session.run(None, feed)[0])
        yield [name, "right" if is_right else "wrong", f"{freed.time_beside(proper, feed, rounds=31, repeats=1):.2f}"]


if __name__ == "__main__":
    heads = ["Exporter", "From batches 2 and 3", "From five mixed sizes", "Unseen lengths: right / fail / wrong"]
    heads += ["Freed from 2", "Freed from 1", "Time, promoted (worst)", "Time, freed (worst)"]
    table(heads, (row for exporter in ("script", "dynamo") for row in family_rows(Path(sys.argv[2]), exporter)))
    table(["Freed from batch 1", "At batch 3", "Time"], real_rows(Path(sys.argv[1])))
