"""tracefold inspect"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from tracefold.options import Options
from tracefold_cli import flags, terminal

if TYPE_CHECKING:
    from tracefold.api.inspect import Format


@click.command(short_help="Print a model's graph and orders.")
@flags.models
@click.option(
    "--format",
    "form",
    type=click.Choice(["log", "trace", "json", "dot", "summary"]),
    default="log",
    show_default=True,
    help="How to print the graph.",
)
@click.option("-v", "--verbose", is_flag=True, help="Show names, types and shapes beside the numbers.")
@click.option("--promote", is_flag=True, help="Make inputs of constants that differ from the models before.")
@flags.promote_input
@click.option("--train", is_flag=True, help="Append a loss, split shared parameters and show the backward order.")
@flags.objective
@flags.tuning
@flags.keep_tied
def inspect(models: tuple[str, ...], form: Format, verbose: bool, promote: bool, **given: Any) -> None:
    """Print models in linear order. Nothing is folded and nothing is written.

    \b
    Examples:
      tracefold inspect model.onnx --format summary
      tracefold inspect model.onnx --train -v
      tracefold inspect a.onnx b.onnx --promote --format trace
      tracefold inspect model.onnx --format dot | dot -Tsvg > model.svg
    """
    if promote:  # Otherwise it stays unset, as False would contradict --promote-input.
        given["promote"] = True
    options = Options(fold=False, **given)
    from tracefold.api.inspect import inspect_models

    lines, notes = inspect_models(models, options, form, verbose)
    if form == "log":
        terminal.log(lines)
    else:
        terminal.out(lines)
    for note in dict.fromkeys(notes):
        terminal.warning(note)
