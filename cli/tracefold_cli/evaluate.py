"""The `evaluate` command."""

from __future__ import annotations

import json
from typing import Any

import click

from tracefold_cli import flags, terminal
from tracefold_cli.command import Command

_COMMON = "--json -q --data --tokenizer --text-column --label-column --preprocessor --loss --batch-size"


@click.command(cls=Command, common=_COMMON, short_help="Measure a model's loss and accuracy on your data.")
@click.argument("model", type=flags.PATH)
@flags.own("--json", "prints_json", is_flag=True, help="Print the figures as JSON.")
@flags.quiet
@flags.data
def evaluate(model: str, data: list[str], prints_json: bool, quiet: bool, **given: Any) -> None:
    """Run a model on every example, and print its loss with its accuracy or perplexity.

    \b
    Examples:
      tracefold evaluate tuned.onnx --data test.csv --tokenizer tokenizer.json
      tracefold evaluate tuned.onnx --data photos/ --json
    """
    with terminal.progress(not quiet) as progress:
        from tracefold.api.evaluate import as_json, measure
        from tracefold.report.evaluation import evaluation_findings

        evaluation = measure(model, data, flags.typed(given), progress)
    if prints_json:
        terminal.out([json.dumps(as_json(evaluation), indent=2)])
    if not quiet:
        terminal.show(evaluation_findings(evaluation))
