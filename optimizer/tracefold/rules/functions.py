"""Functions whose bodies are no larger than their calls."""

from __future__ import annotations

from tracefold.ir import functions
from tracefold.ir.graph import Function, Node
from tracefold.ir.model import all_nodes
from tracefold.limits import INLINED_NODES
from tracefold.rewrite.budget import SLACK, attribute_bytes, graph_bytes, node_bytes, redirect_bytes
from tracefold.rewrite.record import Site
from tracefold.rewrite.rule import ModelRule
from tracefold.rewrite.workspace import ModelRewrite

_SUFFIX_BYTES = 4  # what tells a name in one copy of a body from that in another


class InlineFunction(ModelRule):
    """Replace the calls of a function with its body, where that takes no more room."""

    name = "inline_function"

    def apply(self, rewrite: ModelRewrite) -> bool:
        model, settings = rewrite.model, rewrite.settings
        calls_of = functions.calls_by_function(model)
        changed = False
        for identifier in reversed(functions.callees_first(model)):
            function, calls = model.functions[identifier], calls_of[identifier]
            if function.name in settings.skip_ops or (not calls and model.header.training_info):
                continue
            growth = _inlining_growth(function, list(calls))
            is_cheap = (settings.pool or growth <= SLACK) and rewrite.budget.affords(growth)
            is_small = len(calls) * len(function.graph) <= INLINED_NODES
            if is_cheap and is_small and functions.can_inline(model, function, calls):
                for call in calls:
                    rewrite.record.add(Site(self.name, call.name, call.op_type, call.name))
                functions.inline(model, identifier, calls_of)
                rewrite.budget.growth += growth
                changed = True
        return changed


def _inlining_growth(function: Function, calls: list[Node]) -> int:
    """Estimate the bytes that inlining adds.

    Each copy of the body repeats its doc strings and metadata, and uses its call's names for the inputs and outputs.
    Where there are several copies, their other names get suffixes.
    """
    body = function.graph
    nodes = list(all_nodes(body))
    body_bytes = graph_bytes(body) + sum(map(_notes_bytes, nodes))
    suffixes = 0
    if len(calls) > 1:
        suffixes = _SUFFIX_BYTES * sum(len(node.inputs) + len(node.outputs) for node in nodes)
    referred = [each.ref_attr_name for node in nodes for each in node.attributes.values() if each.ref_attr_name]
    growth = -body_bytes
    for call in calls:
        pairs = [*zip(body.inputs, call.inputs, strict=False), *zip(body.outputs, call.outputs, strict=False)]
        names = sum(redirect_bytes(formal, given) for formal, given in pairs)
        arguments = {**function.attributes, **call.attributes}
        attributes = sum(attribute_bytes(arguments[name]) for name in referred if name in arguments)
        growth += body_bytes + suffixes + names + attributes - node_bytes(call)
    return growth


def _notes_bytes(node: Node) -> int:
    if node.proto is None:
        return 0
    return len(node.proto.doc_string) + sum(entry.ByteSize() + 2 for entry in node.proto.metadata_props)
