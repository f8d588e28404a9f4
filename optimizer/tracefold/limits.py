"""Bounds on the work that a model can ask for. All lie well above what real models need."""

from __future__ import annotations

import math
import os

from tracefold.errors import OptionError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

GRAPH_DEPTH = 30  # Protobuf reads 100 nested messages, and each level of subgraph takes three.
INLINED_NODES = 200_000
FOLD_BYTES = 256 * MIB  # of one tensor that folding computes, unless four times its weights are more
FOLD_TRIPS = 10_000  # of one constant Loop
GENERATED_BYTES = GIB  # of one set of generated inputs


def run_seconds(data_bytes: int) -> float:
    """Return how long onnxruntime may take for one run of a model and inputs of this size."""
    return (10 + data_bytes / MIB) * _scale()


def compile_seconds(data_bytes: int) -> float:
    """Return how long a backend may take to compile a model of this size."""
    return (600 + data_bytes / MIB) * _scale()


def run_memory(data_bytes: int) -> int:
    """Return how many bytes onnxruntime may allocate for a model and inputs of this size."""
    return int((2 * GIB + 16 * data_bytes) * _scale())


def _scale() -> float:
    text = os.environ.get("TRACEFOLD_LIMIT_SCALE") or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 0 < scale <= 1e4:
        raise OptionError(f"TRACEFOLD_LIMIT_SCALE is {text!r}", hint="Set it to a number above 0 and up to 10000.")
    return scale
