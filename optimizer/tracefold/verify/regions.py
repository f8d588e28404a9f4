"""Runs the original with each changed region of the result attached beside the nodes that it replaced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracefold.errors import counted
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.runtime.sandbox import RunError, Session, Setup
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.verify.amplifiers import first_amplifier
from tracefold.verify.branches import BranchWatch, IfPath, add_switches
from tracefold.verify.diff import Diff, Pair
from tracefold.verify.harness import Harness
from tracefold.verify.probes.axes import Ties
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.request import Request
from tracefold.verify.stand_ins import replace_custom_ops
from tracefold.verify.tally import Fault, Tally, tolerance_for
from tracefold.verify.trial import Trial, circumstances

_BUDGET = Budget(base=2e9, per_byte=150, first_runs=0)
_MARK = "result:"  # starts the name of each copied node, so that onnxruntime's errors tell whose node failed
_MOST_SWITCHED_RUNS = 16
# In 1 + Erf(x), rounding is of one size however small the sum. So a Gelu is judged as if it reached its lowest value.
_GELU_SCALE = 0.17


@dataclass
class RegionFindings:
    """The outcome of running the changed regions."""

    fault: str | None = None
    refusals: list[tuple[Probe, RunError]] = field(default_factory=list)  # where the result may be what did not run
    outputs: list[tuple[Probe, dict[str, Any]]] = field(default_factory=list)  # the original's


class RegionRuns(ABC):
    """A way to run the changed regions of a model on probes, and what the runs showed."""

    def __init__(self, model: Model, result: Model, diff: Diff, request: Request, exact: Container[Pair] = ()) -> None:
        """Prepare the runs. The `exact` pairs cannot differ in rounding."""
        self._request, self._diff = request, diff
        self.findings = RegionFindings()
        self.tally = Tally(Tolerance())  # The user's tolerance is about the outputs, and is applied to those.
        self.stand_ins = [] if request.custom_ops else replace_custom_ops(model, model.graph)
        self._shapes = ShapeAnalysis(model).infer_all()
        changed = [*diff.promoted, *(pair.original for pair in diff.pairs if pair not in exact)]
        stored = [pair.original for pair in diff.pairs if pair.result.weight is not None]
        self.amplifier = first_amplifier(self._shapes, changed, stored)
        clues = Clues(self._shapes)
        clues.add_those_of(ShapeAnalysis(result))
        self._maker = ProbeMaker(clues, fewest_ties=Ties.DEMANDED)
        self.trial = Trial(self._maker, request)

    @abstractmethod
    def what_was_compared(self) -> str: ...

    def notes(self) -> list[str]:
        return self.trial.notes()


class RegionCheck(RegionRuns):
    """One graph that holds the original and the result's changed regions. It takes over the original's graph.

    The original's nodes come first, so a run that they cannot take fails at one of them.
    """

    def __init__(self, model: Model, result: Model, diff: Diff, request: Request) -> None:
        super().__init__(model, result, diff, request)
        own, copies = list(model.graph), list(diff.changed)
        self._attach(model, diff)
        if not request.custom_ops:
            replace_custom_ops(model, copies)
        self._switches = add_switches(model, own, copies)
        self._watch = BranchWatch(model, copies)
        for index, node in enumerate(all_nodes(copies)):
            node.name = f"{_MARK}{node.name or index}"
        self._outputs = {value.name: value for value in model.graph.outputs}
        self._wanted = [*self._outputs.values(), *self._watch.counters.values()]
        self._labels = {pair: _described(pair.original) for pair in diff.pairs}
        self._harness = Harness(model, [*self._wanted, *(value for pair in diff.pairs for value in pair)])
        self._reached: dict[IfPath, Probe] = {}  # each If, with the first probe that came to it

    @staticmethod
    def _attach(model: Model, diff: Diff) -> None:
        for value in list(diff.changed.initializers.values()):
            diff.changed.remove_initializer(value)
            model.graph.add_initializer(value)
        model.graph.extend(list(diff.changed))

    def run(self) -> RegionFindings:
        """Run all probes and return the findings. Raise `RunError` if onnxruntime cannot load the graph."""
        with self._harness.opened(Setup(custom_ops=self._request.custom_ops, in_order=True)) as session:
            self.trial.explore(_BUDGET, lambda probe: self._run_probe(session, probe))
            self._run_untaken_branches(session)
            self.trial.explore_empty()
        if faults := self.tally.finish():
            self.findings.fault = _describe_fault(faults[0])
        return self.findings

    def _run_probe(self, session: Session, probe: Probe) -> dict[str, Any]:
        try:
            results = self._run(session, probe, frozenset())
        except RunError as error:
            if _MARK in str(error) or (error.fatal and not error.limit):
                self.findings.refusals.append((probe, error))
            raise
        for path in self._watch.observe(results, self._harness.names):
            self._reached.setdefault(path, probe)
        outputs = {name: results[self._harness.names[value]] for name, value in self._outputs.items()}
        self.findings.outputs.append((probe, _only_shapes(outputs) if self.findings.outputs else outputs))
        return outputs

    def _run(self, session: Session, probe: Probe, switched: frozenset[IfPath]) -> dict[str, Any]:
        names = self._harness.names
        feed = probe.feed | {name: np.array(path in switched) for path, name in self._switches.items()}
        pairs: dict[Pair, tuple[str, str]] = {pair: (names[pair[0]], names[pair[1]]) for pair in self._diff.pairs}
        wanted = [names[value] for value in self._wanted]
        tolerance = tolerance_for(probe, self.tally.tolerance)
        results, error = session.run_pairs(feed, list(pairs.values()), wanted, tolerance)
        self.tally.add_error(error, probe)
        for pair, (old, new) in pairs.items():
            if old in results and new in results:
                self.tally.add(self._labels[pair], results[old], results[new], probe, least_scale=least_scale(pair))
        return results

    def _run_untaken_branches(self, session: Session) -> None:
        """Negate the conditions that always came out one way. The other branch may not take the values that it gets."""
        queue = [(probe, frozenset([path]), path) for path, probe in self._reached.items()]
        runs = 0
        for probe, switched, path in queue:
            if runs == _MOST_SWITCHED_RUNS or path not in self._switches or not self._watch.untaken([path]):
                continue
            runs += 1
            try:
                results = self._run(session, replace(probe, is_switched=True), switched)
            except RunError:
                continue
            reached = self._watch.observe(results, self._harness.names)
            queue += [(probe, switched | {inner}, inner) for inner in reached if inner not in switched]

    def what_was_compared(self) -> str:
        identical = counted(self._diff.identical_nodes, "node")
        return f"{counted(len(self._diff.pairs), 'changed region')} compared, {identical} identical"

    def notes(self) -> list[str]:
        return [*self.trial.notes(), *self._watch.notes()]


def least_scale(pair: Pair) -> float:
    producer = pair.result.producer
    return _GELU_SCALE if producer is not None and producer.op_type == "Gelu" else 0


def _only_shapes(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return outputs that keep their shapes and take no memory."""
    return {
        name: np.broadcast_to(0, value.shape) if hasattr(value, "shape") else None for name, value in outputs.items()
    }


def _described(value: Value) -> str:
    node: Node | None = value.producer
    if value.is_graph_output or node is None:
        return f"{'output' if value.is_graph_output else 'value'} {value.name!r}"
    return f"the {node.op_type} node's value {value.name!r}"


def _describe_fault(fault: Fault) -> str:
    return f"{fault.name} {fault.problem}{circumstances(fault.probe)}"
