"""Stores a model's matrices, tables and kernels as integers."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from tracefold.events import Change
from tracefold.options import OptionGroup, check, listed, option
from tracefold.options.training import StepOptions
from tracefold.passes.keep_float32 import KeepFloat32Options
from tracefold.passes.opset import OpsetOptions
from tracefold.passes.ties import TieOptions
from tracefold.program.passes import Pass
from tracefold.verify.options import VerifyOptions

OPSET_WITH_BLOCKS = 21
_BLOCK_SIZES = (16, 32, 64, 128, 256)  # those for which onnxruntime has fast kernels


class WeightOptions(OptionGroup):
    heading = "Cleanup"
    commands = ("optimize", "train")

    weights: Literal["int8", "int4"] | None = option(None, "Store the matrices, tables and kernels as integers.")
    block_size: int = option(32, "How many of those integers share a scale.", "N", needs=("weights",))

    def check(self) -> None:
        is_valid = isinstance(self.block_size, int) and self.block_size in _BLOCK_SIZES
        check(is_valid, f"--block-size must be one of {', '.join(map(str, _BLOCK_SIZES))}")

    @property
    def bits(self) -> int:
        return 4 if self.weights == "int4" else 8


class Quantized(Change):
    """How one matrix is stored. `error` is the norm of its change as a share of its own."""

    name: str
    shape: list[int]
    bits: int
    error: float
    reason: str | None  # why it has more bits than were asked for
    template = "Stored {name} in {bits} bits"


def raise_opset(options: WeightOptions, opset: OpsetOptions, training: StepOptions) -> Iterator[Pass]:
    if options.weights and opset.opset is not None:
        cause = f"--weights needs opset {OPSET_WITH_BLOCKS} or later, which contradicts --opset {opset.opset}"
        check(opset.opset >= OPSET_WITH_BLOCKS, cause, "Leave out --opset.")
    elif options.weights:
        from tracefold.passes.quantization.opset import allow_blocks, check_opset_for_blocks

        yield Pass("BlockOpsetPass", partial(allow_blocks, keeps_weights=training.train), check_opset_for_blocks)


def quantize_frozen(
    options: WeightOptions, keep: KeepFloat32Options, ties: TieOptions, verification: VerifyOptions, step: StepOptions
) -> Iterator[Pass]:
    """In training the pass comes before the step is made, so that the parameters learn beside the integers."""
    if options.weights and step.train:
        yield _pass(options, keep, ties, verification, step)


def quantize(
    options: WeightOptions, keep: KeepFloat32Options, ties: TieOptions, verification: VerifyOptions, step: StepOptions
) -> Iterator[Pass]:
    if options.weights and not step.train:
        yield _pass(options, keep, ties, verification, step)


def _pass(
    options: WeightOptions, keep: KeepFloat32Options, ties: TieOptions, verification: VerifyOptions, step: StepOptions
) -> Pass:
    from tracefold.passes.quantization.checking import check_quantization
    from tracefold.passes.quantization.quantizing import quantize_weights

    run = partial(
        quantize_weights,
        options=options,
        keep=listed(keep.keep_float32),
        merges_tables=not ties.insert_constants,
        verification=verification,
    )
    return Pass("QuantizationPass", run, partial(check_quantization, options=options, is_for_step=step.train))
