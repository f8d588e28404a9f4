"""What a loss compares an output with."""

from __future__ import annotations

from tracefold.options import Loss
from tracefold.shapes.facts import Facts
from tracefold.weights.datatypes import DataType

IGNORED = -100  # the class index that counts for nothing


def target_facts(loss: Loss, output: Facts) -> Facts:
    if loss == "cross-entropy":
        return Facts(DataType.INT64, output.shape and output.shape[:-1])
    return Facts(output.dtype, output.shape)
