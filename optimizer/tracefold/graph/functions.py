"""The call graph of a model's functions, and inlining them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from tracefold.graph.clone import Cloner
from tracefold.graph.edit import add_initializer, redirect, remove_node, take_over
from tracefold.graph.query import name_of
from tracefold.graph.schemas import signature
from tracefold.limits import GRAPH_DEPTH, INLINED_NODES
from tracefold.storage.model import FunctionId, Model, all_nodes, subgraphs

Calls = dict[ir.Node, ir.Graph]  # of one function, each with the root graph that it is in


def callees_first(model: Model) -> list[FunctionId]:
    """Order the functions so that each follows those that it calls. Recursion, which is invalid, gives none."""
    callees = {
        identifier: [node.op_identifier() for node in all_nodes(function) if node.op_identifier() in model.functions]
        for identifier, function in model.functions.items()
    }
    try:
        return list(TopologicalSorter(callees).static_order())
    except CycleError:
        return []


def expanded_sizes(model: Model) -> dict[FunctionId, float]:
    """Count the nodes that each function would have if every call were inlined."""
    sizes: dict[FunctionId, float] = dict.fromkeys(model.functions, math.inf)
    for identifier in callees_first(model):
        nodes = all_nodes(model.functions[identifier])
        sizes[identifier] = min(1 + sum(sizes.get(node.op_identifier(), 1) for node in nodes), 1e18)
    return sizes


def expands_too_far(model: Model) -> bool:
    sizes = expanded_sizes(model)
    return bool(sizes) and sum(sizes.get(node.op_identifier(), 0) for node in all_nodes(model.graph)) > INLINED_NODES


def calls_by_function(model: Model) -> dict[FunctionId, Calls]:
    calls_of: dict[FunctionId, Calls] = {identifier: {} for identifier in model.functions}
    for root in model.roots() if calls_of else ():
        _note_calls(root, root, calls_of)
    return calls_of


def _note_calls(nodes: Iterable[ir.Node], root: ir.Graph, calls_of: dict[FunctionId, Calls]) -> None:
    for node in all_nodes(nodes):
        if node.op_identifier() in calls_of:
            calls_of[node.op_identifier()][node] = root


def _forget_calls(nodes: Iterable[ir.Node], calls_of: dict[FunctionId, Calls]) -> None:
    for node in all_nodes(nodes):
        calls_of.get(node.op_identifier(), {}).pop(node, None)


def depth(nodes: Iterable[ir.Node]) -> int:
    return max((1 + depth(graph) for node in nodes for graph in subgraphs(node)), default=0)


def can_inline(model: Model, function: ir.Function, calls: Calls) -> bool:
    """Return whether the body means the same at each call, and fits there."""
    inner = depth(function)
    ops = {(node.op_type, node.domain) for node in all_nodes(function)}
    for root in set(calls.values()):
        if inner and inner + depth(root) > GRAPH_DEPTH:
            return False
        for op_type, domain in ops:
            theirs = function.opset_imports.get(domain, 0)
            ours = (model.opsets if root is model.graph else root.opset_imports).get(domain, theirs)
            a, b = signature(op_type, domain, theirs), signature(op_type, domain, ours)
            if theirs != ours and not (a and b and a.schema.since_version == b.schema.since_version):
                return False
    return not any(_resists(model, call, function) for call in calls)


def _resists(model: Model, call: ir.Node, function: ir.Function) -> bool:
    # An attribute that the caller's own caller may leave out has to fall back on this function's default.
    deferred = any(a.is_ref() and name in function.attributes for name, a in call.attributes.items())
    misfit = len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs)
    return deferred or misfit or not model.pinned.isdisjoint(call.outputs)


def inline(model: Model, identifier: FunctionId, calls_of: dict[FunctionId, Calls]) -> None:
    """Replace every call of a function with its body, drop the function, and bring `calls_of` up to date."""
    function, calls = model.functions.pop(identifier), calls_of.pop(identifier)
    _forget_calls(function, calls_of)
    for call, root in calls.items():
        graph = call.graph
        assert graph is not None
        given = [*call.inputs, *[None] * len(function.inputs)]
        values = dict(zip(function.inputs, given, strict=False))
        nodes, constants = Cloner(model, values, {**function.attributes, **call.attributes}).contents(function.graph)
        for value in constants:
            add_initializer(model, graph, value)
        own = {value for node in nodes for value in node.outputs}
        for formal, old in zip(function.outputs, call.outputs, strict=False):
            new = values[formal]
            if name_of(old) and new is not None:
                if new not in own:
                    nodes.append(ir.Node("", "Identity", [new], outputs=[new := ir.Value(name="passed")], name=""))
                own.discard(new)
                take_over(model, old, new)
                redirect(old, new)
        graph.insert_before(call, nodes)
        _forget_calls([call], calls_of)  # It may have passed graphs, which its body now has copies of.
        remove_node(call)
        _note_calls(nodes, root, calls_of)
        _import_opsets(model, function, root)


def _import_opsets(model: Model, function: ir.Function, root: ir.Graph) -> None:
    for domain, version in function.opset_imports.items():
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
