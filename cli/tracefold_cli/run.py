"""tracefold run"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click

from tracefold_cli import flags, habits, summary, terminal


@click.command(short_help="Run models through one cache of sessions, and time them.")
@flags.models
@flags.inputs
@click.option("-o", "--output", type=flags.PATH, metavar="DIR", help="Save each model's outputs as STEM.outputs.npz.")
@click.option("--promote/--no-promote", default=True, help="--no-promote compiles every distinct model.")
@click.option("--provider", metavar="NAME", help="The execution provider, such as cpu or cuda.  [default: cpu]")
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True, help="Timed runs of each model.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON in place of the log.")
@flags.quiet
def run(
    models: tuple[str, ...], inputs: str | None, output: str | None, as_json: bool, quiet: bool, **given: Any
) -> None:
    """Run models in order, promoting the constants that change, and count the sessions really created.

    \b
    Examples:
      tracefold run v*.onnx --inputs batch.npz -o outputs/
      tracefold run v*.onnx --no-promote
    """
    habits.check_models(models, output)
    lines: list[str] = []
    with terminal.progress(not quiet) as progress:
        from tracefold.running import run_models

        report = run_models(models, given=inputs, folder=output, tell=lines.append, progress=progress, **given)
    if as_json:
        terminal.out([json.dumps(report, indent=2)])
    elif not quiet:
        terminal.log(lines)
    if not quiet:
        _summarize(report)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 0.001 else 1}f} ms"


def _summarize(report: Mapping[str, Any]) -> None:
    rows = [
        [m["source"], _ms(m["compile_seconds"]), _ms(m["run_seconds"]), summary.some(m["promoted"]) or "nothing"]
        for m in report["models"]
        if m["compiled"]
    ]
    terminal.show(terminal.table(["compiled for", "compile", "run", "promoted"], rows, numeric=("compile", "run")))
    terminal.say(f"Sessions created: {report['sessions']:,} for {len(report['models']):,} models", style="bold")
    terminal.say(f"Time compiling: {_ms(report['compile_seconds'])}")
    terminal.say(f"Time per run: {_ms(report['run_seconds'])} (median)")
    for cost in report["promotion_cost"]:
        promoted, baked = cost["promoted_seconds"], cost["baked_seconds"]
        terminal.say(
            f"Cost of promotion: {_ms(promoted)} per run, against {_ms(baked)} baked ({promoted / baked:.2f}x)"
        )
    if saved := [model["outputs"] for model in report["models"] if model["outputs"]]:
        terminal.say(f"Wrote {summary.some(saved)}")
