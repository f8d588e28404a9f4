"""The call graph of a model's functions, and inlining them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import chain, repeat

from tracefold.ir.clone import Cloner
from tracefold.ir.edit import add_initializer, remove_node, take_over
from tracefold.ir.graph import Function, Graph, Node, OpId, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import signature
from tracefold.limits import GRAPH_DEPTH, INLINED_NODES

Calls = dict[Node, Graph]  # of one function, each with the root graph that it is in


def callees_first(model: Model) -> list[OpId]:
    """Order the functions so that each follows those that it calls. Recursion, which is invalid, gives none."""
    callees = {
        identifier: [node.op_id for node in all_nodes(function.graph) if node.op_id in model.functions]
        for identifier, function in model.functions.items()
    }
    try:
        return list(TopologicalSorter(callees).static_order())
    except CycleError:
        return []


def expanded_sizes(model: Model) -> dict[OpId, float]:
    """Count the nodes that each function would have if every call were inlined."""
    sizes: dict[OpId, float] = dict.fromkeys(model.functions, math.inf)
    for identifier in callees_first(model):
        nodes = all_nodes(model.functions[identifier].graph)
        sizes[identifier] = min(1 + sum(sizes.get(node.op_id, 1) for node in nodes), 1e18)
    return sizes


def expands_too_far(model: Model) -> bool:
    if not model.functions:
        return False
    sizes = expanded_sizes(model)
    return sum(sizes.get(node.op_id, 0) for node in all_nodes(model.graph)) > INLINED_NODES


def calls_by_function(model: Model) -> dict[OpId, Calls]:
    calls_of: dict[OpId, Calls] = {identifier: {} for identifier in model.functions}
    if model.functions:
        for root in model.roots():
            _note_calls(root, root, calls_of)
    return calls_of


def _note_calls(nodes: Iterable[Node], root: Graph, calls_of: dict[OpId, Calls]) -> None:
    for node in all_nodes(nodes):
        if node.op_id in calls_of:
            calls_of[node.op_id][node] = root


def _forget_calls(nodes: Iterable[Node], calls_of: dict[OpId, Calls]) -> None:
    for node in all_nodes(nodes):
        calls_of.get(node.op_id, {}).pop(node, None)


def depth(nodes: Iterable[Node]) -> int:
    """Return how deeply subgraphs are nested under some nodes."""
    return max((1 + depth(graph) for node in nodes for graph in node.subgraphs), default=0)


def can_inline(model: Model, function: Function, calls: Calls) -> bool:
    """Return whether the body means the same at each call, and fits there."""
    body_depth = depth(function.graph)
    ops = {(node.op_type, node.domain) for node in all_nodes(function.graph)}
    for root in set(calls.values()):
        if body_depth > 0 and body_depth + depth(root) > GRAPH_DEPTH:
            return False
        for op_type, domain in ops:
            body_opset = function.graph.opset_imports.get(domain, 0)
            caller_opset = model.opsets_of(root).get(domain, body_opset)
            if not _is_same_op(op_type, domain, body_opset, caller_opset):
                return False
    return all(_can_inline_call(model, call, function) for call in calls)


def _is_same_op(op_type: str, domain: str, first_opset: int, second_opset: int) -> bool:
    if first_opset == second_opset:
        return True
    first, second = signature(op_type, domain, first_opset), signature(op_type, domain, second_opset)
    return first is not None and second is not None and first.schema.since_version == second.schema.since_version


def _can_inline_call(model: Model, call: Node, function: Function) -> bool:
    for name, attribute in call.attributes.items():
        # If the caller's own caller leaves it out, it has to fall back on this function's default.
        if attribute.ref_attr_name and name in function.attributes:
            return False
    if len(call.inputs) > len(function.graph.inputs) or len(call.outputs) > len(function.graph.outputs):
        return False
    return model.pinned.isdisjoint(call.outputs)


def inline(model: Model, identifier: OpId, calls_of: dict[OpId, Calls]) -> None:
    """Replace every call of a function with its body, drop the function, and bring `calls_of` up to date."""
    function, calls = model.functions.pop(identifier), calls_of.pop(identifier)
    _forget_calls(function.graph, calls_of)
    for call, root in calls.items():
        _forget_calls([call], calls_of)  # It may pass graphs, of which its body gets copies.
        _note_calls(_inline_call(model, function, call), root, calls_of)
        _import_opsets(model, function, root)


def _inline_call(model: Model, function: Function, call: Node) -> list[Node]:
    """Replace one call with a copy of the function's body, and return the new nodes."""
    graph, body = call.graph, function.graph
    assert graph is not None
    values = dict(zip(body.inputs, chain(call.inputs, repeat(None)), strict=False))
    nodes, constants = Cloner(model, values, {**function.attributes, **call.attributes}).contents(body)
    for value in constants:
        add_initializer(model, graph, value)
    own = {value for node in nodes for value in node.outputs}
    for formal, old in zip(body.outputs, call.outputs, strict=False):
        new = values[formal]
        if not old.name or new is None:
            continue
        if new not in own:  # It is an input, a constant or an earlier output, whose name must stay.
            nodes.append(Node("Identity", [new], [Value()]))
            new = nodes[-1].outputs[0]
        own.discard(new)
        take_over(model, old, new)
        old.redirect_to(new)
    graph.insert_before(call, nodes)
    remove_node(call)
    return nodes


def _import_opsets(model: Model, function: Function, root: Graph) -> None:
    for domain, version in function.graph.opset_imports.items():
        if root is model.graph:
            model.opsets.setdefault(domain, version)
        elif domain not in root.opset_imports:
            root.opset_imports[domain] = version
            caller = next(key for key, other in model.functions.items() if other.graph is root)
            model.function_headers[caller].opset_import.add(domain=domain, version=version)


def inline_all(model: Model) -> None:
    """Inline every function that can be, whatever that does to the file's size."""
    if expands_too_far(model):
        return
    calls_of = calls_by_function(model)
    for identifier in reversed(callees_first(model)):  # Callers first, so that attributes are known on the way.
        if can_inline(model, model.functions[identifier], calls_of[identifier]):
            inline(model, identifier, calls_of)
