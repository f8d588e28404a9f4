"""Gives the models of one program one layout, so that they are written as one file."""

from __future__ import annotations

from tracefold.events import Changed
from tracefold.ir.edit import lift_constants
from tracefold.ir.order import sort_canonically
from tracefold.program.program import Program


def canonicalize(program: Program, always: bool) -> list[Changed]:
    """Sort the nodes. Unless it is done `always`, a model of which nothing was promoted keeps its own order."""
    model = program.model
    if not (always or program.bindings):
        return []
    lift_constants(model, model.graph)
    sort_canonically(model.graph)
    return [Changed("nodes sorted", len(model.graph))]
