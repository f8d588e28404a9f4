"""tracefold train"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from tracefold.options import Schedule
from tracefold_cli import flags, paths, summary, terminal
from tracefold_cli.groups import GroupedCommand

if TYPE_CHECKING:
    from tracefold.report.records import TrainReport
    from tracefold.training.records import Epoch

_MOST_EPOCHS = 12  # in the table
_CURVE_WIDTH, _CURVE_HEIGHT = 60, 8  # in characters
_BLOCKS = " ▁▂▃▄▅▆▇█"
_LEVELS_PER_ROW = len(_BLOCKS) - 1


_OUTPUT = [
    click.option(
        "-o", "--output", required=True, type=flags.PATH, metavar="TUNED.onnx", help="Where the tuned model goes."
    ),
    flags.report,
    flags.keep_metadata,
    click.option("--checkpoint", type=flags.PATH, metavar="FILE", help="Save here after each epoch, and on Ctrl-C."),
    flags.quiet,
]
_TRAINING = [
    click.option(
        "--data",
        required=True,
        multiple=True,
        type=flags.PATH,
        callback=paths.expand_patterns,
        help="The model's inputs and `target`: an .npz file, or a folder of shards or .npy files. May be repeated.",
    ),
    click.option(
        "--validation",
        multiple=True,
        type=flags.PATH,
        callback=paths.expand_patterns,
        help="Data to measure the loss and the accuracy on, before training and after each epoch.",
    ),
    click.option("--keep-best", is_flag=True, help="Write the epoch with the lowest validation loss."),
    click.option("--patience", type=int, metavar="N", help="Stop after N epochs without a lower validation loss."),
    click.option("--epochs", type=int, default=1, show_default=True, metavar="N", help="Passes over the data."),
    click.option(
        "--batch-size", type=int, metavar="N", help="Examples in each step.  [default: 32, or the model's fixed size]"
    ),
    click.option("--resume", is_flag=True, help="Go on from the checkpoint."),
    flags.objective,
    flags.update,
    click.option(
        "--schedule",
        type=flags.choice(Schedule),
        default="constant",
        show_default=True,
        help="How the step size falls to 0 by the end of the run.",
    ),
    click.option("--warmup", type=int, default=0, metavar="N", help="Raise the step size from 0 over N steps."),
    click.option(
        "--insert-constants/--no-insert-constants",
        default=None,
        help="Copy a shared parameter for each reader, or for none.  [default: where only the exporter tied it]",
    ),
    flags.keep_tied,
]
_RUNTIME = [
    click.option(
        "--threads", type=int, metavar="N", help="How many threads a step uses.  [default: one for each core]"
    ),
    click.option("--provider", metavar="NAME", help="The onnxruntime execution provider.  [default: cpu]"),
    click.option(
        "--promote/--no-promote",
        default=True,
        help="Make the step size an input; --no-promote compiles for each step size.  [default: on]",
    ),
]
_VERIFICATION = [
    click.option(
        "--verify/--no-verify", default=True, help="Check the model, its loss and its gradient first.  [default: on]"
    ),
]


@click.command(
    cls=GroupedCommand,
    short_help="Fine-tune a model on your data.",
    groups={
        "Training": _TRAINING,
        "Adaptation": [flags.tuning],
        "Output": _OUTPUT,
        "Runtime": _RUNTIME,
        "Verification": _VERIFICATION,
    },
)
@click.argument("model", type=flags.PATH)
def train(model: str, quiet: bool, **given: Any) -> None:
    """Train a model's weights in onnxruntime, and write an inference model.

    \b
    Examples:
      tracefold train cnn.onnx --data digits.npz -o tuned.onnx --head 10 --optimizer adam --epochs 10
      tracefold train minilm.onnx --data shards/ -o tuned.onnx --head 4 --pool mean --trainable 'head.*'
      tracefold train gpt2.onnx --data d.npz -o tuned.onnx --lora 8 --shift-labels --checkpoint run.npz
    """
    output = given["output"]
    with terminal.progress(not quiet) as progress:

        def on_step(done: int, total: int, loss: float) -> None:
            progress(f"Step {done:,} of {total:,}, loss {loss:.4g}", done, total)

        from tracefold.api.train import train_with_flags

        report = train_with_flags(model, on_step, given).report
    if not quiet:
        _summarize(report, output)
    if report.verified == "not verified":
        terminal.warning(f"not verified: {report.verification}")
    if dropped := report.dropped_per_epoch:
        terminal.warning(f"as in the run that it resumes, each epoch left out {dropped} examples")


def _summarize(report: TrainReport, output: str) -> None:
    terminal.say(*curve(report.losses), style="cyan")
    _show_epochs(report.epochs)
    if report.stopped == "patience":
        terminal.say(f"Stopped after epoch {report.epochs[-1].epoch}, as the validation loss no longer fell")
    if report.best_epoch is not None:
        terminal.say(f"Kept epoch {report.best_epoch}, which has the lowest validation loss")
    summary.show_trained(report)
    if report.shift_labels:
        terminal.say("Labels are shifted: each position learns the next token")
    if report.mask is not None:
        terminal.say(f"Positions that {report.mask} hides are left out of the loss")
    for table, row in report.padding_rows.items():
        terminal.say(f"Row {row} of {table} is zero, so lookups do not train it, unless you pass --learn-padding")
    steps = report.steps - report.resumed_at
    terminal.say(f"Trained {len(report.parameters):,} parameters for {steps:,} steps in {report.seconds:.1f} s")
    terminal.say(f"Sessions created: {report.sessions:,} (step sizes: {report.compiles.before:,})", style="bold")
    if report.verified == "passed":
        terminal.say(f"Verified {report.verification}", style="green")
    terminal.say(f"Wrote {output}")


def _show_epochs(epochs: Sequence[Epoch]) -> None:
    """Show the losses of evenly spaced epochs, and of the last."""
    spacing = math.ceil(len(epochs) / _MOST_EPOCHS)
    shown = [*epochs[:-1:spacing], epochs[-1]]
    headings = ["epoch", "loss"]
    rows = [[str(epoch.epoch), _loss_text(epoch.loss)] for epoch in shown]
    if any(epoch.validation_loss is not None for epoch in epochs):
        headings.append("validation loss")
        for row, epoch in zip(rows, shown, strict=True):
            row.append(_loss_text(epoch.validation_loss))
    if any(epoch.validation_accuracy is not None for epoch in epochs):
        headings.append("accuracy")
        for row, epoch in zip(rows, shown, strict=True):
            row.append("" if epoch.validation_accuracy is None else f"{epoch.validation_accuracy:.1%}")
    terminal.show(terminal.table(headings, rows, numeric=headings))


def _loss_text(loss: float | None) -> str:
    if loss is None:
        return ""
    return f"{loss:.5g}"


def curve(losses: Sequence[float]) -> Iterator[str]:
    """Draw the losses as columns, each the mean of its share of the steps."""
    means = _column_means(losses)
    low, high = min(means), max(means)
    spread = high - low
    if spread == 0:
        spread = 1
    levels = _LEVELS_PER_ROW * _CURVE_HEIGHT
    heights = [1 + round((mean - low) / spread * (levels - 1)) for mean in means]
    labels = {0: f"{low:.4g}", _CURVE_HEIGHT - 1: f"{high:.4g}"}
    for row in reversed(range(_CURVE_HEIGHT)):
        blocks = "".join(_block(height, row) for height in heights)
        yield f"{labels.get(row, ''):>10} │{blocks}"
    yield f"{'loss':>10} └ steps 1 to {len(losses):,}"


def _column_means(losses: Sequence[float]) -> list[float]:
    width = min(_CURVE_WIDTH, len(losses))
    means = []
    for column in range(width):
        share = losses[column * len(losses) // width : (column + 1) * len(losses) // width]
        means.append(sum(share) / len(share))
    return means


def _block(height: int, row: int) -> str:
    """Return the character that a column of this height has in a row, counted from the bottom."""
    filled = height - _LEVELS_PER_ROW * row
    return _BLOCKS[min(max(filled, 0), _LEVELS_PER_ROW)]
