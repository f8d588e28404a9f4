"""The pass that converts a model to another opset, and its check."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from tracefold.events import Changed
from tracefold.ir.model import plain_domain
from tracefold.ir.semantics import NEWEST_REVIEWED, OLDEST_OPSET
from tracefold.limits import MIB
from tracefold.options import check_range
from tracefold.passes.opset.conversion import converted
from tracefold.program.program import Program
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STATIC_SIZE_RULES
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.storage.reader import ModelFile
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import verify_models
from tracefold.verify.verdict import FAILED, PASSED, Verdict

_LARGE_BYTES = 8 * MIB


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
    """Run the model whole at both opsets."""
    before, after = comparison.before, comparison.after
    if _opset_of(after) != target:
        return Verdict(FAILED, f"the model is not at opset {target}")
    if _opset_of(before) == target and comparison.is_unchanged():
        return None
    if _opset_of(before) < target and (verdict := _against_first_run(comparison)):
        return verdict
    verdict = verify_models(before, after, comparison.request_for(before), {}, may_narrow=False)
    if verdict.status == PASSED:
        return Verdict(PASSED, "the two opsets agree", max_error=verdict.max_error)
    return replace(verdict, detail=f"at the other opset, {verdict.detail}")


def _opset_of(file: ModelFile) -> int:
    return {plain_domain(entry.domain): entry.version for entry in file.lazy.proto.opset_import}.get("", 0)


def _against_first_run(comparison: Comparison) -> Verdict | None:
    """Return a pass if a large original gives the outputs that the check of the rewrites got at the new opset.

    That saves running the converted model again. It is not enough for a model with branches, or with other edits.
    """
    before, earlier = comparison.before, comparison.earlier
    if earlier is None or earlier.first_run is None or not earlier.steady or before.size() < _LARGE_BYTES:
        return None
    graph, (feed, actual) = before.lazy.proto.graph, earlier.first_run
    has_subgraphs = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
    if has_subgraphs or before.lazy.proto.functions or comparison.request.names_sizes:
        return None
    try:
        with opened(before, Setup()) as session:
            expected = session.run(feed)
    except RunError:
        return None
    if expected.keys() != actual.keys():
        return None
    for name, want in expected.items():  # Only equal bits pass, as they leave nothing to judge.
        if not (isinstance(want, np.ndarray) and np.array_equal(want, actual[name]) and want.any()):
            return None
    return Verdict(PASSED, "the two opsets agree on one input set", max_error=0.0)
