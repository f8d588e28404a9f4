"""What `train` saves by keeping a frozen model's results, and its memory on few and on many shards.

Usage: training_data.py CORPUS
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import TRACEFOLD, table, usage

_WITHOUT_KEEPING = "import tracefold.training.data.features as f, tracefold_cli.main as m; f.MOST_BYTES = 0; m.main()"


def write_data(folder: Path) -> None:
    import numpy as np  # It runs in a process of its own, whose memory does not count for those that are measured.

    rng = np.random.default_rng(0)
    ids = rng.integers(1, 30522, (256, 32))
    np.savez(
        folder / "text.npz", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0, target=ids[:, 0] % 4
    )
    for count in (3, 30):
        (folder / str(count)).mkdir()
        for index in range(count):
            images = rng.standard_normal((20_000, 1, 8, 8), np.float32)
            np.savez(folder / str(count) / f"{index}.npz", image=images, target=rng.integers(0, 10, len(images)))


def rows(corpus: Path, folder: Path) -> Iterator[list[object]]:
    subprocess.run([sys.executable, __file__, "--write", folder], check=True)
    common = ["-o", folder / "tuned.onnx", "--trainable", "head.*", "--no-verify", "--head"]
    head = [
        "train",
        corpus / "minilm.onnx",
        "--data",
        folder / "text.npz",
        "--epochs",
        10,
        "--pool",
        "mean",
        *common,
        4,
    ]
    runs = {
        "MiniLM's head, 10 epochs of 256 sentences": [*TRACEFOLD, *head],
        "The same, with the frozen part run in each step": [sys.executable, "-c", _WITHOUT_KEEPING, *head],
    }
    cnn = Path(__file__).parent.parent / "sample_models" / "five_classes.onnx"
    for count in (3, 30):
        shards = ["--data", folder / str(count), "--batch-size", 500, "--epochs", 1]
        runs[f"A CNN's head, {count} shards of 5 MB"] = [*TRACEFOLD, "train", cnn, *shards, *common, 10]
    for title, command in runs.items():
        used = usage(command)
        assert used.succeeded, title
        seconds = json.loads((folder / "tuned.report.json").read_text())["seconds"]
        yield [title, f"{seconds:.1f}", f"{used.seconds:.1f}", f"{used.mebibytes:.0f}"]


def data_table(corpus: Path, folder: Path) -> None:
    table(["Run", "Training, s", "Whole command, s", "Peak MiB"], rows(corpus, folder))


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write_data(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            data_table(Path(sys.argv[1]), Path(scratch))
