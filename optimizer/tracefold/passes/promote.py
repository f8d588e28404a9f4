"""Chosen constants become inputs. Their values go into the feeds."""

from __future__ import annotations

from tracefold.dump.events import Promoted
from tracefold.ir.edit import make_input
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.shapes.facts import known


@compiler_pass("ConstantPromotionPass", when=lambda options: options.promotes, log_tag="ConstPromoPass")
def promote_constants(context: PassContext) -> list[Promoted]:
    """Each input gets the name that was decided, unless the interface has that name already."""
    graph = context.model.graph
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    for slot, value, name, is_named in context.promotions:
        is_in_interface = value.graph is graph and (value.is_graph_input or value.is_graph_output)
        weight = known(value.weight)
        make_input(context.model, value)
        if not is_in_interface:
            while name in taken:
                name = f"{name}_{slot}"
            taken.add(name)
            value.rename(name)
        context.feeds[value.name] = weight
        if is_named or is_in_interface:
            context.kept_feeds.add(value.name)
    return [Promoted(context.numbering.value(each.value), each.value.name) for each in context.promotions]
