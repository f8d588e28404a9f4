"""The worklist that applies the rules to one root graph until none applies."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from tracefold.graph.query import use_count
from tracefold.graph.schemas import OLDEST_OPSET
from tracefold.graph.shapes.dims import static
from tracefold.graph.shapes.facts import Op, UnknownError
from tracefold.passes import constants, rules
from tracefold.passes.constants import Constants
from tracefold.passes.rewrite import Rule
from tracefold.passes.sharing import Sharing
from tracefold.passes.workspace import Workspace
from tracefold.storage.weights import Weight

# The rules that apply to every op, and so are not in the table.
GENERAL_RULES = {
    "dead_code": "Remove nodes that nothing reads.",
    constants.RULE: "Replace nodes that constants alone decide with their results.",
    "static_size": "Replace sizes and shape vectors that are the same for every input with constants.",
    "duplicate_weight": "Store equal constants once.",
    "common_subexpression": "Compute once what equal nodes compute from the same inputs.",
    "shared_size": "Compute each dynamic size and shape vector once, however it was arrived at.",
    "inline_function": "Replace the calls of a function with its body, where that takes no more room.",
}
_MOST_VISITS_PER_NODE = 200  # Every rule makes progress; this is for the day that a new one does not.


def rule_descriptions() -> dict[str, str]:
    return GENERAL_RULES | {rule.name: (rule.apply.__doc__ or "").split("\n")[0] for rule in rules.RULES}


def rounding_rules() -> set[str]:
    return {rule.name for rule in rules.RULES if not rule.exact}


class Driver:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self.sharing = Sharing(work)
        self.constants = Constants(work)
        self.rules: dict[str, list[Rule]] = {}
        for rule in rules.RULES:
            usable = work.shapes.opset >= OLDEST_OPSET or rule.name == "identity"
            for op_type in rule.ops if usable and work.enabled(rule.name) else ():
                self.rules.setdefault(op_type, []).append(rule)
        self._late = False
        self._waiting: dict[ir.Node, None] = {}  # nodes that a late rule may yet apply to
        self._visits_left = _MOST_VISITS_PER_NODE * (len(work.position) + 100)

    def run(self) -> None:
        work = self.work
        self.sharing.absorb_constant_nodes()
        self.constants.prepare()
        hits = -1
        while self._visits_left > 0:
            self._drain()
            if work.enabled(constants.RULE) and self.constants.fold():
                continue
            if hits == work.tally.hits.total():
                break
            hits, self._late = work.tally.hits.total(), True
            for node in self._waiting:
                work.push(node, disturbed=False)
            for node in work.held_back:
                work.push(node)
            self._waiting, work.held_back = {}, {}

    def _drain(self) -> None:
        work = self.work
        while self._visits_left > 0:
            while work.new_constants:
                fresh, work.new_constants = work.new_constants, []
                for value in filter(work.holds, fresh):
                    if not use_count(value):
                        work.drop([value])
                    elif work.enabled("duplicate_weight"):
                        self.sharing.duplicate_weight(value)
            queued = work.pop()
            if queued is None:
                return
            self._visits_left -= 1
            node, disturbed = queued
            if disturbed:
                self._visit(node)
            elif op := work.build.view(node):
                self._apply_rules(op, only_late=True)

    def _visit(self, node: ir.Node) -> None:
        work = self.work
        if work.remove_if_dead(node) or not node.outputs:
            return
        if work.shapes.infer(node):
            for value in node.outputs:
                work.push_readers(value, levels=1 + self._late)
        if node.op_type in work.settings.skip_ops or not work.model.pinned.isdisjoint(node.outputs):
            return
        op = work.build.view(node)
        if op is not None and op.type == "Identity" and self._apply_rules(op):
            return
        if op is not None and self._fold_static(op):
            return
        if work.enabled(constants.RULE) and self.constants.visit(node):
            return
        if work.enabled("shared_size") and self.sharing.shared_size(node):
            return
        if work.enabled("common_subexpression") and self.sharing.common_subexpression(node):
            return
        if op is not None and op.type != "Identity":
            self._apply_rules(op)

    def _fold_static(self, op: Op) -> bool:
        work = self.work
        facts = work.shapes[op.out]
        values = static(facts.values)
        if values is None or op.type == "Constant":
            return False
        name = constants.RULE if all(map(op.constant_of, op.inputs)) else "static_size"
        if not work.enabled(name):
            return False
        weight = Weight(facts.dtype, op.dims(op.out), np.array(values, facts.dtype.numpy()).tobytes())
        twin = None if op.out.is_graph_output() else self.sharing.stored(weight, op.node)
        if twin is not None and work.replace(name, {op.out: twin}):
            return True
        return work.replace(name, {op.out: work.build.const(weight)})

    def _apply_rules(self, op: Op, only_late: bool = False) -> bool:
        work, build = self.work, self.work.build
        for rule in self.rules.get(op.type, ()):
            if rule.only_sizes and work.shapes[op.out].values is None:
                continue
            if rule.late:
                self._waiting[op.node] = None
                if not self._late:
                    continue
                build.visible_vector = partial(self.sharing.vector_before, op.node)
            elif only_late:
                continue
            if not (rule.exact or work.may_round(op.node, work.shapes[op.out].dtype)):
                continue
            try:
                result = rule.apply(op, build)
            except (UnknownError, ValueError, IndexError):  # The last two come from reading an invalid node.
                result = None
            if result is None:
                build.discard()
            elif work.replace(rule.name, result if isinstance(result, Mapping) else {op.out: result}, rule.must_shrink):
                return True
        return False
