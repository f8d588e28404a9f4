"""How fast SmolLM2-135M generates once it is optimized, beside the original and onnxruntime's transformer optimizer.

Usage: decoders.py DECODERS CORPUS [smollm2|distilgpt2 ...]

Times are CPU time on one thread.
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

from measure import TRACEFOLD, in_turn, table

PEER = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], model_type="gpt2", num_heads=9, hidden_size=576).save_model_to_file(sys.argv[2])
"""
_OURS = [*TRACEFOLD, "optimize", "SOURCE", "-o", "TARGET"]
_FLAGS = ("--opset 23", "--opset 23 --last-token", "--opset 23 --last-token --weights int8")
COMMANDS = {
    **{f"`{flags}`": [*_OURS, *flags.split()] for flags in _FLAGS},
    "onnxruntime's optimizer": [sys.executable, "-I", "-c", PEER, "SOURCE", "TARGET"],
}
STEPS = {"next token at 32": (1, 32, 15), "at 1,000": (1, 1000, 15), "prompt of 128": (128, 0, 5)}  # new, past, rounds
PROMPT, TOKENS = "The three most important inventions of the last century were", 24


def cpu_seconds(command: Sequence[str], source: Path, target: Path) -> float:
    paths, before = {"SOURCE": str(source), "TARGET": str(target)}, resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([paths.get(word, word) for word in command], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def load(path: Path) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(str(path), options)


def feed(session: Any, tokens: Sequence[int], past: int) -> dict[str, Any]:
    """Return the inputs for some tokens after a random cache."""
    rng, total = np.random.default_rng(0), past + len(tokens)
    pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
        **{each.name: rng.standard_normal((1, each.shape[1], past, each.shape[3]), np.float32) for each in pasts},
    }


def greedy_tokens(session: Any, prompt: list[int]) -> list[int]:
    inputs, tokens = feed(session, prompt, 0), list[int]()
    names = [name for name in inputs if name.startswith("past")]
    for length in range(len(prompt), len(prompt) + TOKENS):
        logits, *presents = session.run(None, inputs)
        tokens.append(int(logits[0, -1].argmax()))
        inputs = feed(session, tokens[-1:], length) | dict(zip(names, presents, strict=True))
    return tokens


def smollm2(source: Path, folder: Path) -> None:
    paths, seconds = {"original": source}, {"original": ""}
    for index, (name, command) in enumerate(COMMANDS.items()):
        paths[name] = folder / f"{index}.onnx"
        seconds[name] = f"{cpu_seconds(command, source, paths[name]):.1f}"
    sessions = {name: load(path) for name, path in paths.items()}
    times = []
    for new, past, rounds in STEPS.values():
        inputs = feed(sessions["original"], range(new), past)
        runs = {name: partial(session.run, None, inputs) for name, session in sessions.items()}
        times.append(in_turn(runs, rounds, clock=time.process_time))
    prompt = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").encode(PROMPT).ids
    tokens = {name: greedy_tokens(session, prompt) for name, session in sessions.items()}

    def row(name: str) -> list[object]:
        shares = [f"{each[name] / each['original']:.2f} ({each[name] * 1000:.0f} ms)" for each in times]
        same = np.cumprod(np.equal(tokens[name], tokens["original"])).sum()
        return [name, *shares, f"{paths[name].stat().st_size / 1e6:.0f}", same, seconds[name]]

    table(["SmolLM2-135M", *STEPS, "MB", f"same tokens, of {TOKENS}", "CPU seconds to make"], map(row, paths))


def distilgpt2(source: Path, folder: Path) -> None:
    paths = {"original": source, "no flags": folder / "tied.onnx"}
    cpu_seconds(_OURS, source, paths["no flags"])
    inputs = dict(np.load(source.with_suffix(".inputs.npz")))
    runs = {name: partial(load(path).run, None, inputs) for name, path in paths.items()}
    times = in_turn(runs, rounds=15, clock=time.process_time)
    rows = (
        [name, f"{times[name] / times['original']:.2f}", f"{paths[name].stat().st_size / 1e6:.0f}"] for name in paths
    )
    table(["DistilGPT2", "time", "MB"], rows)


if __name__ == "__main__":
    for measure, home in zip((smollm2, distilgpt2), sys.argv[1:3], strict=True):
        if not sys.argv[3:] or measure.__name__ in sys.argv[3:]:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(home, f"{measure.__name__}.onnx"), Path(scratch))
