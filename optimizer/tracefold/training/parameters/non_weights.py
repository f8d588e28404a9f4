"""Recognizes float constants that are used like weights but must not be trained."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.weights.weight import Weight

_MASKING_MAGNITUDE = 1e4  # A number this large is there to hide attention scores.
_MOST_FOLLOWED = 256  # nodes


def normalizes_input(node: Node) -> bool:
    """Return whether a node is part of a normalization of a graph input, such as (image - mean) / std."""
    while node.op_type in ("Sub", "Div", "Cast", "Transpose") and node.inputs and node.inputs[0] is not None:
        producer = node.inputs[0].producer
        if producer is None:
            return node.inputs[0].weight is None
        node = producer
    return False


def makes_angles(node: Node) -> bool:
    """Return whether a node multiplies positions by frequencies, for both a Sin and a Cos."""
    if node.op_type not in ("Mul", "MatMul", "Einsum"):
        return False
    return _final_ops(node.successors(), traits.VIEWS | {"Transpose", "Concat", "Cast"}) == {"Sin", "Cos"}


def _final_ops(readers: Iterable[Node], passing: Container[str]) -> set[str]:
    """Return the op types of `readers`. For a `passing` op, those of its own readers count instead."""
    ends, pending = set(), list(readers)
    for reader in pending:
        if reader.op_type in passing and len(pending) < _MOST_FOLLOWED:
            pending += reader.successors()
        else:
            ends.add(reader.op_type)
    return ends


def is_mask(weight: Weight, name: str) -> bool:
    """Return whether a constant looks like a mask: it holds huge numbers, or at most two different ones."""
    array = weight.numpy().astype(np.float32)
    low, high = array.min(initial=np.inf), array.max(initial=-np.inf)
    is_moderate = max(-low, high) < _MASKING_MAGNITUDE  # false for NaN too
    if not is_moderate:
        return True
    if not ((array == low) | (array == high)).all():
        return False
    if "mask" in name.lower() and "token" not in name.lower():  # A mask token is a trained embedding.
        return True
    if low == high or 0 not in (low, high) or array.size <= 2:
        return False
    return bool(array.ndim > 1 or high == 1)


def is_open_mask(value: Value, weight: Weight) -> bool:
    """Return whether a constant is zeros added to attention scores, as is left of a mask that hides nothing."""
    return len(weight.dims) > 2 and _final_ops(value.readers(), {"Add"}) == {"Softmax"} and not weight.numpy().any()


def is_rotary_table(weight: Weight) -> bool:
    """Return whether a constant holds cosines or sines for each position from 0 on, with every frequency twice."""
    if len(weight.dims) < 2 or weight.dims[-1] % 2:
        return False
    rows = weight.numpy().reshape(-1, weight.dims[-1])
    if set(rows[0].tolist()) not in ({0}, {1}) or (rows == rows[0]).all() or np.abs(rows).max() > 1:
        return False
    half = rows.shape[1] // 2
    return np.array_equal(rows[:, :half], rows[:, half:]) or np.array_equal(rows[:, ::2], rows[:, 1::2])


def is_neutral_affine(value: Value, weight: Weight) -> bool:
    """Return whether a constant is a normalization's scale of ones or bias of zeros, as exporters make them up."""
    uses = value.uses()
    if not all(node.op_type in traits.NORMALIZATIONS for node, _ in uses):
        return False
    places = {index for _, index in uses}.difference(traits.STATISTICS)
    if places == {1}:  # the scale
        return bool((weight.numpy() == 1).all())
    if places == {2}:  # the bias
        return bool((weight.numpy() == 0).all())
    return False
