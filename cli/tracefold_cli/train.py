"""The `train` command."""

from __future__ import annotations

import os
import re
from typing import Any

import click

from tracefold_cli import flags, terminal
from tracefold_cli.command import Command
from tracefold_cli.curve import curve

_COMMON = "-o -q --config --data --validation --tokenizer --preprocessor --epochs --loss --head --pool --lora --lr"
_SHARE = re.compile(r"(-?\d*[.,]?\d+)\s*(%?)")


@click.command(cls=Command, common=_COMMON, short_help="Fine-tune a model on your data.")
@click.argument("model", type=flags.PATH)
@flags.own("-o", "--output", required=True, type=flags.PATH, metavar="TUNED.onnx", help="Where the tuned model goes.")
@flags.report
@flags.quiet
@flags.data
@flags.data_paths(
    "--validation", help="Data to measure each epoch on, or a share to hold out, such as 0.2. Epoch 0 is untuned."
)
def train(
    model: str, data: list[str], validation: list[str], output: str, report: str | None, quiet: bool, **given: Any
) -> None:
    """Train a model's weights in onnxruntime, and write an inference model.

    \b
    Examples:
      tracefold train cnn.onnx --data photos/ -o tuned.onnx --head auto --validation 0.2
      tracefold train minilm.onnx --data reviews.csv --tokenizer tokenizer.json -o tuned.onnx --head auto --pool mean
      tracefold train gpt2.onnx --data shards/ -o tuned.onnx --lora 8 --optimizer adam --checkpoint run.npz
    """
    with terminal.progress(not quiet) as progress:

        def on_step(done: int, total: int, loss: float) -> None:
            progress(f"Step {done:,} of {total:,}, loss {loss:.4g}", done, total)

        from tracefold.api.training_run import TrainingRun
        from tracefold.report.view import training_findings

        outcome = TrainingRun(flags.typed(given), data, _held_out(validation), output).train(model, report, on_step)
    if not quiet:
        terminal.say(*curve(outcome.report.losses), style="cyan")
        terminal.show(training_findings(outcome.report))
        terminal.say(f"Wrote {output}")


def _held_out(typed: list[str]) -> list[str] | float | None:
    """Return the paths of the validation data, or the share that `0.2` or `20%` stands for."""
    share = _SHARE.fullmatch(typed[0].strip()) if len(typed) == 1 and not os.path.exists(typed[0]) else None
    if share is None:
        return typed or None
    return float(share[1].replace(",", ".")) / (100 if share[2] else 1)
