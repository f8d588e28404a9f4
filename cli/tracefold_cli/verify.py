"""The `verify` command."""

from __future__ import annotations

from typing import Any

import click

from tracefold import CheckError
from tracefold.verify.options import VerifyOptions
from tracefold_cli import flags, terminal
from tracefold_cli.command import Command


@click.command(cls=Command, short_help="Check that two models give the same outputs.")
@click.argument("original", type=flags.PATH, metavar="A")
@click.argument("result", type=flags.PATH, metavar="B")
@flags.own(
    "--feeds", type=flags.PATH, metavar="FILE", heading="Verification", help="The values of B's promoted inputs."
)
@flags.quiet
def verify(original: str, result: str, feeds: str | None, quiet: bool, **given: Any) -> None:
    """Run A and B in onnxruntime and compare their outputs. Exit 3 if they differ, or if A cannot run.

    \b
    Examples:
      tracefold verify model.onnx model.opt.onnx --inputs sample.npz
      tracefold verify model.onnx converted.onnx --test-dim sequence=512
      tracefold verify v7.onnx out/9f2c41aa07d1e6b3.onnx --feeds out/v7.feeds.npz
    """
    options = VerifyOptions(**flags.typed(given))
    with terminal.progress(not quiet) as progress:
        progress("Verifying", 0, 1)
        from tracefold.api.verify import compare_files
        from tracefold.verify.verdict import FAILED, PASSED

        verdict = compare_files(original, result, feeds, options)
    if verdict.status == FAILED:
        raise CheckError(f"differs from {original}: {verdict.detail}", file=result)
    if verdict.status != PASSED:
        raise CheckError(f"not verified: {verdict.detail}", file=original)
    for note in verdict.notes:
        terminal.warning(note)
    if not quiet:
        terminal.say(f"Verification passed: {result} matches {original} {verdict.detail}", style="green")
