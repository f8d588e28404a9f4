"""tracefold optimize"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tracefold.options import FeedsFormat, Options, Policy
from tracefold_cli import baking, flags, habits, paths, shapes, summary, terminal
from tracefold_cli.groups import GroupedCommand

_OUTPUT = [
    click.option(
        "-o", "--output", type=flags.PATH, help="The file to write, or a folder for several.  [default: STEM.opt.onnx]"
    ),
    flags.report,
    flags.quiet,
    click.option("--log/--no-log", default=True, help="With --no-log, print the summary without the node orders."),
    click.option("-v", "--verbose", is_flag=True, help="Show names, types and shapes, and what was not folded."),
]
_FOLDING = [
    click.option("--fold/--no-fold", default=True, help="Fold constants and apply the rules.  [default: on]"),
    click.option(
        "--fold-policy",
        type=flags.choice(Policy),
        default="fuse",
        help="`pool` also stores fills and broadcasts as constants.  [default: fuse]",
    ),
    click.option("--skip-op", multiple=True, metavar="OP", callback=flags.comma_lists, help="Leave these ops alone."),
    click.option("--skip-rule", multiple=True, metavar="NAME", callback=flags.comma_lists, help="Switch a rule off."),
    click.option(
        "--max-growth",
        metavar="SIZE",
        callback=flags.size,
        help="How much folding may add to the file.  [default: 4KiB, or 1GiB with pool]",
    ),
]
_CLEANUP = [
    click.option("--keep-output", multiple=True, metavar="NAME", help="Keep only these outputs; any value can be one."),
    click.option("--cut-input", multiple=True, metavar="NAME", help="Make an input of a value, and drop what gave it."),
    click.option(
        "--bake",
        multiple=True,
        metavar="NAME=VALUE|FILE",
        callback=baking.values_or_files,
        help="Make a constant of an input, or replace a constant.",
    ),
    click.option("--bake-defaults", is_flag=True, help="Make constants of the weights that are listed as inputs."),
    click.option("--opset", type=int, metavar="N", help="Convert to this opset, then fold with its ops."),
    click.option("--float16", is_flag=True, help="Compute in float16 where the values fit; the interface stays."),
    flags.keep_metadata,
    click.option("--strip-metadata", is_flag=True, help="Drop all notes on nodes and values, module names too."),
    click.option("--write-shapes", is_flag=True, help="Declare the type and the shape of every inner value."),
    click.option(
        "--external-data/--no-external-data",
        default=None,
        help="Store the weights in a file beside the model.  [default: as in the original]",
    ),
]
_SIZES = [
    click.option(
        "--input-shape", multiple=True, metavar="NAME=1,3,224,224", callback=shapes.shapes, help="Fix an input's shape."
    ),
    click.option("--dim", multiple=True, metavar="NAME=8", callback=shapes.axes, help="Fix the size of a named axis."),
    click.option("--dynamic-batch", is_flag=True, help="Make the fixed batch size of an export dynamic."),
    click.option(
        "--batch-axis",
        multiple=True,
        metavar="NAME=AXIS",
        callback=shapes.batch_axes,
        help="The batch axis of an input, for --dynamic-batch.  [default: 0]",
    ),
    click.option("--promote-shapes", is_flag=True, help="Make dynamic the axes in which static exports differ."),
]
_PROMOTION = [
    click.option("--promote/--no-promote", default=None, help="Make inputs of constants that differ between models."),
    flags.promote_input,
    click.option("--base", type=flags.PATH, metavar="MODEL", help="Keep its weights baked in; feed only the changes."),
    click.option("--fold-feeds", is_flag=True, help="Fold what depends only on promoted constants into the feeds."),
    click.option(
        "--feeds-format",
        type=flags.choice(FeedsFormat),
        default="npz",
        help="How the promoted values are stored.  [default: npz]",
    ),
    click.option("--history", type=flags.PATH, metavar="FILE", help="Promote what differs from earlier runs."),
    click.option("--max-compiles", type=int, metavar="N", help="Exit 3 if more compiles than this remain."),
]
_TRAINING = [
    click.option("--train", is_flag=True, help="Append a loss, and write a training step and its state."),
    click.option("--step/--no-step", default=True, help="With --no-step, --train writes no step and no state."),
    flags.objective,
    click.option("--soft-labels", is_flag=True, help="The step's target holds a probability for each class."),
    flags.tuning,
    flags.update,
    click.option("--steps", type=int, default=1, metavar="N", help="How many steps the compile count covers."),
    click.option(
        "--insert-constants/--no-insert-constants",
        default=None,
        help="Give each reader of a shared constant its own copy.  [default: with --train, for exporters' ties]",
    ),
    flags.keep_tied,
]
_VERIFICATION = [
    click.option(
        "--verify/--no-verify",
        default=None,
        help="Compare the result with the original. On by default; --verify also fails if the check cannot run.",
    ),
    flags.verification,
]


@click.command(
    cls=GroupedCommand,
    short_help="Optimize models; write them and a report.",
    groups={
        "Output": _OUTPUT,
        "Folding": _FOLDING,
        "Cleanup": _CLEANUP,
        "Sizes": _SIZES,
        "Promotion": _PROMOTION,
        "Training": _TRAINING,
        "Verification": _VERIFICATION,
    },
)
@flags.models
def optimize(
    models: tuple[str, ...], output: str | None, report: str | None, quiet: bool, verbose: bool, **given: Any
) -> None:
    """Fold, promote and copy constants, check the result in onnxruntime, and write it with a report.

    \b
    Examples:
      tracefold optimize model.onnx -o small.onnx --dim batch=1
      tracefold optimize model.onnx --train --loss cross-entropy --optimizer adamw
      tracefold optimize v*.onnx --promote -o out/
      tracefold optimize model.onnx --history ci.db --max-compiles 0
    """
    if quiet and verbose:
        raise click.UsageError("-q and -v contradict each other.")
    if given["promote"] and given["history"] is None:
        given["history"] = _history_from_environment()
    options = Options(**given)
    habits.check_models(models, output)
    if len(models) == 2 and output is None and not (options.promote or options.promote_shapes):
        raise click.UsageError(  # Other optimizers take IN OUT, and no model shows whether it is an old OUT.
            f"{models[1]} could be the output or a second model. "
            f"To write to it, pass -o {models[1]}. To optimize both, pass a folder: -o optimized/"
        )
    _optimize_and_summarize(models, options, output, report, quiet, verbose)


def _history_from_environment() -> str | None:
    path = os.environ.get("TRACEFOLD_HISTORY")
    if not path:
        return None
    return paths.expand_home(path)


def _default_output(models: tuple[str, ...]) -> str:
    if len(models) == 1:
        return f"{Path(models[0]).stem}.opt.onnx"
    return "optimized/"


def _optimize_and_summarize(
    models: tuple[str, ...], options: Options, output: str | None, report: str | None, quiet: bool, verbose: bool
) -> None:
    with terminal.progress(not quiet) as progress:
        from tracefold.api.optimize import optimize_models
        from tracefold.compiler.compiler import Compiler

        compiler = Compiler(options, progress, keeps_log=options.log and not quiet, verbose=verbose)
        place, log = output or _default_output(models), None if quiet else terminal.log
        outcome = optimize_models(compiler, models, place, report, log, is_named=bool(output))
    if not quiet:
        summary.show(outcome.report, outcome.files)
    outcome.raise_if_failed()
    if quiet:
        summary.warn(outcome.report)
