"""The `run` command."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import click

from tracefold_cli import flags, habits, terminal
from tracefold_cli.command import Command

_COMMON = "-o --json -q --backend --cache --base --inputs --promote --runs"
_running = partial(flags.own, heading="The run")


@click.command(cls=Command, common=_COMMON, short_help="Run models through one cache of sessions, and time them.")
@flags.models
@flags.own("-o", "--output", type=flags.PATH, metavar="DIR", help="Save outputs as STEM.outputs.npz.")
@flags.own("--json", "prints_json", is_flag=True, help="Print the report as JSON in place of the log.")
@flags.quiet
@_running("--inputs", type=flags.PATH, metavar="FILE.npz", help="The inputs, by name.", default_text="generated")
@_running("--promote/--no-promote", default=True, spelling="--no-promote", help="Compile every distinct model.")
@_running("--provider", metavar="NAME", help="An execution provider of onnxruntime, such as cuda.", default_text="cpu")
@_running(
    "--runs", type=click.IntRange(min=1), default=5, metavar="N", help="Timed runs of each model.", default_text="5"
)
def run(
    models: tuple[str, ...],
    inputs: str | None,
    output: str | None,
    provider: str | None,
    prints_json: bool,
    quiet: bool,
    **given: Any,
) -> None:
    """Run models in order, promoting the constants that change, and count the sessions really created.

    \b
    Examples:
      tracefold run v*.onnx --inputs batch.npz -o outputs/
      tracefold run v*.onnx --no-promote
      tracefold run tuned/*.onnx --base base.onnx --backend iree --cache ~/.cache/tracefold
    """
    habits.check_models(models, output)
    with terminal.progress(not quiet) as progress:
        from tracefold.api.run import run_log, run_models
        from tracefold.report.render import as_json
        from tracefold.report.view import run_findings

        report = run_models(
            models, given=inputs, folder=output, progress=progress, provider=provider, **flags.typed(given)
        )
    if prints_json:
        terminal.out([json.dumps(as_json(report), indent=2)])
    elif not quiet:
        terminal.log(run_log(report))
    if not quiet:
        terminal.show(run_findings(report))
