"""The `inspect` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from tracefold_cli import flags, terminal
from tracefold_cli.command import Command

if TYPE_CHECKING:
    from tracefold.api.inspect import Format

_COMMON = "--format -v --config --keep-output --opset --dim --dynamic-batch --promote --train"
_FORMATS = ["log", "trace", "json", "dot", "summary"]


@click.command(cls=Command, common=_COMMON, short_help="Print a model's graph and orders.")
@flags.models
@flags.own(
    "--format",
    "form",
    type=click.Choice(_FORMATS),
    metavar="FORMAT",
    default="log",
    default_text="log",
    help="log, trace, json, dot or summary.",
)
@flags.own("-v", "--verbose", is_flag=True, help="Show names, types and shapes too.")
def inspect(models: tuple[str, ...], form: Format, verbose: bool, **given: Any) -> None:
    """Print models in linear order. Nothing is folded and nothing is written.

    \b
    Examples:
      tracefold inspect model.onnx --format summary
      tracefold inspect model.onnx --train -v
      tracefold inspect a.onnx b.onnx --promote --format trace
      tracefold inspect model.onnx --format dot | dot -Tsvg > model.svg
    """
    from tracefold.api.inspect import inspect_models

    lines, notes = inspect_models(models, flags.typed(given), form, verbose)
    if form == "log":
        terminal.log(lines)
    else:
        terminal.out(lines)
    for note in dict.fromkeys(notes):
        terminal.warning(note)
