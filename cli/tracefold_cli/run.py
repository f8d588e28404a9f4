"""tracefold run"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from tracefold_cli import flags, habits, summary, terminal

if TYPE_CHECKING:
    from tracefold.report.records import RunReport


@click.command(short_help="Run models through one cache of sessions, and time them.")
@flags.models
@flags.inputs
@click.option("-o", "--output", type=flags.PATH, metavar="DIR", help="Save each model's outputs as STEM.outputs.npz.")
@click.option("--promote/--no-promote", default=True, help="--no-promote compiles every distinct model.")
@click.option("--provider", metavar="NAME", help="The execution provider, such as cpu or cuda.  [default: cpu]")
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True, help="Timed runs of each model.")
@click.option("--json", "prints_json", is_flag=True, help="Print the report as JSON in place of the log.")
@flags.quiet
def run(
    models: tuple[str, ...], inputs: str | None, output: str | None, prints_json: bool, quiet: bool, **given: Any
) -> None:
    """Run models in order, promoting the constants that change, and count the sessions really created.

    \b
    Examples:
      tracefold run v*.onnx --inputs batch.npz -o outputs/
      tracefold run v*.onnx --no-promote
    """
    habits.check_models(models, output)
    with terminal.progress(not quiet) as progress:
        from tracefold.api.run import run_log, run_models
        from tracefold.report.records import as_json

        report = run_models(models, given=inputs, folder=output, progress=progress, **given)
    if prints_json:
        terminal.out([json.dumps(as_json(report), indent=2)])
    elif not quiet:
        terminal.log(run_log(report))
    if not quiet:
        _summarize(report)


def _milliseconds(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1000:,.3f} ms"
    return f"{seconds * 1000:,.1f} ms"


def _summarize(report: RunReport) -> None:
    rows = [
        [
            model.source,
            _milliseconds(model.compile_seconds),
            _milliseconds(model.run_seconds),
            summary.some(model.promoted) or "nothing",
        ]
        for model in report.models
        if model.compiled
    ]
    terminal.show(terminal.table(["compiled for", "compile", "run", "promoted"], rows, numeric=("compile", "run")))
    terminal.say(f"Sessions created: {report.sessions:,} for {len(report.models):,} models", style="bold")
    terminal.say(f"Time compiling: {_milliseconds(report.compile_seconds)}")
    terminal.say(f"Time per run: {_milliseconds(report.run_seconds)} (median)")
    for cost in report.promotion_cost:
        promoted, baked = _milliseconds(cost.promoted_seconds), _milliseconds(cost.baked_seconds)
        ratio = cost.promoted_seconds / cost.baked_seconds
        terminal.say(f"Cost of promotion: {promoted} per run, against {baked} baked ({ratio:.2f}x)")
    saved = [model.outputs for model in report.models if model.outputs]
    if saved:
        terminal.say(f"Wrote {summary.some(saved)}")
