"""Nodes without readers."""

from __future__ import annotations

from tracefold.ir.edit import is_unused
from tracefold.ir.graph import Node
from tracefold.rewrite.rule import GraphRule


class DeadCode(GraphRule):
    """Remove nodes that nothing reads."""

    name = "dead_code"
    needs_shapes = False

    def visit(self, node: Node) -> bool:
        work = self.work
        if not is_unused(work.model, node) or not work.semantics.is_removable(node):
            return False
        return work.drop(node.outputs, self.name)
