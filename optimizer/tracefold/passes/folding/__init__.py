"""Folding: computes what constants alone decide, and applies the rewrite rules."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from tracefold.events import Change
from tracefold.limits import GIB, KIB
from tracefold.options import OptionGroup, Patterns, check_range, listed, option, parse_size
from tracefold.options.training import StepOptions
from tracefold.options.values import comma_lists
from tracefold.passes.keep_float32 import KeepFloat32Options
from tracefold.passes.last_token import LastTokenOptions
from tracefold.program.passes import Pass


class FoldOptions(OptionGroup):
    """Whether constants are folded, with which rules, and how far the file may grow."""

    heading = "Folding"

    fold: bool = option(True, "Compute constant nodes and apply the rules.")
    fold_policy: Literal["fuse", "pool"] = option("fuse", "`pool` also stores tensors that repeat a value.")
    max_growth: int | str | None = option(
        None, "How much folding may add to the file, such as 10MB.", "SIZE", default_text="4KiB, or 1GiB with pool"
    )
    skip_op: Patterns = option((), "Leave these ops alone.", "OP", parse=comma_lists)
    skip_rule: Patterns = option((), "Switch these rules off.", "NAME", parse=comma_lists)

    def check(self) -> None:
        check_range("max_growth", self.growth_limit, 0)

    @property
    def growth_limit(self) -> int:
        if self.max_growth is None:
            return GIB if self.fold_policy == "pool" else 4 * KIB
        return parse_size(self.max_growth)


class NotFolded(Change):
    """A constant node that stays."""

    node: str
    reason: str
    template = "Left {node}: {reason}"
    is_detail = True


def fold(
    options: FoldOptions, training: StepOptions, last: LastTokenOptions, keep: KeepFloat32Options
) -> Iterator[Pass]:
    if keep.keep_float32 and last.last_token:  # Its globs name single layers.
        options = replace(options, skip_rule=(*listed(options.skip_rule), "merge_products"))
    if options.fold:
        yield fold_pass(options, for_gradients=training.train, for_generation=last.last_token)


def fold_pass(options: FoldOptions, for_gradients: bool, for_generation: bool = False) -> Pass:
    from tracefold.passes.folding.rewriting import chosen_rules, fold_constants

    run = partial(fold_constants, rules=chosen_rules(options, for_gradients, for_generation), options=options)
    return Pass("ConstantFoldingPass", run, keeps_shapes=True, log_tag="ConstFoldPass")
