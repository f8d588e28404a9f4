"""Converts a model to float16 where its values fit."""

from collections.abc import Iterator
from functools import partial

from tracefold.events import Change
from tracefold.options import OptionGroup, listed, option
from tracefold.passes.keep_float32 import KeepFloat32Options
from tracefold.program.passes import Pass
from tracefold.verify.options import VerifyOptions


class Float16Options(OptionGroup):
    heading = "Cleanup"

    float16: bool = option(False, "Compute in float16 where the values fit. The interface stays.")


class KeptFloat32(Change):
    """A node that has a float16 form, and whose values do not fit it."""

    node: str
    op: str
    reason: str
    template = "Kept {node} in float32: a value {reason}"


def float16(options: Float16Options, keep: KeepFloat32Options, verification: VerifyOptions) -> Iterator[Pass]:
    if options.float16:
        from tracefold.passes.float16.measuring import check_float16, convert_to_float16

        run = partial(convert_to_float16, keep=listed(keep.keep_float32), verification=verification)
        yield Pass("Float16Pass", run, check_float16)
