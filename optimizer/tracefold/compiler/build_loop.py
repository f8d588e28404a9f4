"""Compiles, stages and verifies the variants of a call, and tries again without whatever fails."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from tracefold.compiler.checking import read_back, verify_rewrites, verify_variant
from tracefold.compiler.compiled import Build, Compiled, Staged
from tracefold.compiler.compiler import Compiler
from tracefold.compiler.recovery import Recovery, first_wrong_rewrite
from tracefold.compiler.writer import OutputWriter
from tracefold.events import Note, Reason, Remark
from tracefold.history.memory import History
from tracefold.program.variant import Variant
from tracefold.rewrite.record import RewriteRecord, Site
from tracefold.verify.isolated.memo import Memo
from tracefold.verify.request import Request
from tracefold.verify.verdict import FAILED, OFF, PASSED, Verdict


class OwnProgram(Note, Reason):
    fault: str
    template = "it has a program of its own, as the shared one failed verification: {fault}"


@dataclass
class BuildLoop:
    """Builds the variants of one call. Without a `writer`, the results stay in memory."""

    compiler: Compiler
    writer: OutputWriter | None
    request_for: Callable[[Variant, Compiled], Request]  # says how a variant is to be verified
    verifies: bool
    _recoveries: defaultdict[str, Recovery] = field(default_factory=lambda: defaultdict(Recovery))  # by structure

    def build(self, variants: Sequence[Variant]) -> list[Build]:
        """Return a build for each variant. One that has failed could not be mended."""
        self._recoveries.clear()
        while True:
            builds = self._attempt(variants)
            failed = [build for build in builds if build.verdict.status == FAILED]
            first_of_structure = {build.variant.structure: build for build in reversed(failed)}
            recovered = [self._recover(build) for build in first_of_structure.values()]
            if not any(recovered):
                break
        alone = {build.variant: variant for build in failed if (variant := self._on_its_own(build))}
        return self.build([alone.get(variant, variant) for variant in variants]) if alone else builds

    def _attempt(self, variants: Sequence[Variant]) -> list[Build]:
        """Build each variant once, with the rewrites that are still allowed."""
        if self.writer is not None:
            self.writer.start_over()
        groups: dict[object, list[Variant]] = {}
        for variant in variants:
            groups.setdefault(variant.group or variant, []).append(variant)
        builds: dict[Variant, Build] = {}

        def tell(doing: str, variant: Variant) -> None:
            self.compiler.progress(f"{doing} {variant.label}", len(builds), len(variants))

        for group in groups.values():
            for build in self._build_group(group, tell):
                builds[build.variant] = build
        return [builds[variant] for variant in variants]

    def _build_group(self, group: Sequence[Variant], tell: Callable[[str, Variant], None]) -> Iterator[Build]:
        # Until something has failed, no structure is asked for, which spares a lone model its fingerprint.
        recovery = self._recoveries[group[0].structure] if self._recoveries else Recovery()
        tell("Optimizing", group[0])
        compiled = self.compiler.finish(self.compiler.optimize(group, recovery.disabled))
        written = of_defaults = None  # Both are found once for the program.
        memo = Memo()
        for index, variant in enumerate(group):
            request = replace(self.request_for(variant, compiled), memo=memo)
            tell("Writing", variant)
            staged = self.writer.stage(compiled, index) if self.writer else Staged.in_memory(compiled)
            compiled.digest()  # This frees the graph before onnxruntime needs the memory.
            verdict = OFF
            if self.verifies:
                tell("Verifying", variant)
                written = written or read_back(staged.model)
                if isinstance(written, Verdict):
                    verdict = written
                else:
                    stored = replace(staged, model=written)
                    of_defaults = of_defaults or _verify_defaults(compiled, stored, request)
                    verdict = verify_variant(compiled, index, stored, request).joined(of_defaults)
            remarks = [*recovery.notes, *map(Remark, (*staged.notes, *verdict.notes))]
            yield Build(compiled, index, staged, verdict, remarks)

    def _recover(self, build: Build) -> bool:
        """Disable a rewrite that may have made a build fail. Return whether there was one."""
        request = self.request_for(build.variant, build.compiled)
        find_site = partial(self._find_wrong_rewrite, build, request)
        recovery = self._recoveries[build.variant.structure]
        return recovery.give_up_something(build, request.tolerance.is_explicit, find_site)

    def _find_wrong_rewrite(self, build: Build, request: Request) -> Site | None:
        self.compiler.progress(f"Looking for a wrong rewrite in {build.variant.label}", 0, 1)
        group = [variant for variant in build.compiled.variants if not variant.is_default]
        disabled = self._recoveries[build.variant.structure].disabled
        same_segment = list(takewhile(lambda each: not callable(each.check), self.compiler.pipeline.emit))

        def rewritten(*analyses: object) -> Compiled:
            program = self.compiler.optimize(group, *analyses)
            program.run(same_segment)
            return Compiled(program)

        def fails_after(rewrites: int) -> bool:
            compiled = rewritten(replace(disabled, most_rewrites=rewrites))
            verdict = verify_rewrites(compiled, build.index, Staged.in_memory(compiled), request)
            return verdict.status == FAILED and (build.verdict.may_be_rounding or not verdict.may_be_rounding)

        record = RewriteRecord(sites=deque())  # It keeps all sites.
        rewritten(disabled, record)
        return first_wrong_rewrite(list(record.sites), fails_after)

    def _on_its_own(self, build: Build) -> Variant | None:
        """Return a variant with only those constants promoted that the user named, if the merges had done more."""
        merged = build.variant
        if merged.unmerged is None and not (merged.promoted and build.verdict.may_be_rewrite):
            return None
        explained = merged.before_merges().with_events(OwnProgram(build.verdict.detail))
        [variant] = self.compiler.merge([explained], History(is_kept=False), may_rewrite=False)
        return variant if merged.unmerged is not None or variant.promoted != merged.promoted else None


def _verify_defaults(compiled: Compiled, staged: Staged, request: Request) -> Verdict | None:
    """Compare a program that is fed nothing with the model that it is then meant to be, if there is one."""
    if not compiled.variants[-1].is_default:
        return None
    verdict = verify_variant(compiled, len(compiled.variants) - 1, replace(staged, feeds=None), request)
    if verdict.status == PASSED:
        return Verdict(PASSED, f"with its defaults it agrees with {compiled.variants[-1].label}")
    return replace(verdict, detail=f"with its defaults, {verdict.detail}", may_be_rewrite=False)
