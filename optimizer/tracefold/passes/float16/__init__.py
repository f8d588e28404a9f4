"""Converts a model to float16 where that is safe."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from tracefold.events import Change
from tracefold.options import OptionGroup, listed, option
from tracefold.passes.folding import FoldOptions
from tracefold.passes.keep_float32 import KeepFloat32Options
from tracefold.program.passes import Pass
from tracefold.verify.options import VerifyOptions

Why = Literal[
    "overflows", "vanishes", "may overflow", "must be exact", "never ran", "loses accuracy", "does not load", "named"
]


class Float16Options(OptionGroup):
    heading = "Cleanup"

    float16: bool = option(False, "Halve the weights, and compute in float16 where that is safe.")


class KeptFloat32(Change):
    """A node that has a float16 form, and stays float32."""

    node: str
    op: str
    reason: Why
    template = "Kept {node} in float32: {reason}"
    is_detail = True


def float16(
    options: Float16Options, keep: KeepFloat32Options, folding: FoldOptions, verification: VerifyOptions
) -> Iterator[Pass]:
    if options.float16:
        from tracefold.passes.float16.converting import check_float16, convert_to_float16

        patterns, ops = listed(keep.keep_float32), listed(folding.skip_op)
        run = partial(convert_to_float16, patterns=patterns, skipped_ops=ops, verification=verification)
        yield Pass("Float16Pass", run, check_float16)
