"""Small integer tensors whose contents shape analysis knows."""

from __future__ import annotations

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.rewrite.rule import GraphRule
from tracefold.rewrite.workspace import Workspace
from tracefold.shapes.dims import static
from tracefold.shapes.facts import Op
from tracefold.weights.weight import Weight


class StaticSize(GraphRule):
    """Replace sizes and shape vectors that are the same for every input with constants."""

    name = "static_size"

    def visit(self, node: Node) -> bool:
        op = op_with_known_result(self.work, node)
        if op is None or all(map(op.constant_of, op.inputs)):  # The latter is counted as constant folding.
            return False
        return store_result(self.work, op, self.name)


def op_with_known_result(work: Workspace, node: Node) -> Op | None:
    if static(work.shapes[node.outputs[0]].values) is None or node.op_type == "Constant":
        return None
    return work.shapes.op(node)


def store_result(work: Workspace, op: Op, rule: str) -> bool:
    """Replace an op whose result is known with a constant, which the graph may hold already."""
    facts = work.shapes[op.out]
    weight = Weight(facts.dtype, op.dims(op.out), np.array(facts.values, facts.dtype.numpy()).tobytes())
    twin = _stored_twin(work, weight, op)
    if twin is not None and work.replace(rule, {op.out: twin}):
        return True
    return work.replace(rule, {op.out: work.build.const(weight)})


def _stored_twin(work: Workspace, weight: Weight, op: Op) -> Value | None:
    if op.out.is_graph_output or not weight.is_own_sample:
        return None
    twin = work.weights.get(weight.sample(), {}).get(None)
    if twin is None or not work.holds(twin) or not work.queue.encloses(twin.graph, op.node.graph):
        return None
    return twin
