"""Applies a set of rules to a model until none applies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from tracefold.errors import TracefoldError, brief
from tracefold.ir.graph import Node
from tracefold.ir.semantics import OLDEST_OPSET
from tracefold.rewrite.rule import GraphRule, OpRule, RuleSet
from tracefold.rewrite.workspace import ModelRewrite, Workspace
from tracefold.shapes.analysis import MOST_ROUNDS, ShapeAnalysis
from tracefold.shapes.dims import InvalidNodeError
from tracefold.shapes.facts import Op, UnknownError

_MOST_VISITS_PER_NODE = 200  # Every rule makes progress; this is for the day that a new one does not.
_NOT_THE_RULES_FAULT = (TracefoldError, OSError, MemoryError)
_Arguments = TypeVar("_Arguments")


def apply_rules(rewrite: ModelRewrite, rules: RuleSet) -> ShapeAnalysis:
    """Rewrite a model in place, and return the facts of its main graph."""
    _apply_model_rules(rewrite, rules)
    while True:
        for root in reversed(rewrite.model.roots()):  # the main graph last
            work = Workspace(rewrite, root)
            _Driver(work, rules).run()
        if not _apply_model_rules(rewrite, rules):
            return work.shapes


def _apply_model_rules(rewrite: ModelRewrite, rules: RuleSet) -> bool:
    changes = [kind().apply(rewrite) for kind in rules.model_rules()]
    return any(changes)


def _by_op_type(rules: Iterable[OpRule]) -> dict[str, list[OpRule]]:
    table: dict[str, list[OpRule]] = {}
    for rule in rules:
        for op_type in rule.ops:
            table.setdefault(op_type, []).append(rule)
    return table


class _Driver:
    """Visits the nodes of one root graph in order. A change queues only its neighbours."""

    def __init__(self, work: Workspace, rules: RuleSet) -> None:
        self.work = work
        self._graph_rules = [kind(work) for kind in rules.graph_rules()]
        self._before_shapes = [rule for rule in self._graph_rules if not rule.needs_shapes]
        self._after_shapes = [rule for rule in self._graph_rules if rule.needs_shapes]
        usable = [rule for rule in rules.op_rules() if rule.any_opset or work.shapes.opset >= OLDEST_OPSET]
        self._early_rules = _by_op_type(rule for rule in usable if rule.early)
        self._op_rules = _by_op_type(rule for rule in usable if not rule.early)
        self._is_late = False
        self._waiting: dict[Node, None] = {}  # nodes that a late rule may yet apply to
        self._visits_left = _MOST_VISITS_PER_NODE * (len(work.queue.position) + 100)

    def run(self) -> None:
        """Rewrite, and go back to the nodes near any sizes that the simpler graph shows to be equal."""
        work = self.work
        self._converge()
        for _ in range(MOST_ROUNDS):
            changed = work.shapes.learn_equalities()
            if not changed:
                break
            for value in changed:
                work.queue.push_readers(value)
                if value.producer is not None:
                    work.queue.push(value.producer)
            self._converge()
        if self._visits_left <= 0:
            latest = dict.fromkeys(site.rule for site in work.record.sites)
            work.record.report_bug(f"folding was stopped, as the rules {', '.join(latest)} did not come to an end")

    def _converge(self) -> None:
        work = self.work
        for rule in self._graph_rules:
            rule.start()
        work.lift_constant_nodes()
        rewrites_seen = -1
        while self._visits_left > 0:
            self._drain()
            if any(self._guarded(rule, type(rule).settle, rule) for rule in self._graph_rules):
                continue
            if rewrites_seen == work.record.count:
                return
            rewrites_seen = work.record.count
            self._queue_late_rules()

    def _queue_late_rules(self) -> None:
        work, self._is_late = self.work, True
        work.build.proven.clear()
        for node in self._waiting:
            work.queue.push(node, disturbed=False)
        for node in work.held_back:
            work.queue.push(node)
        self._waiting, work.held_back = {}, {}

    def _drain(self) -> None:
        work = self.work
        while self._visits_left > 0:
            while work.new_constants:
                self._visit_new_constants()
            queued = work.queue.pop()
            if queued is None:
                return
            self._visits_left -= 1
            node, disturbed = queued
            if disturbed:
                self._visit(node)
            elif op := work.build.view(node):
                self._apply_op_rules(op, self._op_rules, only_late=True)

    def _visit_new_constants(self) -> None:
        work = self.work
        fresh, work.new_constants = work.new_constants, []
        for value in filter(work.holds, fresh):
            if not value.use_count:
                work.drop([value])
                continue
            for rule in self._graph_rules:
                rule.visit_constant(value)

    def _visit(self, node: Node) -> None:
        work = self.work
        if self._apply_graph_rules(node, self._before_shapes) or not node.outputs:
            return
        if work.shapes.infer(node):
            for value in node.outputs:
                work.queue.push_readers(value, levels=2 if self._is_late else 1)
        if work.build.is_off_limits(node):
            return
        op = work.shapes.op(node)  # None for a node that is invalid, or no standard op
        if op is not None and self._apply_op_rules(op, self._early_rules):
            return
        if not self._apply_graph_rules(node, self._after_shapes) and op is not None:
            self._apply_op_rules(op, self._op_rules)

    def _apply_graph_rules(self, node: Node, rules: list[GraphRule]) -> bool:
        for rule in rules:  # noqa: SIM110 - `any` over a generator is slower, and this is the innermost loop
            if self._guarded(rule, rule.visit, node):
                return True
        return False

    def _guarded(self, rule: GraphRule, call: Callable[[_Arguments], bool], argument: _Arguments) -> bool:
        """Call a graph rule's method. If it fails, report that and return False."""
        try:
            return call(argument)
        except Exception as error:
            self._report_failure(rule.name, error)
            return False

    def _apply_op_rules(self, op: Op, table: Mapping[str, list[OpRule]], only_late: bool = False) -> bool:
        work = self.work
        for rule in table.get(op.type, ()):
            if rule.only_sizes and work.shapes[op.out].values is None:
                continue
            if rule.late:
                self._waiting[op.node] = None
            is_due = self._is_late if rule.late else not only_late
            if is_due and (rule.exact or work.may_round(op.node, work.shapes[op.out].dtype)) and self._try(rule, op):
                return True
        return False

    def _try(self, rule: OpRule, op: Op) -> bool:
        work = self.work
        try:
            result = rule.apply(op, work.build)
        except (UnknownError, InvalidNodeError):
            work.build.discard()
            return False
        except Exception as error:
            self._report_failure(rule.name, error)
            return False
        replaced = result if isinstance(result, Mapping) else {op.out: result}
        return work.replace(rule.name, replaced, rule.must_shrink)

    def _report_failure(self, rule: str, error: Exception) -> None:
        """Note a rule's bug and carry on, unless the graph may be half changed, so that nothing can be written."""
        if self.work.is_editing or isinstance(error, _NOT_THE_RULES_FAULT):
            raise error
        self.work.build.discard()
        self.work.record.report_bug(f"the rule {rule} failed ({type(error).__name__}: {brief(error)})")
