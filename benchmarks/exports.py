"""Exports the twelve model families of the tests with both of PyTorch's exporters.

Usage: exports.py FOLDER

Each FAMILY/EXPORTER folder gets SIZE.onnx at fixed sizes, SIZE.npz with inputs and PyTorch's output, dynamic.onnx with
a dynamic batch, and unfolded.onnx with every axis dynamic that can be.
"""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "exports"))
families = import_module("families")


def export_family(family: str, folder: Path, dynamo: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # This goes first: once dynamo has traced an LSTM at a fixed length, it cannot make that length dynamic.
    if not (folder / "unfolded.onnx").exists():
        families.export(*families.build(family), folder / "unfolded.onnx", dynamo=dynamo)
    exported, unseen = ([families.sizes_at(family, batch) for batch in batches] for batches in ((1, 2, 3), (5, 8)))
    if family in families.SEQUENCE_FAMILIES:
        exported, unseen = [*exported, (2, 9), (3, 20)], [*unseen, (4, 7), (1, 31)]
    for sizes in (*exported, *unseen):
        path, feed = folder / "x".join(map(str, sizes)), families.inputs_at(family, sizes)
        np.savez(path.with_suffix(".npz"), expected=families.expected(family, feed), **feed)
        if sizes in exported and not path.with_suffix(".onnx").exists():
            families.export_static(family, sizes, path.with_suffix(".onnx"), dynamo=dynamo)
    if not (folder / "dynamic.onnx").exists():
        families.export_dynamic(family, folder / "dynamic.onnx", dynamo=dynamo)


if __name__ == "__main__":
    for name in families.FAMILIES:
        for exporter in ("script", "dynamo"):
            export_family(name, Path(sys.argv[1], name, exporter), dynamo=exporter == "dynamo")
