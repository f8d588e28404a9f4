"""What a loss compares an output with."""

from __future__ import annotations

from tracefold.options import Loss
from tracefold.shapes.facts import Facts
from tracefold.weights.datatypes import DataType

IGNORED = -100  # the class index that counts for nothing


def target_facts(loss: Loss, output: Facts) -> Facts:
    if loss != "cross-entropy":
        return Facts(output.dtype, output.shape)
    if output.shape is None:
        return Facts(DataType.INT64)
    return Facts(DataType.INT64, output.shape[:-1])
