"""The folding pass: every root graph goes through the worklist, and small functions are inlined."""

from __future__ import annotations

import onnx_ir as ir

from tracefold.graph import functions
from tracefold.graph.numbering import Numbering
from tracefold.graph.shapes.fallback import read_type
from tracefold.graph.shapes.infer import MOST_ROUNDS, Shapes
from tracefold.limits import INLINED_NODES
from tracefold.passes.driver import Driver
from tracefold.passes.ledger import SLACK, Ledger, attribute_bytes, graph_bytes, node_bytes, respelling_bytes
from tracefold.passes.workspace import Settings, Tally, Workspace
from tracefold.storage.model import Model, all_nodes


def fold(model: Model, settings: Settings, numbering: Numbering | None = None) -> tuple[Tally, Shapes]:
    """Fold a model in place. Return what was done, and the facts of the main graph."""
    ledger, tally = Ledger(model, settings.max_growth), Tally()
    _inline_cheap_functions(model, settings, ledger, tally)
    while True:
        for root in reversed(model.roots()):
            work = Workspace(model, root, settings, ledger, tally, numbering)
            _fold_root(work)
        if not _inline_cheap_functions(model, settings, ledger, tally):
            break
    _forget_stale_shapes(work.shapes)
    tally.left = {node: reason for node, reason in tally.left.items() if node.graph is not None}
    tally.hits = +tally.hits
    return tally, work.shapes


def _fold_root(work: Workspace) -> None:
    """Fold, and go back to the nodes near any sizes that the folded graph shows to be equal."""
    driver = Driver(work)
    driver.run()
    for _ in range(MOST_ROUNDS):
        changed = work.shapes.learn_equalities()
        if not changed:
            break
        for value in changed:
            work.push_readers(value)
            if (producer := value.producer()) is not None:
                work.push(producer)
        driver.run()


def _inline_cheap_functions(model: Model, settings: Settings, ledger: Ledger, tally: Tally) -> bool:
    if "inline_function" in settings.skip_rules:
        return False
    changed = False
    calls_of = functions.calls_by_function(model)
    for identifier in reversed(functions.callees_first(model)):
        function, calls = model.functions[identifier], calls_of[identifier]
        if function.name in settings.skip_ops or (not calls and model.header.training_info):
            continue
        growth = _inlining_growth(model, function, list(calls))
        if (settings.pool or growth <= SLACK) and ledger.affords(growth) and _fits(model, function, calls):
            functions.inline(model, identifier, calls_of)
            ledger.growth += growth
            tally.hits["inline_function"] += len(calls)
            changed = True
    return changed


def _fits(model: Model, function: ir.Function, calls: functions.Calls) -> bool:
    return len(calls) * len(function) <= INLINED_NODES and functions.can_inline(model, function, calls)


def _inlining_growth(model: Model, function: ir.Function, calls: list[ir.Node]) -> int:
    """Each copy of the body repeats its notes, spells out its call's names, and takes suffixes on its own."""
    nodes = list(all_nodes(function))
    protos = [model.node_protos[node] for node in nodes if node in model.node_protos]
    notes = sum(len(p.doc_string) + sum(entry.ByteSize() + 2 for entry in p.metadata_props) for p in protos)
    body = graph_bytes(function.graph) + notes
    suffixes = 4 * sum(len(node.inputs) + len(node.outputs) for node in nodes) if len(calls) > 1 else 0
    referred = [a.ref_attr_name for node in nodes for a in node.attributes.values() if a.ref_attr_name]
    growth = -body
    for call in calls:
        pairs = [*zip(function.inputs, call.inputs, strict=False), *zip(function.outputs, call.outputs, strict=False)]
        names = sum(respelling_bytes(formal, given) for formal, given in pairs)
        given = {**function.attributes, **call.attributes}
        attributes = sum(attribute_bytes(given[name]) for name in referred if name in given)
        growth += body + suffixes + names + attributes - node_bytes(call)
    return growth


def _forget_stale_shapes(shapes: Shapes) -> None:
    """Drop the declared sizes of inner values where they do not follow from the inputs."""
    model = shapes.model
    for value, info in list(model.declared.items()):
        inferred = shapes[value].shape
        if inferred is None or value.is_graph_input() or value.is_graph_output():
            continue
        declared = read_type(info.type).shape
        if declared is not None and (
            len(declared) != len(inferred)
            or any(isinstance(size, int) and size != actual for size, actual in zip(declared, inferred, strict=True))
        ):
            model.declared[value] = copy = type(info)()
            copy.CopyFrom(info)
            copy.type.tensor_type.ClearField("shape")
