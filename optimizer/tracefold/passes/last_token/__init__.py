"""Makes a language model give the logits of its last position alone."""

from collections.abc import Iterator

from tracefold.events import Change
from tracefold.options import OptionGroup, check, option
from tracefold.options.training import StepOptions
from tracefold.program.passes import Pass


class LastTokenOptions(OptionGroup):
    heading = "Cleanup"
    commands = ("optimize", "inspect")

    last_token: bool = option(False, "Compute a decoder's logits for the last position alone.")


class KeptLastToken(Change):
    """The output that now has one position."""

    name: str
    template = "Kept only the last position of {name}"


def last_token(options: LastTokenOptions, training: StepOptions) -> Iterator[Pass]:
    if options.last_token:
        cause = "--last-token contradicts --train, which learns from every position"
        check(not training.train, cause, "Train first, and optimize the tuned model with --last-token.")
        from tracefold.passes.last_token.slicing import check_last_token, keep_last_token

        yield Pass("LastTokenPass", keep_last_token, check_last_token)
