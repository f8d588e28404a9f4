"""The `diff` command."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

import tracefold
from tracefold_cli import flags, terminal
from tracefold_cli.command import Command

if TYPE_CHECKING:
    from tracefold.api.diff import Format

_DIFFERENT = 3  # the status of any failed check


@click.command(cls=Command, short_help="Show how two models differ.")
@click.argument("first", type=flags.PATH, metavar="A")
@click.argument("second", type=flags.PATH, metavar="B")
@flags.own(
    "--format",
    "form",
    type=click.Choice(["text", "json", "markdown", "html"]),
    metavar="FORMAT",
    default="text",
    default_text="text",
    help="text, json, markdown or html.",
)
@flags.own("--exit-code", is_flag=True, help="Exit with 3 unless the models are identical.")
def diff(first: str, second: str, form: Format, exit_code: bool) -> None:
    """Print how B differs from A. They are matched by structure, so inner names and node order do not count.

    \b
    Examples:
      tracefold diff yesterday.onnx today.onnx
      tracefold diff base.onnx tuned.onnx --format html > diff.html
      tracefold diff released.onnx exported.onnx --exit-code
    """
    with terminal.progress() as progress:
        progress("Comparing", 0, 1)
        result = tracefold.diff(first, second)
        text = result.render(form)
    terminal.out([text.removesuffix("\n")])
    if exit_code and result.verdict != "identical":
        click.get_current_context().exit(_DIFFERENT)
