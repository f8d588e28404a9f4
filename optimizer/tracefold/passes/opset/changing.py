"""The pass that converts a model to another opset, and its check."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx

from tracefold.events import Changed
from tracefold.ir.model import plain_domain
from tracefold.ir.semantics import NEWEST_REVIEWED, OLDEST_OPSET
from tracefold.options import check_range
from tracefold.passes.opset.conversion import converted
from tracefold.program.program import Program
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STATIC_SIZE_RULES
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import verify_models
from tracefold.verify.verdict import FAILED, PASSED, Verdict


def convert_opset(program: Program, target: int, keeps_weights: bool) -> Iterator[Changed]:
    """Convert the model. Unless it `keeps_weights`, constants are computed first, as an older op may need one."""
    model = program.model
    check_range("opset", target, OLDEST_OPSET, min(NEWEST_REVIEWED[""], onnx.defs.onnx_opset_version()))
    if not model.opset:  # It has no op of the default domain.
        model.opsets[""] = target
    if target == model.opset:
        return
    if target < model.opset and not keeps_weights:
        fold(ModelRewrite(model), STATIC_SIZE_RULES)
    program.model = converted(model, target)
    yield Changed("opset", target)


def check_opset(comparison: Comparison, target: int) -> Verdict | None:
    """Run the model whole at both opsets."""
    before, after = comparison.before, comparison.after
    if [entry.version for entry in after.lazy.proto.opset_import if not plain_domain(entry.domain)][-1:] != [target]:
        return Verdict(FAILED, f"the model is not at opset {target}")
    if comparison.is_unchanged():
        return None
    verdict = verify_models(before, after, comparison.request_for(before), {}, may_narrow=False)
    if verdict.status == PASSED:
        return Verdict(PASSED, "the two opsets agree", max_error=verdict.max_error)
    return replace(verdict, detail=f"at the other opset, {verdict.detail}")
