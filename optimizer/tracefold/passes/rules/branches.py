"""Control flow that is decided ahead of time."""

from __future__ import annotations

import onnx_ir as ir

from tracefold.graph.clone import Cloner
from tracefold.graph.query import use_count
from tracefold.graph.shapes.facts import Op, known
from tracefold.passes.rewrite import Result, Rewrite, require, rule
from tracefold.storage.model import all_values


@rule("If")
def known_branch(op: Op, b: Rewrite) -> Result:
    """If(constant) -> the nodes of the branch that it takes"""
    [condition] = known(op.ints(0))
    branch = op.attr("then_branch" if condition else "else_branch")
    require(not branch.inputs and len(branch.outputs) == len(op.node.outputs))
    require(b.model.pinned.isdisjoint(all_values(branch)))
    copies: dict[ir.Value, ir.Value | None] = {}
    nodes, constants = Cloner(b.model, copies).contents(branch)
    b.nodes += nodes
    b.copies = set(nodes)
    b.constants += constants
    pairs = zip(op.node.outputs, branch.outputs, strict=True)
    return {old: known(copies[inner]) for old, inner in pairs if use_count(old)}
