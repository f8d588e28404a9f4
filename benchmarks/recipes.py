"""The recipes of the training page, each beside the same recipe in PyTorch from the same first weights.

Usage: recipes.py CORPUS
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

import tracefold
from measure import TRACEFOLD, table

SAMPLES = Path(__file__).resolve().parent.parent / "sample_models"
Batch = dict[str, Any]
functional = torch.nn.functional


def tracefold_run(*words: object) -> None:
    subprocess.run([*TRACEFOLD, *map(str, words), "-q"], check=True)


def train(model: Path, data: str, flags: str, output: str = "tuned") -> dict[str, Any]:
    tracefold_run(
        "train", model, "--data", f"{data}.npz", "-o", f"{output}.onnx", "--optimizer", "adam", *flags.split()
    )
    report: dict[str, Any] = json.loads(Path(f"{output}.report.json").read_text())
    return report


def first_weights(model: Path, **options: Any) -> dict[str, Any]:
    state = tracefold.optimize(model, train=True, verify=False, **options).state
    return {name: torch.nn.Parameter(torch.from_numpy(array)) for name, array in state.items()}


def row(
    title: str, report: dict[str, Any], data: str, parameters: Iterable[Any], lr: float, loss_of: Callable[[Batch], Any]
) -> list[object]:
    """Train in PyTorch on the batches that tracefold took."""
    arrays = {name: torch.from_numpy(array) for name, array in np.load(f"{data}.npz").items()}
    optimizer, losses, size = torch.optim.Adam(parameters, lr), [], report["batch_size"]
    epochs = [each for each in report["epochs"] if each["epoch"]]
    for epoch in range(len(epochs)):
        order = np.random.default_rng([0, epoch]).permutation(report["examples"])
        for start in range(0, len(order), size):
            optimizer.zero_grad()
            loss = loss_of({name: array[order[start : start + size]] for name, array in arrays.items()})
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    first, last = epochs[0], epochs[-1]
    accuracy = "" if last["validation_accuracy"] is None else f"{last['validation_accuracy']:.1%}"
    difference = np.abs(np.subtract(losses, report["losses"])).max()
    return [title, len(losses), f"{first['loss']:.3f} to {last['loss']:.3f}", accuracy, f"{difference:.0e}"]


def digits() -> list[object]:
    model = SAMPLES / "five_classes.onnx"
    report = train(model, "digits", "--validation digits.test.npz --head 10 --batch-size 32 --epochs 10")
    w = first_weights(model, head=10)

    def loss_of(batch: Batch) -> Any:
        x = batch["image"]
        for layer in ("conv1", "conv2"):
            x = functional.conv2d(x, w[f"{layer}.weight"], w[f"{layer}.bias"], padding=1).relu()
        logits = functional.linear(functional.max_pool2d(x, 2).flatten(1), w["head.weight"], w["head.bias"])
        return functional.cross_entropy(logits, batch["target"])

    return row("CNN, `--head 10`", report, "digits", w.values(), 1e-3, loss_of)


def sentence_loss(states: Any, batch: Batch, w: dict[str, Any]) -> Any:
    mask = batch["attention_mask"][..., None]
    logits = functional.linear((states * mask).sum(1) / mask.sum(1), w["head.weight"], w["head.bias"])
    return functional.cross_entropy(logits, batch["target"])


def sentences(corpus: Path) -> Iterator[list[object]]:
    flags = "--validation sentences.test.npz --head 4 --pool mean"
    report = train(corpus / "minilm.onnx", "sentences", f"{flags} --lr 1e-4 --epochs 2")
    w = first_weights(corpus / "minilm.onnx", head=4, pool="mean", trainable="head.*")
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()

    def loss_of(batch: Batch) -> Any:
        inputs = {name: array for name, array in batch.items() if name != "target"}
        return sentence_loss(encoder(**inputs).last_hidden_state, batch, w)

    yield row(
        "MiniLM, `--head 4 --pool mean`", report, "sentences", [*encoder.parameters(), *w.values()], 1e-4, loss_of
    )
    yield quantized_sentences(corpus / "minilm_int8.onnx", flags)


def quantized_sentences(model: Path, flags: str) -> list[object]:
    """PyTorch cannot run the quantized layers, so it trains its head on what onnxruntime gives for them."""
    report = train(model, "sentences", f"{flags} --trainable head.* --lr 0.01 --epochs 10")
    w, arrays = first_weights(model, head=4, pool="mean", trainable="head.*"), dict(np.load("sentences.npz"))
    session, inputs = ort.InferenceSession(model), [name for name in arrays if name != "target"]
    batches = (
        {name: arrays[name][start : start + 32] for name in inputs} for start in range(0, report["examples"], 32)
    )
    np.savez("states.npz", states=np.concatenate([session.run(None, batch)[0] for batch in batches]), **arrays)
    title = "MiniLM int8, the head alone"
    return row(title, report, "states", w.values(), 0.01, lambda batch: sentence_loss(batch["states"], batch, w))


def texts(corpus: Path) -> list[object]:
    model, flags = corpus / "distilgpt2.onnx", "--lora 8 --shift-labels --batch-size 4"
    report, _ = (train(model, topic, flags, topic) for topic in ("debugger", "string-methods"))
    tracefold_run("optimize", "debugger.onnx", "string-methods.onnx", "--base", model, "-o", "served")
    served = json.loads(Path("served/report.json").read_text())
    size = Path("served", served["models"][0]["feeds"]).stat().st_size
    print(f"DistilGPT2 twice, with --base: {served['compiles']['after']} program, feeds of {size / 1e6:.1f} MB")
    w = first_weights(model, lora=8, shift_labels=True)
    config = LoraConfig(r=8, lora_alpha=8, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True)
    tuned: Any = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config).eval()
    for name, module in tuned.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            [stem] = [n[:-7] for n in w if n.endswith(f"{name}.weight.lora_a")]
            module.lora_A.default.weight.data.copy_(w[f"{stem}.lora_a"].T)

    def loss_of(batch: Batch) -> Any:
        return tuned(input_ids=batch["input_ids"], labels=batch["target"]).loss

    trained = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    return row("DistilGPT2, `--lora 8 --shift-labels`", report, "debugger", trained, 1e-3, loss_of)


def recipes_table(corpus: Path) -> None:
    corpus, home = corpus.resolve(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("digits", "sentences", "texts"):
            subprocess.run([sys.executable, SAMPLES / "recipe_data.py", name], check=True)
        rows = [digits(), *sentences(corpus), texts(corpus)]
        os.chdir(home)
    table(["Recipe", "Steps", "Loss, first to last epoch", "Accuracy", "Largest difference from PyTorch"], rows)


if __name__ == "__main__":
    recipes_table(Path(sys.argv[1]))
