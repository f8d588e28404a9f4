"""Recognizes float constants that sit where a weight could and are none."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.shapes import families
from tracefold.weights.weight import Weight

_MASKING = 1e4
_MOST_FOLLOWED = 256


def normalizes_input(node: Node) -> bool:
    """(image - mean) / std"""
    while node.op_type in ("Sub", "Div", "Cast", "Transpose") and node.inputs and node.inputs[0] is not None:
        producer = node.inputs[0].producer
        if producer is None:
            return node.inputs[0].weight is None
        node = producer
    return False


def makes_angles(node: Node) -> bool:
    """Positions times frequencies, on their way to both Sin and Cos."""
    if node.op_type not in ("Mul", "MatMul", "Einsum"):
        return False
    return _ends(node.successors(), families.VIEWS | {"Transpose", "Concat", "Cast"}) == {"Sin", "Cos"}


def _ends(readers: Iterable[Node], passing: Container[str]) -> set[str]:
    """Return the ops that some readers are, or lead to through the `passing` ones."""
    ends, pending = set(), list(readers)
    for reader in pending:
        if reader.op_type in passing and len(pending) < _MOST_FOLLOWED:
            pending += reader.successors()
        else:
            ends.add(reader.op_type)
    return ends


def is_mask(weight: Weight, name: str) -> bool:
    array = weight.numpy().astype(np.float32)
    low, high = array.min(initial=np.inf), array.max(initial=-np.inf)
    if not max(-low, high) < _MASKING:
        return True
    if not ((array == low) | (array == high)).all():
        return False
    named = "mask" in name.lower() and "token" not in name.lower()
    return named or bool(low != high and 0 in (low, high) and (array.ndim > 1 or high == 1) and array.size > 2)


def is_open_mask(value: Value, weight: Weight) -> bool:
    """Zeros added to attention scores: what is left of a mask that hides nothing."""
    return len(weight.dims) > 2 and _ends(value.readers(), {"Add"}) == {"Softmax"} and not weight.numpy().any()


def is_rotary_table(weight: Weight) -> bool:
    """Cosines or sines for each position from 0 on, with every frequency twice."""
    if len(weight.dims) < 2 or weight.dims[-1] % 2:
        return False
    rows = weight.numpy().reshape(-1, weight.dims[-1])
    if set(rows[0].tolist()) not in ({0}, {1}) or (rows == rows[0]).all() or np.abs(rows).max() > 1:
        return False
    half = rows.shape[1] // 2
    return np.array_equal(rows[:, :half], rows[:, half:]) or np.array_equal(rows[:, ::2], rows[:, 1::2])


def is_neutral_affine(value: Value, weight: Weight) -> bool:
    """Ones as a scale or zeros as a bias, which exporters give to a normalization that has none."""
    uses = value.uses()
    if not all(node.op_type in families.NORMALIZATIONS for node, _ in uses):
        return False
    places = {index for _, index in uses}.difference(families.STATISTICS)
    return places in ({1}, {2}) and bool((weight.numpy() == (places == {1})).all())
