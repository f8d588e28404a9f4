"""Gives the models of one program one layout, so that they are written as one file."""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.ir.edit import lift_constants
from tracefold.ir.order import sort_canonically
from tracefold.passes.contract import PassContext, compiler_pass


@compiler_pass("CanonicalOrderPass", when=lambda options: options.fold and not options.train)
def canonicalize(context: PassContext) -> list[Changed]:
    """A model that shares its program with no other keeps its own order."""
    model, options = context.model, context.options
    if not (options.promotes_changes or options.history is not None or context.promotions):
        return []
    lift_constants(model, model.graph)
    sort_canonically(model.graph)
    return [Changed("nodes sorted", len(model.graph))]
