"""Verifies what the compiler has staged: the program, its feeds and its training step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tracefold.batching.free_batch import free_batch_axis
from tracefold.compiler.compiled import CompiledModel
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import Staged
from tracefold.errors import TracefoldError
from tracefold.options import Options
from tracefold.passes.cleanup.opset import convert_opset
from tracefold.runtime.feeds import conform
from tracefold.storage.arrays import load_feeds
from tracefold.storage.lazy_proto import LazyProto, tensors
from tracefold.storage.reader import ModelFile, read_model
from tracefold.verify.models import verify_models
from tracefold.verify.request import Request, fitting_part
from tracefold.verify.rewritten import RewriteCheck
from tracefold.verify.slices import verify_by_slices
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.weights import spans
from tracefold.weights.weight import Weight


def check_program(
    source: SourceModel, compiled: CompiledModel, result: ModelFile, request: Request, options: Options
) -> Verdict:
    """A result that lies in a file is read back from there, so that a fault of the writer shows too."""
    if result.files:
        try:
            result = read_model(result.files[0])
            damaged = _damaged_tensor(compiled.lazy, result.lazy)
        except TracefoldError as error:
            return Verdict(FAILED, f"the written file {error.cause}", may_be_rounding=False)
        if damaged is not None:
            return Verdict(FAILED, f"the written file has other bytes for {damaged}", may_be_rounding=False)
    feeds = compiled.feeds_of(source)
    if options.float16:  # Every node has changed.
        halved = replace(request, tolerance=replace(request.tolerance, in_float16=True))
        arrays = {name: weight.numpy() for name, weight in feeds.items()}
        return verify_models(source.reference, result, halved, arrays, options.fixes_sizes)
    return RewriteCheck(source.reference, result, request, feeds, options.fixes_sizes).verdict()


def check_edits(source: SourceModel, request: Request, options: Options, verdict: Verdict) -> Verdict:
    """Complete the verdict on a program with the edits that came before its reference."""
    if verdict.status != FAILED and options.opset is not None:
        verdict = verdict.joined(_check_conversion(source, request))
    if verdict.status != FAILED and options.dynamic_batch:
        verdict = verdict.joined(verify_by_slices(*source.around(free_batch_axis), request))
    return verdict


def _check_conversion(source: SourceModel, request: Request) -> Verdict | None:
    """The result was compared with the converted model, so that is now compared with the one before."""
    before, after = source.around(convert_opset)
    if before.lazy.proto.opset_import == after.lazy.proto.opset_import:
        return None
    verdict = verify_models(before, after, fitting_part(request, before.lazy.proto.graph), {}, may_narrow=False)
    if verdict.status == PASSED:
        return Verdict(PASSED, "the two opsets agree", max_error=verdict.max_error)
    return replace(verdict, detail=f"at the other opset, {verdict.detail}", may_be_rounding=False, may_be_rewrite=False)


def _damaged_tensor(meant: LazyProto, written: LazyProto) -> str | None:
    """No run reads every row of a table, so the bytes are compared."""
    for old, new in zip(tensors(meant.proto), tensors(written.proto), strict=False):
        if Weight.from_proto(old, meant.payloads).digest() != Weight.from_proto(new, written.payloads).digest():
            return f"the tensor {old.name!r}"
    return None


def check_side_files(
    source: SourceModel, compiled: CompiledModel, staged: Staged, request: Request, verdict: Verdict
) -> Verdict:
    """Complete the verdict on a program with what belongs to one source model alone."""
    if verdict.status != PASSED:
        return verdict
    feeds = compiled.feeds_of(source)
    if staged.feeds is not None and (fault := _feeds_fault(staged.feeds, feeds, compiled)):
        return Verdict(FAILED, f"its feeds file {fault}", may_be_rounding=False)
    if compiled.step is None or staged.step is None:
        return replace(verdict, first_run=None)  # It holds whole outputs.
    if verdict.first_run is None:
        return Verdict(NOT_VERIFIED, "the model passed, but a training step with custom ops cannot be run")
    from tracefold.training.step.check import check_step  # Most runs need no gradient rules.

    arrays = {name: weight.numpy() for name, weight in feeds.items()}
    return check_step(compiled.step, staged.step, verdict, arrays, request.tolerance)


def _feeds_fault(path: Path, feeds: Mapping[str, Weight], compiled: CompiledModel) -> str | None:
    try:
        stored = conform(load_feeds(path), compiled.lazy.proto.graph.input, (), path)
    except TracefoldError as error:
        return f"cannot be read back: it {error.cause}"
    for name, weight in feeds.items():
        written = stored.get(name)
        if written is None or (written.shape, spans.digest_of_array(written)) != (weight.dims, weight.digest()):
            return f"does not have the model's value of {name!r}"
    return None
