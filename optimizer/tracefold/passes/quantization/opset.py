"""Brings a model to the first opset whose DequantizeLinear has blocks."""

from __future__ import annotations

from collections.abc import Iterator

from tracefold.events import Event
from tracefold.ir.model import all_values
from tracefold.passes.opset.changing import check_opset, convert_opset
from tracefold.passes.quantization import OPSET_WITH_BLOCKS
from tracefold.passes.quantization.matrices import is_large, is_quantized
from tracefold.program.program import Program
from tracefold.verify.comparison import Comparison
from tracefold.verify.verdict import Verdict


def allow_blocks(program: Program, keeps_weights: bool) -> Iterator[Event]:
    """Convert an older model, unless there is nothing to quantize in it."""
    model = program.model
    has_matrices = any(is_large(value.weight) for root in model.roots() for value in all_values(root))
    if model.opset < OPSET_WITH_BLOCKS and has_matrices and not is_quantized(model):
        yield from convert_opset(program, OPSET_WITH_BLOCKS, keeps_weights)


def check_opset_for_blocks(comparison: Comparison) -> Verdict | None:
    return None if comparison.is_unchanged() else check_opset(comparison, OPSET_WITH_BLOCKS)
