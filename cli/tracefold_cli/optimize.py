"""The `optimize` command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tracefold.options.values import expand_home
from tracefold.pipeline import options_for
from tracefold_cli import flags, habits, terminal
from tracefold_cli.command import Command

_COMMON = "-o --report -q --config --opset --float16 --dim --dynamic-batch --promote --train --verify --inputs"


@click.command(cls=Command, common=_COMMON, short_help="Optimize models; write them and a report.")
@flags.models
@flags.own(
    "-o",
    "--output",
    type=flags.PATH,
    metavar="PATH",
    help="The file to write, or a folder for several. It may be the input.",
    default_text="STEM.opt.onnx, or optimized/",
)
@flags.report
@flags.quiet
@flags.own("-v", "--verbose", is_flag=True, help="Log names, types, shapes, subgraphs, and what was not folded.")
def optimize(
    models: tuple[str, ...], output: str | None, report: str | None, quiet: bool, verbose: bool, **values: Any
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
    given = flags.typed(values)
    if any(given.get(name) for name in ("promote", "base", "promote_shapes")) and os.environ.get("TRACEFOLD_HISTORY"):
        given.setdefault("history", expand_home(os.environ["TRACEFOLD_HISTORY"]))
    options = options_for("optimize", given | ({"log": False} if quiet else {}))
    habits.check_models(models, output)
    if len(models) == 2 and output is None and not (given.get("promote") or given.get("promote_shapes")):
        raise click.UsageError(  # Other optimizers take IN OUT, and no model shows whether it is an old OUT.
            f"{models[1]} could be the output or a second model. "
            f"To write to it, pass -o {models[1]}. To optimize both, pass a folder: -o optimized/"
        )
    place = output or (f"{Path(models[0]).stem}.opt.onnx" if len(models) == 1 else "optimized/")
    with terminal.progress(not quiet) as progress:
        from tracefold.api.optimize import optimize_models
        from tracefold.report import view

        settings: dict[str, Any] = {"is_named": bool(output), "verbose": verbose, "progress": progress}
        outcome = optimize_models(models, options, place, report, **settings)
    if not quiet:
        terminal.log(outcome.log(), may_shorten=not (verbose or given.get("log")))
        terminal.show([*view.overview(outcome.report), *view.findings(outcome.report)])
    outcome.warn_or_raise()
    if not quiet:  # In a folder, the report and the programs were written last, and matter most.
        terminal.say(f"Wrote {view.first_few(outcome.files if len(models) == 1 else outcome.files[::-1])}")
