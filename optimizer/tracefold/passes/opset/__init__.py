"""Converts a model to another opset, or another IR version."""

from collections.abc import Iterator
from functools import partial

from tracefold.options import EDITING_COMMANDS, OptionGroup, option
from tracefold.options.training import StepOptions
from tracefold.passes.cleanup import FileOptions
from tracefold.program.passes import Pass


class OpsetOptions(OptionGroup):
    heading = "Cleanup"
    commands = EDITING_COMMANDS

    opset: int | None = option(None, "Convert to this opset, then fold with its ops.", "N", default_text="the model's")
    ir_version: int | None = option(
        None,
        "Write this version of the file format.",
        "N",
        default_text="the model's; with --opset, the oldest that fits",
        commands=("optimize", "train"),
    )


def change_opset(options: OpsetOptions, training: StepOptions) -> Iterator[Pass]:
    if options.opset is not None:
        from tracefold.passes.opset.changing import check_opset, convert_opset

        run = partial(convert_opset, target=options.opset, keeps_weights=training.train)
        yield Pass("OpsetPass", run, partial(check_opset, target=options.opset))


def change_ir_version(options: OpsetOptions, files: FileOptions) -> Iterator[Pass]:
    if options.ir_version is None and options.opset is None:
        return
    from tracefold.passes.opset.ir_version import check_ir_version, lower_ir_version, set_ir_version

    if options.ir_version is None:
        lower = partial(lower_ir_version, keeps_metadata=files.keep_metadata)
        yield Pass("IRVersionPass", lower, check=None, keeps_shapes=True, also_on_step=True)
    else:
        run = partial(set_ir_version, version=options.ir_version, keeps_metadata=files.keep_metadata)
        yield Pass("IRVersionPass", run, partial(check_ir_version, version=options.ir_version), also_on_step=True)


def keep_portable(options: OpsetOptions) -> Iterator[Pass]:
    if options.opset is None:
        from tracefold.passes.folding.portability import withhold_new_ops

        yield Pass("PortabilityPass", withhold_new_ops, check=None, keeps_shapes=True)
