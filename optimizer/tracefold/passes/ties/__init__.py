"""Decides which shared constants stay shared, and copies the others."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from tracefold.events import Change
from tracefold.options import EDITING_COMMANDS, OptionGroup, Patterns, listed, option
from tracefold.options.training import StepOptions
from tracefold.program.passes import Pass


class TieOptions(OptionGroup):
    """Which shared constants are copied."""

    heading = "Training"
    commands = EDITING_COMMANDS

    insert_constants: bool | None = option(
        None,
        "Give each reader of a shared constant its own copy.",
        default_text="in training, where only the exporter tied it",
    )
    keep_tied: Patterns = option((), "Keep these constants shared in any case.", "GLOB")


class Copied(Change):
    """A new copy of a constant. The numbers are those of the log."""

    number: int
    name: str
    original_number: int
    original_name: str
    purpose: Literal["train", "infer"]

    def __str__(self) -> str:
        new, old = f"%{self.number}", f"%{self.original_number}"
        return f"New operand {new:>4} added(copy of {old:>4}) for ({self.purpose}/NCHW)"

    def verbose(self) -> str:
        return f"{self}  # {self.name} = {self.original_name}"


def check_names(options: TieOptions) -> Iterator[Pass]:
    if options.keep_tied:
        from tracefold.passes.ties.insertion import check_ties

        yield Pass("TieCheckPass", partial(check_ties, tied=listed(options.keep_tied)), check=None, keeps_shapes=True)


def copy_constants(options: TieOptions, training: StepOptions) -> Iterator[Pass]:
    if options.insert_constants and not training.train:
        from tracefold.passes.ties.insertion import copy_shared_constants

        run = partial(copy_shared_constants, tied=listed(options.keep_tied))
        yield Pass("ConstantInsertionPass", run, log_tag="ConstInsertPass", logged_when_idle=True)
