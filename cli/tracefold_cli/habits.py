"""Advice for command lines that are typed as onnxsim, onnxslim, polygraphy or trtexec take them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tracefold import TracefoldError

_ADVICE_FOR_FLAGS = {
    "Fix shapes with --input-shape NAME=1,3,224,224.": (
        "--overwrite-input-shape",
        "--override-input-shapes",
        "--input-shapes",
        "--shapes",
        "--optshapes",
    ),
    "Dynamic axes stay dynamic, and verification picks sizes for them; --inputs FILE.npz gives your own.": (
        "--test-input-shape",
        "--dynamic-input-shape",
    ),
    "Results are verified by default; --inputs FILE.npz gives your own inputs.": (
        "--model-check",
        "--model-check-inputs",
        "--input-data-path",
    ),
    "Use --no-fold.": ("--skip-constant-folding", "--no-constant-folding"),
    "Use --skip-rule NAME, or --skip-op OP.": (
        "--skip-optimization",
        "--skip-optimizations",
        "--skip-optimizer",
        "--skip-fuse-bn",
        "--skip-fusion-patterns",
    ),
    "Folding grows a file by no more than --max-growth SIZE.": ("--no-large-tensor", "--size-threshold"),
    "Use `tracefold inspect MODEL --format summary`.": ("--inspect",),
    "Use --keep-output NAME for each output to keep.": ("--outputs", "--unused-output"),
    "Use --float16.": ("--dtype", "--fp16"),
    "Use --opset N.": ("--target-opset",),
    "Use --external-data.": ("--save-as-external-data",),
}


def advice_for_flag(typed: str) -> str | None:
    flag = typed.lower().replace("_", "-")
    for advice, flags in _ADVICE_FOR_FLAGS.items():
        if flag in flags:
            return advice
    return None


def check_models(models: Sequence[str], output: str | None) -> None:
    """Refuse an argument after the first that was not meant as a model, and say where it belongs."""
    if not os.path.isfile(models[0]):
        return
    for path in models[1:]:
        if path.lower().endswith((".npz", ".npy")):
            raise TracefoldError("is not a model", file=path, hint=f"To use its arrays, pass --inputs {path}.")
        if os.path.isdir(path) and output is None:
            raise TracefoldError("is a folder, not a model", file=path, hint=f"To write there, pass -o {path}.")
        if not os.path.exists(path):
            raise TracefoldError("cannot be read: there is no such model", file=path, hint=_advice(path, output))


def _advice(path: str, output: str | None) -> str:
    """Say what a missing model may have been meant as: a flag's second value, or the output."""
    is_assignment = "=" in path or ":" in os.path.splitdrive(path)[1]
    is_word = os.path.basename(path) == path and "." not in path
    advice = ["Check the path."]
    if output is None and not is_assignment:
        advice.append(f"To write there, pass -o {path}.")
    if is_assignment or is_word:
        advice.append("To give a flag several values, repeat the flag for each.")
    return " ".join(advice)
