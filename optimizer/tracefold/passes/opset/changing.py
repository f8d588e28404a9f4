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
from tracefold.storage.reader import ModelFile
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import verify_models
from tracefold.verify.rewritten import RewriteCheck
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
    converted(model, target)
    yield Changed("opset", target)


def check_opset(comparison: Comparison, target: int) -> Verdict | None:
    """Compare the nodes whose ops changed, each at its own opset, or else the whole models."""
    before, after = comparison.before, comparison.after
    if _opset_of(after) != target:
        return Verdict(FAILED, f"the model is not at opset {target}")
    if _opset_of(before) == target and comparison.is_unchanged():
        return None
    request, method = comparison.request_for(before), " in each node that changed"
    verdict = RewriteCheck(before, after, request, {}, fixes_sizes=False).verdict_across_opsets()
    if verdict is None:
        verdict, method = verify_models(before, after, request, {}, may_narrow=False), ""
    if verdict.status == PASSED:
        return Verdict(PASSED, f"the two opsets agree{method}", max_error=verdict.max_error)
    return replace(verdict, detail=f"at the other opset, {verdict.detail}")


def _opset_of(file: ModelFile) -> int:
    return {plain_domain(entry.domain): entry.version for entry in file.lazy.proto.opset_import}.get("", 0)
