"""Tries the original on probes, and words what was tried and what was not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import xxhash

from tracefold.errors import counted, some
from tracefold.ir.graph import Graph
from tracefold.ir.model import all_nodes
from tracefold.ir.query import reads
from tracefold.runtime.sandbox import RunError
from tracefold.verify.probes.explorer import Budget, Exploration, Explorer
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.request import Request

_EMPTY = "empty"
_MOST_AXES_SHOWN = 4


class Trial:
    def __init__(self, maker: ProbeMaker, request: Request) -> None:
        self.probes: list[Probe] = []  # those that the original took
        self.errors: list[RunError] = []
        self._maker, self._request = maker, request
        self._exploration = Exploration()
        self._contents: dict[str, set[Hashable]] = {name: set() for name in _outputs_of_inputs(maker.clues.shapes.root)}

    def explore(self, budget: Budget, run: Callable[[Probe], Mapping[str, Any]]) -> None:
        """`run` returns the original's outputs, or raises `RunError`."""

        def attempt(probe: Probe) -> bool:
            if self.errors and (self.errors[-1].fatal or (self.errors[-1].limit and not self.probes)):
                return False
            try:
                outputs = run(probe)
            except RunError as error:
                self.errors.append(error)
                return False
            self.probes.append(probe)
            for name, seen in self._contents.items():
                if len(seen) < 3:
                    seen.add(_content_key(outputs[name]))
            return True

        self._exploration = Explorer(self._maker, self._request, attempt).explore(budget)

    @property
    def is_generated(self) -> bool:
        return bool(self._maker.required) and not self._exploration.is_only_given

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
        if stop := next((error for error in self.errors if error.fatal or error.limit), None):
            rest = "those and all later inputs were" if stop.fatal else "those were"
            notes.append(f"the original was stopped on some inputs, as {stop}; {rest} left unchecked")
        empty = [name for name, seen in self._contents.items() if seen == {_EMPTY}]
        varied = sum(not probe.is_given for probe in self.probes) > 1
        constant = [name for name, seen in self._contents.items() if varied and len(seen - {_EMPTY}) == 1]
        for names, what in ((empty, "empty"), (constant, "the same")):
            if names:
                subject = f"the output {some(names)} was" if len(names) == 1 else f"the outputs {some(names)} were"
                notes.append(f"{subject} {what} in every run, which shows little; pass --inputs with real data")
        return notes


def _outputs_of_inputs(graph: Graph) -> list[str]:
    """Return the outputs that the values of the inputs reach. The others are constant by design."""
    reached = set(graph.inputs)
    for node in all_nodes(graph):
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return [value.name for value in graph.outputs if value in reached]


def _content_key(value: Any) -> Hashable:
    """Equal for tensors that are equal, or that hold one and the same number throughout."""
    if not isinstance(value, np.ndarray):
        return _EMPTY if isinstance(value, list) and not value else object()
    if not value.size:
        return _EMPTY
    if value.dtype == object:
        return tuple(dict.fromkeys(value.flat))
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).reshape(value.size, -1)
    if (data[-1] == data[0]).all() and (data == data[0]).all():
        return bytes(data[0])
    return xxhash.xxh3_64_intdigest(data.data)


def circumstances(probe: Probe) -> str:
    """Say at which inputs a fault showed."""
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
