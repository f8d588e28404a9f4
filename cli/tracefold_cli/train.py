"""tracefold train"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

import tracefold
from tracefold_cli import flags, summary, terminal

if TYPE_CHECKING:
    from tracefold.report.records import TrainReport

_WIDTH, _HEIGHT, _MOST_EPOCHS = 60, 8, 12
_BLOCKS = " ▁▂▃▄▅▆▇█"


@click.command(short_help="Fine-tune a model on data in an .npz file.")
@click.argument("model", type=flags.PATH)
@click.option("--data", required=True, type=flags.PATH, metavar="FILE.npz", help="The model's inputs, and `target`.")
@click.option("-o", "--output", required=True, type=flags.PATH, metavar="TUNED.onnx", help="The tuned model.")
@click.option("--report", type=flags.PATH, metavar="FILE", help="Where the report goes; .md gives Markdown.")
@click.option("--epochs", type=int, default=1, show_default=True, metavar="N", help="Passes over the data.")
@click.option("--batch-size", type=int, metavar="N", help="[default: 32, or the model's fixed size]")
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="For shuffling and dropout.")
@click.option("--validation", type=flags.PATH, metavar="FILE.npz", help="Data to measure the loss on after each epoch.")
@click.option("--checkpoint", type=flags.PATH, metavar="FILE", help="Save here after each epoch, and on Ctrl-C.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint.")
@flags.objective
@flags.update
@flags.keep_tied
@click.option("--insert-constants/--no-insert-constants", default=True, help="Train shared parameters apart.")
@click.option("--promote/--no-promote", default=True, help="--no-promote compiles for each step size.")
@click.option("--verify/--no-verify", default=True, help="Check the model, its loss and its gradient first.")
@flags.quiet
def train(model: str, data: str, output: str, quiet: bool, **given: Any) -> None:
    """Train a model's weights in onnxruntime, and write an inference model with the same interface.

    \b
    Examples:
      tracefold train cnn.onnx --data digits.npz -o tuned.onnx --loss cross-entropy --optimizer adam --epochs 10
      tracefold train bert.onnx --data d.npz -o tuned.onnx --trainable 'head.*' --checkpoint run.npz --resume
    """
    with terminal.progress(not quiet) as progress:

        def on_step(done: int, total: int, loss: float) -> None:
            progress(f"Step {done:,} of {total:,}, loss {loss:.4g}", done, total)

        report = tracefold.train(model, data, output, on_step=on_step, **given)._report
    if not quiet:
        _summarize(report, output)
    if report.verified == "not verified":
        terminal.warning(f"not verified: {report.verification}")
    if dropped := report.dropped_per_epoch:
        terminal.warning(f"the model's batch size is fixed, so each epoch left out {dropped} examples")


def _summarize(report: TrainReport, output: str) -> None:
    terminal.say(*curve(report.losses), style="cyan")
    epochs = report.epochs
    shown = [*epochs[: -1 : -(-len(epochs) // _MOST_EPOCHS)], epochs[-1]]
    heads = ["epoch", "loss", "validation loss"][: 2 + any(e.validation_loss is not None for e in epochs)]
    rows = [[e.epoch, *("" if v is None else f"{v:.5g}" for v in (e.loss, e.validation_loss))] for e in shown]
    terminal.show(terminal.table(heads, (row[: len(heads)] for row in rows), numeric=heads))
    summary.show_trained(report)
    steps = report.steps - report.resumed_at
    terminal.say(f"Trained {len(report.parameters):,} parameters for {steps:,} steps in {report.seconds:.1f} s")
    terminal.say(f"Sessions created: {report.sessions:,} (step sizes: {report.compiles.before:,})", style="bold")
    if report.verified == "passed":
        terminal.say(f"Verified {report.verification}", style="green")
    terminal.say(f"Wrote {output}")


def curve(losses: Sequence[float]) -> Iterator[str]:
    """Draw the losses as columns, each the mean of its share of the steps."""
    width = min(_WIDTH, len(losses))
    shares = [losses[i * len(losses) // width : (i + 1) * len(losses) // width] for i in range(width)]
    means = [sum(share) / len(share) for share in shares]
    low, high = min(means), max(means)
    heights = [1 + round((mean - low) / (high - low or 1) * (8 * _HEIGHT - 1)) for mean in means]
    for row in reversed(range(_HEIGHT)):
        label = f"{high:.4g}" if row == _HEIGHT - 1 else f"{low:.4g}" if row == 0 else ""
        yield f"{label:>10} │" + "".join(_BLOCKS[min(max(height - 8 * row, 0), 8)] for height in heights)
    yield f"{'loss':>10} └ steps 1 to {len(losses):,}"
