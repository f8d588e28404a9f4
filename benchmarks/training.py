"""One AdamW step of tracefold beside PyTorch's, each in a process of its own.

Usage: training.py CORPUS [MODEL...]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from measure import table, usage
from training_data import data_table

ROUNDS = 3
# Model -> batch size, steps timed in one process.
MODELS = {"mlp": (64, 1500), "cnn": (32, 150), "minilm": (8, 12), "minilm-lora": (8, 12)}
TRAINERS = ("tracefold", "eager", "fused")
_WARM_UP = 3


def torch_model(name: str) -> Any:
    from torch import nn

    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    if name == "cnn":
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
        return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 10))
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    if name.endswith("lora"):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
    return model.eval()


def data(name: str) -> dict[str, Any]:
    """Return a few batches: random images with labels, or 64 random tokens each with a target for every state."""
    import numpy as np

    rng, count = np.random.default_rng(0), 3 * MODELS[name][0]
    if name.startswith("minilm"):
        ids = rng.integers(1, 30522, (count, 64))
        target = rng.standard_normal((count, 64, 384), np.float32)
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "target": target}
    shape = (count, 784) if name == "mlp" else (count, 1, 28, 28)
    return {"input": rng.standard_normal(shape, np.float32), "target": rng.integers(0, 10, count)}


def export(name: str, path: Path) -> None:
    import torch

    example, axes = (torch.from_numpy(data(name)["input"]),), {"input": {0: "batch"}}
    torch.onnx.export(torch_model(name), example, path, input_names=["input"], dynamic_axes=axes, dynamo=False)


def train_with_torch(name: str, fused: bool, tick: Callable[..., None]) -> None:
    import torch

    (size, steps), model = MODELS[name], torch_model(name)
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=fused or None
    )
    arrays = {key: torch.from_numpy(array) for key, array in data(name).items()}
    for step in range(steps + _WARM_UP):
        batch = {key: array[step % 3 * size :][:size] for key, array in arrays.items()}
        target = batch.pop("target")
        optimizer.zero_grad()
        if name.startswith("minilm"):
            loss = torch.nn.functional.mse_loss(model(**batch).last_hidden_state, target)
        else:
            loss = torch.nn.functional.cross_entropy(model(batch["input"]), target)
        loss.backward()
        optimizer.step()
        tick(loss.item())


def train_with_tracefold(name: str, path: Path, tick: Callable[..., None]) -> None:
    import tracefold

    size, steps = MODELS[name]
    settings: dict[str, Any] = {
        "loss": "mse" if name.startswith("minilm") else "cross-entropy",
        "optimizer": "adamw",
        "lr": 1e-4,
        "lora": 8 if name.endswith("lora") else None,
    }
    tracefold.train(
        path, data(name), epochs=(steps + _WARM_UP) // 3, batch_size=size, verify=False, on_step=tick, **settings
    )


def child(trainer: str, name: str, path: Path, result: Path) -> None:
    ticks: list[float] = []

    def tick(*_: object) -> None:
        ticks.append(time.perf_counter())

    if trainer == "export":
        return export(name, path)
    if trainer == "tracefold":
        train_with_tracefold(name, path, tick)
    else:
        train_with_torch(name, trainer == "fused", tick)
    result.write_text(str(statistics.median(b - a for a, b in pairwise(ticks[_WARM_UP:]))))
    return None


def row(name: str, corpus: Path, folder: Path) -> list[object]:
    path, result = (
        (corpus if name.startswith("minilm") else folder) / f"{name.removesuffix('-lora')}.onnx",
        folder / "seconds",
    )
    if not path.exists():
        usage([sys.executable, __file__, "--child", "export", name, path, result])
    seconds: dict[str, list[float]] = {trainer: [] for trainer in TRAINERS}
    peaks = {}
    for _ in range(ROUNDS):
        for trainer in TRAINERS:
            used = usage([sys.executable, __file__, "--child", trainer, name, path, result])
            assert used.succeeded, trainer
            seconds[trainer].append(float(result.read_text()))
            peaks[trainer] = f"{used.mebibytes:.0f}"
    ours, eager, fused = (statistics.median(values) for values in seconds.values())
    times = [f"{value * 1000:.2f}" for value in (ours, eager, fused)]
    return [name, *times, f"{ours / eager:.2f}", f"{ours / fused:.2f}", " / ".join(peaks.values())]


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        child(sys.argv[2], sys.argv[3], Path(sys.argv[4]), Path(sys.argv[5]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            heads = ["Model", "tracefold, ms", "Eager, ms", "Fused, ms", "/ eager", "/ fused", "Peak MiB"]
            table(heads, (row(name, Path(sys.argv[1]), Path(scratch)) for name in sys.argv[2:] or MODELS))
            if len(sys.argv) == 2:
                data_table(Path(sys.argv[1]), Path(scratch))
