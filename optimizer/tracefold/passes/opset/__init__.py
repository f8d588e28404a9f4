"""Converts a model to another opset."""

from collections.abc import Iterator
from functools import partial

from tracefold.options import EDITING_COMMANDS, OptionGroup, option
from tracefold.options.training import StepOptions
from tracefold.program.passes import Pass


class OpsetOptions(OptionGroup):
    heading = "Cleanup"
    commands = EDITING_COMMANDS

    opset: int | None = option(None, "Convert to this opset, then fold with its ops.", "N", default_text="the model's")


def change_opset(options: OpsetOptions, training: StepOptions) -> Iterator[Pass]:
    if options.opset is not None:
        from tracefold.passes.opset.changing import check_opset, convert_opset

        run = partial(convert_opset, target=options.opset, keeps_weights=training.train)
        yield Pass("OpsetPass", run, partial(check_opset, target=options.opset))
