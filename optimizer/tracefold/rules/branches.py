"""Control flow that is decided ahead of time."""

from __future__ import annotations

from tracefold.ir.clone import Cloner
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.shapes.facts import Op, known


@rule("If")
def known_branch(op: Op, b: Rewrite) -> Result:
    """If(constant) -> the nodes of the branch that it takes"""
    condition = only(known(op.ints(0)))
    branch = op.attr("then_branch" if condition else "else_branch")
    require(not branch.inputs and len(branch.outputs) == len(op.node.outputs))
    require(b.model.pinned.isdisjoint(all_values(branch)))
    copies: dict[Value, Value | None] = {}
    nodes, constants = Cloner(b.model, copies).contents(branch)
    b.shapes.inherit_nonzero(branch, known(op.node.graph))
    b.nodes += nodes
    b.copies = set(nodes)
    b.constants += constants
    pairs = zip(op.node.outputs, branch.outputs, strict=True)
    return {old: known(copies.get(inner)) for old, inner in pairs if old.use_count}
