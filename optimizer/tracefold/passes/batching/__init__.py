"""Makes the fixed batch size of an export dynamic, by following the examples through its graph."""

from collections.abc import Iterator, Mapping
from functools import partial

from tracefold.options import EDITING_COMMANDS, OptionGroup, option, shape_syntax
from tracefold.options.training import StepOptions
from tracefold.program.passes import SAME_AT_FIXED_SIZES, Pass


class BatchOptions(OptionGroup):
    """Whether a fixed batch size is made dynamic, and along which axes."""

    heading = "Sizes"
    commands = EDITING_COMMANDS

    dynamic_batch: bool = option(False, "Make the fixed batch size of an export dynamic.")
    batch_axis: Mapping[str, int] = option(
        {},
        "The batch axis of an input.",
        "NAME=AXIS",
        default_text="0",
        parse=shape_syntax.batch_axes,
        needs=("dynamic_batch",),
    )


def dynamic_batch(options: BatchOptions, training: StepOptions) -> Iterator[Pass]:
    if options.dynamic_batch:
        from tracefold.passes.batching.free_batch import check_batches, fix_traced_batch, free_batch_axis

        yield Pass("TracedBatchPass", partial(fix_traced_batch, named=options.batch_axis), SAME_AT_FIXED_SIZES)
        run = partial(free_batch_axis, named=options.batch_axis, keeps_weights=training.train)
        yield Pass("DynamicBatchPass", run, check_batches)
