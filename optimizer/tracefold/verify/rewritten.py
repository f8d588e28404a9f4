"""Checks a model that tracefold has rewritten: by regions where it can, and whole where it must."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracefold.errors import some
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Node
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import OpSemantics
from tracefold.limits import MIB
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Setup, check_loads, opened, opened_hollow
from tracefold.storage.reader import ModelFile
from tracefold.verify.diff import Diff, are_alike
from tracefold.verify.interface import interface_fault, misdeclared_output, narrow_inputs
from tracefold.verify.isolated import UnprovedError
from tracefold.verify.isolated.check import IsolatedRegions
from tracefold.verify.models import cannot_be_checked, flattened, not_guessable, verify_models
from tracefold.verify.probes.maker import Probe
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.regions import RegionCheck, RegionFindings, RegionRuns
from tracefold.verify.request import Request
from tracefold.verify.seeding import pair_nodes
from tracefold.verify.stand_ins import is_custom
from tracefold.verify.trial import circumstances
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.verify.whole import Agreement, ModelPair
from tracefold.weights.weight import Weight

# A model within both of these is also run whole, as that costs next to nothing.
_LIGHT_BYTES, _LIGHT_WORK = 8 * MIB, 1e9
_LIGHT_NODES = 10_000
_IN_DEFAULT_SESSION = "with onnxruntime's own optimizations on, as in a default session"


@dataclass
class RewriteCheck:
    """The check of a rewritten model against its original."""

    original: ModelFile
    result: ModelFile  # as it was read back, if it was written
    request: Request
    feeds: Mapping[str, Weight]  # the values of the promoted inputs
    fixes_sizes: bool

    def verdict(self, guess: bool = True) -> Verdict:
        first, second = flattened(self.original), flattened(self.result)
        if fault := interface_fault(first, second, self.feeds, may_narrow=self.fixes_sizes):
            return _wrong(fault)
        if verdict := cannot_be_checked(self.original, first):
            return verdict
        narrow_inputs(first, second)
        counterparts = _opaque_counterparts(first, second)
        if counterparts is None:
            return self._whole_only("their random or custom nodes do not pair up")
        if not _fit_in_one_graph(first, second):
            return self._whole_only("their opsets, functions or sparse weights do not fit in one graph")
        diff = Diff(first, second, self.feeds, counterparts, guess)
        first.opsets |= second.opsets
        if not counterparts and self._may_isolate(first):
            with suppress(UnprovedError, CannotGuessError, RunError):
                return self._isolated(first, second, diff)
        is_steady = all(map(is_custom, counterparts))
        regions = RegionCheck(first, second, diff, self.request)
        try:
            findings = regions.run()
        except CannotGuessError as error:
            return not_guessable(error)
        except RunError as error:
            return self._after_regions_failed(regions, error)
        if findings.fault is not None and diff.has_guessed:
            return self.verdict(guess=False)
        if (findings.fault is not None or findings.refusals) and not self.request.trusts_names:
            return self._whole_only("merging the models changed their inner values")
        if fault := findings.fault or self._refusal(regions) or self._misdeclaration(findings):
            return _wrong(fault)
        if not findings.outputs:
            return self._after_regions_failed(regions, None)
        return self._after_regions_agreed(regions, is_steady)

    def verdict_across_opsets(self) -> Verdict | None:
        """Return a pass if the regions agree alone, each side at its own opset, and otherwise None."""
        first, second = flattened(self.original), flattened(self.result)
        if interface_fault(first, second, (), may_narrow=False) or cannot_be_checked(self.original, first):
            return None
        if _opaque_counterparts(first, second) == {} and self._may_isolate(first):
            with suppress(UnprovedError, CannotGuessError, RunError):
                verdict = self._isolated(first, second, Diff(first, second, {}, {}, guess=False))
                return verdict if verdict.status == PASSED else None
        return None

    def _may_isolate(self, model: Model) -> bool:
        """Return whether the original is too heavy to run for its regions' sake, and nothing else needs its values."""
        is_heavy = self.original.size() > _LIGHT_BYTES or len(model.graph) > _LIGHT_NODES
        return is_heavy and not (self._must_run_whole() or self.request.needs_outputs or model.sparse)

    def _must_run_whole(self) -> bool:
        request = self.request
        shares_inliner = bool(self.original.lazy.proto.functions)  # The regions were found in a copy that it made.
        return bool(shares_inliner or request.given or request.custom_ops or request.tolerance.is_explicit)

    def _isolated(self, first: Model, second: Model, diff: Diff) -> Verdict:
        """Return the verdict on regions that run alone. Raise `UnprovedError` where the original must run."""
        regions = IsolatedRegions(first, second, diff, self.request)
        if fault := self._misdeclaration(regions.run()):
            return _wrong(fault)
        if self.feeds:
            self._run_with_feeds(regions.findings)
        verdict = self._after_regions_agreed(regions, is_steady=True, has_run=bool(self.feeds))
        if verdict.status == FAILED and not verdict.may_be_rounding:
            raise UnprovedError("the result does not run, but the original may not either")
        return replace(verdict, first_run=None)

    def _run_with_feeds(self, findings: RegionFindings) -> None:
        """Run a shared program with this variant's feeds. Raise unless it gives numbers in the original's shapes."""
        filled = [run for run in findings.outputs if all(each.size for each in run[1].values())]
        probe, expected = min((run for run in filled if not run[0].style.is_extreme), key=lambda run: run[0].cost)
        with opened_hollow(self.result, self._setup) as session:
            session.hold(self.feeds)
            outputs = session.run(probe.feed)
        if any(each.shape != expected[name].shape or not np.isfinite(each).any() for name, each in outputs.items()):
            raise UnprovedError("the program gave other outputs than expected")

    @cached_property
    def _arrays(self) -> Feed:
        return {name: weight.numpy() for name, weight in self.feeds.items()}

    @property
    def _setup(self) -> Setup:
        return Setup(custom_ops=self.request.custom_ops)

    def _whole_only(self, reason: str) -> Verdict:
        """Return the verdict on the whole models, which says why their regions were not compared."""
        verdict = verify_models(self.original, self.result, self.request, self._arrays, may_narrow=self.fixes_sizes)
        if verdict.status == NOT_VERIFIED:
            return verdict
        return replace(verdict, detail=f"{verdict.detail}; compared whole and not by regions, as {reason}")

    def _after_regions_failed(self, regions: RegionCheck, error: RunError | None) -> Verdict:
        """Return the verdict if the graph with the regions did not load or never ran."""
        if regions.stand_ins:
            ops, reason = ", ".join(regions.stand_ins[:3]), error or regions.trial.why_none_ran()
            return Verdict(NOT_VERIFIED, f"no values could be made up in place of {ops} (pass --custom-ops): {reason}")
        if any(each.limit for each in regions.trial.errors) and not regions.findings.refusals:
            return Verdict(NOT_VERIFIED, regions.trial.why_none_ran())
        return self._whole_only("the regions did not run beside the original")

    def _refusal(self, regions: RegionCheck) -> str | None:
        """Return where a changed node did not take inputs that the original does take."""
        refusals = regions.findings.refusals
        if not refusals:
            return None
        if regions.stand_ins:  # The original cannot run alone, but its nodes came first and all ran.
            return next((_not_run(probe, error) for probe, error in refusals if not error.fatal), None)
        with suppress(RunError), opened(self.original, self._setup) as session:
            for probe, error in refusals:
                with suppress(RunError):
                    session.run(probe.feed)
                    return _not_run(probe, error)
        return None

    def _misdeclaration(self, findings: RegionFindings) -> str | None:
        graphs = self.original.lazy.proto.graph, self.result.lazy.proto.graph
        return next(filter(None, (misdeclared_output(*graphs, outputs) for _, outputs in findings.outputs)), None)

    def _after_regions_agreed(self, regions: RegionRuns, is_steady: bool, has_run: bool = False) -> Verdict:
        """Return the verdict once the result is seen to load, and has run whole where that can tell more."""
        trial, notes = regions.trial, regions.notes()
        probes = [probe for index, probe in enumerate(trial.probes) if index == 0 or probe.is_asked_for]
        whole, served = Agreement(), None
        if not regions.stand_ins:
            served = self._default_session(probes) if self.fixes_sizes or regions.amplifier else None
            whole = self._check_whole(regions, probes, served is not None and served.fault is None, has_run)
        if whole.fault is not None:
            return Verdict(FAILED, whole.fault, may_be_rounding=whole.has_run)
        if served is not None and served.fault is not None:
            return Verdict(FAILED, f"{_IN_DEFAULT_SESSION}, {served.fault}", may_be_rounding=served.has_run)
        error = max(regions.tally.max_error, whole.max_error)
        remarks = [trial.what_was_tried(), regions.what_was_compared(), f"largest error {error:.2g}"]
        remarks.append(trial.what_was_left_out())
        if not is_steady:
            remarks.append("random nodes seeded alike" if whole.is_seeded else "random nodes drawn once for both")
        if regions.stand_ins:
            remarks.append(f"with made-up values in place of {some(regions.stand_ins)}, which --custom-ops would run")
        probe, outputs = regions.findings.outputs[0]
        first_run = None if regions.stand_ins or self.request.custom_ops else (probe.feed, outputs)
        return trial.passed(Verdict(PASSED, "; ".join(filter(None, remarks)), first_run, is_steady, notes, error))

    def _check_whole(self, regions: RegionRuns, probes: list[Probe], has_loaded: bool, has_run: bool) -> Agreement:
        is_small = self.original.size() <= _LIGHT_BYTES and not isinstance(regions, IsolatedRegions)
        is_light = is_small and probes[0].cost <= _LIGHT_WORK
        may_amplify = regions.amplifier is not None and (regions.tally.max_error > 0 or not has_loaded)
        if is_light or may_amplify or self._must_run_whole():
            with suppress(RunError):  # Only a node that reaches no output can refuse, and the result need not have it.
                return self._compare_whole(probes, self._setup)
        if has_loaded or has_run:
            return Agreement()
        try:
            check_loads(self.result, self._setup)
        except RunError as error:
            return Agreement(f"the result does not load: {error}", has_run=False)
        return Agreement()

    def _compare_whole(self, probes: list[Probe], setup: Setup) -> Agreement:
        """Return how the whole models agree. Raise `RunError` if the original does not run."""
        pair = ModelPair(self.original, self.result, self._arrays, self.request.tolerance, setup)
        return pair.compare(pair.run_original(probes))

    def _default_session(self, probes: list[Probe]) -> Agreement | None:
        """Compare the models with onnxruntime's optimizations on. Return None if the original does not run so."""
        try:
            return self._compare_whole(probes, replace(self._setup, optimized=True))
        except RunError:
            return None


def _wrong(fault: str) -> Verdict:
    return Verdict(FAILED, fault, may_be_rounding=False)


def _not_run(probe: Probe, error: RunError) -> str:
    return f"the result does not run{circumstances(probe)}: {error}"


def _fit_in_one_graph(first: Model, second: Model) -> bool:
    same_opsets = all(first.opsets.get(domain, version) == version for domain, version in second.opsets.items())
    return same_opsets and not any(model.functions or model.sparse for model in (first, second))


def _opaque_counterparts(first: Model, second: Model) -> dict[Node, Node] | None:
    """Pair the nodes that cannot be run twice to the same effect, or return None if they do not pair up."""
    sides = []
    for model in (first, second):
        semantics = OpSemantics(model)
        remove_dead(model, semantics, model.graph)
        is_random = semantics.is_random
        if any(is_random(node) and node.graph is not model.graph for node in all_nodes(model.graph)):
            return None
        sides.append([node for node in model.graph if is_random(node) or (is_custom(node) and node.outputs)])
    counterparts = pair_nodes(*sides)
    if counterparts is None or len(counterparts) < len(sides[0]):
        return None
    return counterparts if all(are_alike(new, old) for new, old in counterparts.items()) else None
