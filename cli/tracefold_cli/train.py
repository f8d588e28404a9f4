"""The `train` command."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from tracefold_cli import flags, paths, terminal
from tracefold_cli.command import Command
from tracefold_cli.curve import curve

_COMMON = "-o -q --config --data --validation --epochs --batch-size --loss --head --pool --lora --optimizer --lr"
_data = partial(
    flags.own, multiple=True, type=flags.PATH, metavar="PATH", callback=paths.expand_patterns, heading="The run"
)


@click.command(cls=Command, common=_COMMON, short_help="Fine-tune a model on your data.")
@click.argument("model", type=flags.PATH)
@flags.own("-o", "--output", required=True, type=flags.PATH, metavar="TUNED.onnx", help="Where the tuned model goes.")
@flags.report
@flags.quiet
@_data(
    "--data", required=True, help="The model's inputs and `target`. An .npz file, or a folder of shards or .npy files."
)
@_data("--validation", help="Data to measure each epoch on. The untuned model is epoch 0.")
def train(
    model: str, data: list[str], validation: list[str], output: str, report: str | None, quiet: bool, **given: Any
) -> None:
    """Train a model's weights in onnxruntime, and write an inference model.

    \b
    Examples:
      tracefold train cnn.onnx --data digits.npz -o tuned.onnx --head 10 --optimizer adam --epochs 10
      tracefold train minilm.onnx --data shards/ -o tuned.onnx --head 4 --pool mean --trainable 'head.*'
      tracefold train gpt2.onnx --data d.npz -o tuned.onnx --lora 8 --shift-labels --checkpoint run.npz
    """
    with terminal.progress(not quiet) as progress:

        def on_step(done: int, total: int, loss: float) -> None:
            progress(f"Step {done:,} of {total:,}, loss {loss:.4g}", done, total)

        from tracefold.api.training_run import TrainingRun
        from tracefold.report.view import training_findings

        outcome = TrainingRun(flags.typed(given), data, validation or None, output).train(model, report, on_step)
    if not quiet:
        terminal.say(*curve(outcome.report.losses), style="cyan")
        terminal.show(training_findings(outcome.report))
        terminal.say(f"Wrote {output}")
