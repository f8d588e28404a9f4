"""tracefold optimize"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tracefold.options import Options, Policy
from tracefold_cli import flags, habits, paths, shapes, summary, terminal


@click.command(short_help="Optimize models; write them and a report.")
@flags.models
@click.option("-o", "--output", type=flags.PATH, help="A file, or a folder for several.  [default: STEM.opt.onnx]")
@click.option("--report", type=flags.PATH, metavar="FILE", help="Where the report goes; .md gives Markdown.")
@flags.quiet
@click.option("-v", "--verbose", is_flag=True, help="Show names, types and shapes, and what was not folded.")
@click.option("--fold/--no-fold", default=True, help="Fold constants and apply the rules.  [default: on]")
@click.option(
    "--fold-policy", type=flags.choice(Policy), default="fuse", help="`pool` also stores fills.  [default: fuse]"
)
@click.option("--skip-op", multiple=True, metavar="OP", callback=flags.comma_lists, help="Leave these ops alone.")
@click.option("--skip-rule", multiple=True, metavar="NAME", callback=flags.comma_lists, help="Switch a rule off.")
@click.option("--max-growth", metavar="SIZE", callback=flags.size, help="[default: 4KiB, or 1GiB with pool]")
@click.option("--input-shape", multiple=True, metavar="NAME=1,3,224,224", callback=shapes.shapes, help="Fix a shape.")
@click.option("--dim", multiple=True, metavar="NAME=8", callback=shapes.axes, help="Fix a named axis.")
@click.option("--promote/--no-promote", default=None, help="Make inputs of constants that differ between models.")
@flags.promote_input
@click.option("--history", type=flags.PATH, metavar="FILE", help="Promote what differs from earlier runs.")
@click.option("--max-compiles", type=int, metavar="N", help="Exit 3 if more compiles than this remain.")
@click.option(
    "--insert-constants/--no-insert-constants", default=None, help="Copy shared constants.  [default: --train]"
)
@flags.keep_tied
@click.option("--train", is_flag=True, help="Append a loss, and write a training step and its state.")
@click.option("--step/--no-step", default=True, help="With --no-step, --train writes neither.")
@flags.objective
@flags.update
@click.option("--steps", type=int, default=1, metavar="N", help="How many steps the compile count covers.")
@click.option("--verify/--no-verify", default=None, help="On by default; --verify also fails if it cannot run.")
@flags.inputs
@flags.tolerances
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
        given["history"] = paths.expand_home(os.environ.get("TRACEFOLD_HISTORY", "")) or None
    options = Options(**given)
    habits.check_models(models, output)
    # Other optimizers take IN OUT, and OUT may be left from an earlier run.
    may_mean_output = len(models) == 2 and output is None and not options.promotes_changes
    output = output or (f"{Path(models[0]).stem}.opt.onnx" if len(models) == 1 else "optimized/")

    with terminal.progress(not quiet) as progress:
        from tracefold.api.optimize import optimize_models
        from tracefold.compiler.compiler import Compiler

        compiler = Compiler(options, progress, keeps_log=not quiet, verbose=verbose)
        outcome = optimize_models(compiler, models, output, report, None if quiet else terminal.log)
    if not quiet:
        summary.show(outcome.report, outcome.files)
    outcome.raise_if_failed()
    if quiet:
        summary.warn(outcome.report)
    if may_mean_output:
        terminal.warning(
            f"{models[1]} was read as a second model and is unchanged; both results are in {output}. "
            f"To write to it, pass -o {models[1]}"
        )
