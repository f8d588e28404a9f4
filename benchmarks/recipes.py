"""The recipes of the training page: what they reach, how they agree with PyTorch, and their time beside Trainer.

Usage: recipes.py CORPUS
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from measure import TRACEFOLD, median, table, usage

HERE = Path(__file__).resolve().parent
SAMPLES = HERE.parent / "sample_models"
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
HEAD = ["--head", "auto", "--pool", "mean"]
LORA = ["--lora", "8"]
ROUNDS = 3


def output_of(*words: object) -> str:
    return subprocess.run([*TRACEFOLD, *map(str, words), "-q"], check=True, stdout=subprocess.PIPE, text=True).stdout


def tokenizer(model: str | None) -> list[str]:
    return [] if model is None else ["--tokenizer", hf_hub_download(model, "tokenizer.json")]


def recipe(title: str, model: Path, data: str, words: str | None, *flags: object) -> list[object]:
    """Train on `data` with no flags about the optimizer, and evaluate on its held-out file."""
    held_out = f"{Path(data).stem}.test{Path(data).suffix}"
    output_of("train", model, "--data", data, *tokenizer(words), "-o", "tuned.onnx", *flags)
    report = json.loads(Path("tuned.report.json").read_text())

    def figures(file: object) -> Any:
        return json.loads(output_of("evaluate", file, "--data", held_out, *tokenizer(words), "--json"))

    tuned = figures("tuned.onnx")
    if "accuracy" in tuned:
        result = f"{tuned['accuracy']:.1%} (guessing: {max(map(sum, tuned['confusion'])) / tuned['examples']:.0%})"
    else:
        result = f"loss {figures(model)['loss']:.2f} to {tuned['loss']:.2f}"
    return [title, f"{report['examples']:,}", f"{report['picked']['lr']:g}", f"{report['steps']:,}", result]


def recipes(corpus: Path) -> Iterator[list[object]]:
    cnn, gpt2 = SAMPLES / "five_classes.onnx", corpus / "distilgpt2.onnx"
    yield recipe("Digits, CNN", cnn, "digits", None, "--head", "auto")
    yield recipe("Digits, CNN, `--batch-size 32`", cnn, "digits", None, "--head", "auto", "--batch-size", 32)
    for title, name, flags in [
        ("MiniLM", "minilm", []),
        ("MiniLM, `--lora 8`", "minilm", LORA),
        ("MiniLM int8, `--lora 8`", "minilm_int8", LORA),
        ("MiniLM int8, the head alone", "minilm_int8", ["--trainable", "head.*"]),
    ]:
        yield recipe(f"Four topics, {title}", corpus / f"{name}.onnx", "sentences.csv", MINILM, *HEAD, *flags)
    for title, data in (("A dozen sentences", "dozen.txt"), ("A chapter", "debugger.txt")):
        yield recipe(f"{title}, DistilGPT2", gpt2, data, GPT2)
        yield recipe(f"{title}, DistilGPT2, `--lora 8`", gpt2, data, GPT2, *LORA)


def beside_trainer(model: Path, lora: list[str]) -> list[object]:
    """Time both commands from the CSV file to the saved model, in turns."""
    ours = [*TRACEFOLD, "train", model, "--data", "sentences.csv", *tokenizer(MINILM), *HEAD, *lora, "-o", "t.onnx"]
    runs = []
    for _ in range(ROUNDS):
        first = usage(ours)
        picked = json.dumps(json.loads(Path("t.report.json").read_text())["picked"])
        peer = [sys.executable, HERE / "trainer_peer.py", "sentences.csv", "peer", picked, *lora[1:]]
        runs.append((first, usage(peer)))
    tracefold, trainer = map(median, zip(*runs, strict=True))
    assert tracefold.succeeded and trainer.succeeded
    cells = [f"{each.seconds:.1f} s, {each.mebibytes:,.0f} MiB" for each in (tracefold, trainer)]
    return ["`--lora 8`" if lora else "All weights", *cells, f"{tracefold.seconds / trainer.seconds:.2f}"]


def difference_from_pytorch(model: Path) -> float:
    """Return the largest difference in any step's loss, from the same first weights and on the same batches."""
    import numpy as np
    import torch
    import transformers

    import tracefold
    from tracefold.training.data.batching import Lengths, plan_batches
    from trainer_peer import Classifier, read_examples

    report = tracefold.train(model, "sentences.csv", tokenizer=tokenizer(MINILM)[1], head=4, pool="mean").report
    head = tracefold.optimize(model, train=True, verify=False, head=4, pool="mean", trainable="head.*").state
    peer, words, picked = Classifier(4), transformers.AutoTokenizer.from_pretrained(MINILM), report["picked"]
    peer.head.load_state_dict({name.removeprefix("head."): torch.tensor(array) for name, array in head.items()})
    examples, collate = read_examples("sentences.csv", words), transformers.DataCollatorWithPadding(words)
    lengths = Lengths(np.array([len(example["input_ids"]) for example in examples]), may_pad=True)
    optimizer, losses = torch.optim.AdamW(peer.parameters(), picked["lr"]), []
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, picked["warmup"], report["steps"])
    for epoch in range(picked["epochs"]):
        for rows in plan_batches(len(examples), 32, lengths, np.random.default_rng([0, epoch])):
            optimizer.zero_grad()
            loss = peer(**collate([examples[row] for row in rows]))["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), picked["clip_norm"])
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return float(np.abs(np.subtract(losses, report["losses"])).max())


def write_data() -> None:
    for name in ("digits", "sentences", "texts"):
        subprocess.run([sys.executable, SAMPLES / "recipe_data.py", name], check=True)
    chapter = Path("debugger.txt").read_text(encoding="utf-8").replace(". ", ".\n").splitlines()
    sentences = [text for text in chapter if 40 < len(text) < 200]
    for name, part in (("dozen.txt", sentences[:12]), ("dozen.test.txt", sentences[12:])):
        Path(name).write_text("\n".join(part), encoding="utf-8")


def main(corpus: Path) -> None:
    minilm, home = corpus / "minilm.onnx", Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        table(["Recipe", "Examples", "Step size", "Steps", "Held out"], recipes(corpus))
        table(["MiniLM", "tracefold", "Trainer", "Ratio"], (beside_trainer(minilm, lora) for lora in ([], LORA)))
        print(f"\nLargest difference from PyTorch's loss: {difference_from_pytorch(minilm):.0e}")
        os.chdir(home)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
