"""The check of quantization: the weights that onnxruntime dequantizes, and then the outputs in two sessions."""

from __future__ import annotations

from tracefold.errors import counted
from tracefold.passes.quantization import WeightOptions
from tracefold.passes.quantization.layer_check import LayerCheck
from tracefold.passes.quantization.outputs import OutputComparison, OutputError
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.verify.comparison import Comparison
from tracefold.verify.interface import interface_fault
from tracefold.verify.models import cannot_be_checked, flattened, not_guessable
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Run, Verdict

_ADVICE = "Try a smaller --block-size or --keep-float32, pass real --inputs, or allow the error with --rtol"


def check_quantization(comparison: Comparison, options: WeightOptions, is_for_step: bool) -> Verdict | None:
    before, after, feeds = flattened(comparison.before), flattened(comparison.after), comparison.arrays()
    layers = LayerCheck(before, after, comparison.feeds, options.block_size)
    if fault := interface_fault(before, after, feeds, may_narrow=False) or layers.fault():
        return Verdict(FAILED, f"with {options.weights} weights, {fault}")
    if not layers.compared:
        return None
    if verdict := cannot_be_checked(comparison.before, before):
        return verdict
    try:
        outputs = OutputComparison(comparison.before, comparison.after, feeds, comparison.request)
    except CannotGuessError as error:
        return not_guessable(error)
    except RunError as error:
        return Verdict(NOT_VERIFIED, f"the outputs with {options.weights} weights were not compared: {error}")
    errors: list[OutputError] = []
    for is_default, where in ((False, f"with {options.weights} weights"), (True, "in a default session")):
        try:
            errors += outputs.errors(options.bits, is_default)
        except RunError as error:
            if is_default and not _loads_in_default_session(comparison):
                break
            return Verdict(FAILED, f"{where}, the result does not run: {error}")
        worst = max(errors, key=lambda each: each.share)
        if worst.share > 1:
            excess = f"has an error of {worst.error:.3g}, where {worst.limit:.3g} is allowed"
            return Verdict(FAILED, f"{where}, output {worst.name!r} {excess}. {_ADVICE}")
    detail = (
        f"the integers of {counted(layers.compared, 'layer')} match their weights, "
        f"and the outputs' error is {worst.error:.2g} of {worst.limit:.2g} allowed"
    )
    run = _first_run_again(comparison) if is_for_step else None
    return outputs.trial.passed(Verdict(PASSED, detail, run, max_error=max(each.largest for each in errors)))


def _first_run_again(comparison: Comparison) -> Run | None:
    """Return the first run of the earlier checks with the quantized outputs, which a training step must give."""
    if comparison.earlier is None or comparison.earlier.first_run is None:
        return None
    feed, _ = comparison.earlier.first_run
    with opened(comparison.after) as session:
        return feed, session.run(comparison.arrays() | feed)


def _loads_in_default_session(comparison: Comparison) -> bool:
    try:
        with opened(comparison.before, Setup(custom_ops=comparison.request.custom_ops, optimized=True)):
            return True
    except RunError:
        return False
