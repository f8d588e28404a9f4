"""tracefold verify"""

from __future__ import annotations

import click

from tracefold import CheckError
from tracefold.options import check_range
from tracefold_cli import flags, terminal


@click.command(short_help="Check that two models give the same outputs.")
@click.argument("original", type=flags.PATH, metavar="A")
@click.argument("result", type=flags.PATH, metavar="B")
@flags.inputs
@click.option("--feeds", type=flags.PATH, metavar="FILE.npz", help="The values of B's promoted inputs.")
@flags.tolerances
@flags.quiet
def verify(
    original: str, result: str, inputs: str | None, feeds: str | None, rtol: float | None, atol: float, quiet: bool
) -> None:
    """Run A and B in onnxruntime and compare their outputs. Exit 3 if they differ, or if A cannot run.

    \b
    Examples:
      tracefold verify model.onnx model.opt.onnx --inputs sample.npz
      tracefold verify v7.onnx out/9f2c41aa07d1e6b3.onnx --feeds out/v7.feeds.npz
    """
    check_range("rtol", rtol, 0)
    check_range("atol", atol, 0)
    with terminal.progress(not quiet) as progress:
        progress("Verifying", 0, 1)
        from tracefold.api.verify import compare_files
        from tracefold.verify.comparison import Tolerance
        from tracefold.verify.verdict import FAILED, PASSED

        verdict = compare_files(original, result, inputs, feeds, Tolerance(rtol, atol))
    if verdict.status == FAILED:
        raise CheckError(f"differs from {original}: {verdict.detail}", file=result)
    if verdict.status != PASSED:
        raise CheckError(f"not verified: {verdict.detail}", file=original)
    if not quiet:
        terminal.say(f"Verification passed: {result} matches {original} {verdict.detail}", style="green")
