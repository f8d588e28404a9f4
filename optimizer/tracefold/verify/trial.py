"""Tries the original on probes, and words what was tried and what was not."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tracefold.errors import counted
from tracefold.runtime.sandbox import RunError
from tracefold.verify.output_log import OutputLog
from tracefold.verify.probes.explorer import Budget, Exploration, Explorer
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.request import Request
from tracefold.verify.verdict import NOT_VERIFIED, Verdict

RunOriginal = Callable[[Probe], Mapping[str, Any]]  # returns the outputs, or raises `RunError`
_MOST_AXES_SHOWN = 4


class Trial:
    """The runs of an original on probes: which it took, which it refused, and what its outputs showed."""

    def __init__(self, maker: ProbeMaker, request: Request) -> None:
        self.probes: list[Probe] = []  # those that the original took
        self.errors: list[RunError] = []
        self._maker = maker
        self._explorer = Explorer(maker, request, self._attempt)
        self._run: RunOriginal
        self._exploration = Exploration()
        self._outputs = OutputLog(maker.clues.shapes.root)
        self._is_at_empty_sizes = False
        self._stop: RunError | None = None  # the first crash or limit on inputs that were not empty

    def explore(self, budget: Budget, run: RunOriginal) -> None:
        """Run the user's probes, and generated ones within a budget."""
        self._run = run
        self._exploration = self._explorer.explore(budget)

    def explore_empty(self) -> None:
        """Run probes with an empty axis. Call it last, as some kernels crash on them and end the session."""
        self._is_at_empty_sizes = True
        self._explorer.explore_empty()

    def _attempt(self, probe: Probe) -> bool:
        if self.errors and (self.errors[-1].fatal or (self.errors[-1].limit and not self.probes)):
            return False
        try:
            outputs = self._run(probe)
        except RunError as error:
            self.errors.append(error)
            if (error.fatal or error.limit) and not self._is_at_empty_sizes:
                self._stop = self._stop or error
            return False
        self.probes.append(probe)
        if not self._is_at_empty_sizes:
            self._outputs.add(probe, outputs)
        return True

    def passed(self, verdict: Verdict) -> Verdict:
        """Return the verdict on models that agree. It is no pass if an output never had a number to compare."""
        if reason := self._outputs.never_finite():
            return replace(verdict, status=NOT_VERIFIED, detail=reason, first_run=None, max_error=None)
        return verdict

    @property
    def is_generated(self) -> bool:
        return bool(self._maker.required) and not self._exploration.is_only_given

    @property
    def has_left_out_requests(self) -> bool:
        return bool(self._exploration.unchecked)

    def why_none_ran(self) -> str:
        advice = " on generated inputs (pass --inputs)" if self.is_generated else ""
        reason = self.errors[0] if self.errors else "no sizes fit together"
        return f"the original does not run{advice}: {reason}"

    def what_was_tried(self) -> str:
        if not any(probe.feed for probe in self.probes):
            return "on constants alone"
        if self._exploration.is_only_given and all(probe.is_given for probe in self.probes):
            source = "the given inputs"
        elif any(probe.is_given for probe in self.probes):
            source = "given and generated inputs"
        else:
            source = "generated inputs"
        ranges = []
        for label in list(self.probes[0].sizes)[:_MOST_AXES_SHOWN]:
            sizes = [probe.sizes[label] for probe in self.probes if label in probe.sizes]
            ranges.append(f"{label} {min(sizes)}" + (f" to {max(sizes)}" if min(sizes) < max(sizes) else ""))
        return f"on {source} ({', '.join([counted(len(self.probes), 'run'), *ranges])})"

    def what_was_left_out(self) -> str:
        count = self._exploration.unaffordable
        return f"{counted(count, 'more run')} left out to save time" if count else ""

    def notes(self) -> list[str]:
        notes = list(self._exploration.unchecked)
        if stop := self._stop:
            rest = "those and all later inputs were" if stop.fatal else "those were"
            notes.append(f"the original was stopped on some inputs, as {stop}; {rest} left unchecked")
        return [*notes, *self._outputs.notes()]


def circumstances(probe: Probe) -> str:
    """Return a phrase in parentheses that says on which inputs a fault showed."""
    if probe.is_given:
        return " (on the given inputs)"
    facts = [f"{label}={size}" for label, size in list(probe.sizes.items())[:_MOST_AXES_SHOWN]]
    if probe.style.filled is not None:
        facts.append(f"{probe.style.filled[0]}={probe.style.filled[1]:g}")
    elif probe.style.is_extreme:
        facts.append("zeros" if probe.style.numbers == "zeros" else f"{probe.style.numbers} values")
    if probe.style.optionals:
        facts.append("optional inputs changed")
    if probe.is_switched:
        facts.append("a condition negated")
    return f" (with {', '.join(facts)})" if facts else ""
