"""Verifies a variant: runs the check of each segment of the pipeline, up to the files that were written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tracefold.compiler.compiled import Compiled, Staged
from tracefold.errors import TracefoldError
from tracefold.program.passes import SAME_AT_FIXED_SIZES, Check, Equivalence
from tracefold.program.program import Segment, Snapshot
from tracefold.runtime.feeds import conform
from tracefold.storage.arrays import load_feeds
from tracefold.storage.lazy_proto import tensors
from tracefold.storage.reader import ModelFile, read_model
from tracefold.verify.comparison import Comparison
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, PASSED, Verdict
from tracefold.weights import spans
from tracefold.weights.weight import Weight

_Checks = list[tuple[Check, Comparison]]


def verify_variant(compiled: Compiled, index: int, staged: Staged, request: Request) -> Verdict:
    """Return the verdict of all checks on one variant of a program. The staged model has been read back."""
    variant, feeds = compiled.variants[index], compiled.snapshot.values(index)
    if staged.feeds is not None and (fault := _feeds_fault(staged.feeds, feeds, staged.model)):
        return _final(Verdict(FAILED, f"its feeds file {fault}"))
    verdict = verify_rewrites(compiled, index, staged, request)
    checks = _checks(variant.segments[:-1], variant.segments[-1].start, 0, request)
    checks += _checks(compiled.segments, _written(compiled, index, staged), index, request)
    if compiled.step is not None and staged.step is not None:
        checks += _checks(compiled.step.segments, replace(compiled.step.snapshot, file=staged.step), index, request)
    for check, comparison in checks:
        if verdict.status != FAILED:
            verdict = verdict.joined(_run(check, replace(comparison, earlier=verdict)))
    return replace(verdict, first_run=None)  # It holds whole outputs.


def verify_rewrites(compiled: Compiled, index: int, staged: Staged, request: Request) -> Verdict:
    """Return the verdict on the segment that covers the merge and optimize stages. Only it can blame a rewrite."""
    variant = compiled.variants[index]
    end = compiled.segments[0].start if compiled.segments else _written(compiled, index, staged)
    [(check, comparison)] = _checks(variant.segments[-1:], end, index, request)
    has_own_names = index == 0 and variant.unmerged is None and staged.is_first
    return _compare_regions(
        check, comparison, replace(request, trusts_names=has_own_names, needs_outputs=compiled.step is not None)
    )


def _written(compiled: Compiled, index: int, staged: Staged) -> Snapshot:
    """Return the program as it was written. Its default variant is fed nothing."""
    bindings = {} if compiled.variants[index].is_default else compiled.snapshot.bindings
    return replace(compiled.snapshot, file=staged.model, bindings=bindings)


def _checks(segments: Sequence[Segment], end: Snapshot, index: int, request: Request) -> _Checks:
    """Pair the check of each segment with the models at its two ends."""
    ends = [*(segment.start for segment in segments[1:]), end]
    checks = []
    for (check, start), after in zip(segments, ends, strict=False):
        comparison = Comparison(
            before=start.with_feeds_baked(index),
            after=after.file,
            request=request,
            feeds=after.values(index),
            state=after.values(index, "state"),
            records=after.records,
        )
        checks.append((check, comparison))
    return checks


def _run(check: Check, comparison: Comparison) -> Verdict | None:
    """Run one segment's check. Return None if it has nothing to add to the verdict."""
    if not isinstance(check, Equivalence):
        verdict = check(comparison)
        return verdict and _final(verdict)
    request = replace(comparison.request_for(comparison.before), trusts_names=False)
    verdict = _compare_regions(check, comparison, request)
    return None if verdict.status == PASSED else _final(verdict)


def _compare_regions(check: Check, comparison: Comparison, request: Request) -> Verdict:
    from tracefold.verify.rewritten import RewriteCheck  # A run without verification does not wait for this.

    fixes_sizes = check is SAME_AT_FIXED_SIZES
    return RewriteCheck(comparison.before, comparison.after, request, comparison.feeds, fixes_sizes).verdict()


def _final(verdict: Verdict) -> Verdict:
    """Return a verdict that, if it is a failure, no undone rewrite can mend."""
    return replace(verdict, may_be_rounding=False, may_be_rewrite=False)


def read_back(model: ModelFile) -> ModelFile | Verdict:
    """Return a model as its file has it, and compare its bytes, as no run reads every row of a table."""
    if not model.files:
        return model
    try:
        written = read_model(model.files[0])
        for old, new in zip(tensors(model.lazy.proto), tensors(written.lazy.proto), strict=False):
            meant, stored = Weight.from_proto(old, model.lazy.payloads), Weight.from_proto(new, written.lazy.payloads)
            if meant.digest() != stored.digest():
                return _final(Verdict(FAILED, f"the written file has other bytes for the tensor {old.name!r}"))
    except TracefoldError as error:
        return _final(Verdict(FAILED, f"the written file {error.cause}"))
    return written


def _feeds_fault(path: Path, feeds: Mapping[str, Weight], model: ModelFile) -> str | None:
    try:
        stored = conform(load_feeds(path), model.lazy.proto.graph.input, (), path)
    except TracefoldError as error:
        return f"cannot be read back: it {error.cause}"
    for name, weight in feeds.items():
        written = stored.get(name)
        if written is None or (written.shape, spans.digest_of_array(written)) != (weight.dims, weight.digest()):
            return f"does not have the model's value of {name!r}"
    return None
