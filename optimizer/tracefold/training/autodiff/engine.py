"""Reverse-mode differentiation: walk the nodes backward and apply each one's rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from tracefold.ir.graph import Node, Value
from tracefold.training.autodiff import flow
from tracefold.training.autodiff.builder import NODE_RULES, RULES, GradientBuilder, NoGradientError, blaming
from tracefold.training.autodiff.singular import is_singular


def backpropagate(
    b: GradientBuilder,
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Value, Value]],
    sources: Collection[Value],
    label: Callable[[Node], str] = lambda node: "",
    unbounded_seeds: bool = False,
) -> dict[Value, Value]:
    """Return the gradients of those `sources` that have one, given the gradients of some values in `seeds`."""
    varying = flow.varying_values(b.shapes, nodes, sources)
    parts: dict[Value, list[Value]] = {}
    for value, seed in seeds:
        parts.setdefault(value, []).append(seed)
    unbounded = set(parts) if unbounded_seeds else set()  # values whose gradient may be infinite or NaN
    b.varying = varying
    for node in flow.backward_order(nodes, varying, parts):
        first = len(b.nodes)
        incoming = [b.total(parts.pop(value)) if value in parts else None for value in node.outputs]
        if not any(incoming):
            continue
        b.unbounded = not unbounded.isdisjoint(node.outputs)
        with blaming(node):
            for value, part in _differentiate(b, node, incoming, varying):
                parts.setdefault(value, []).append(part)
        if b.unbounded or is_singular(b.shapes, node):
            unbounded.update(flow.data_inputs(node))
        if name := label(node):
            for index, added in enumerate(b.nodes[first:]):
                added.name = f"grad/{name}/{index}"
    b.unbounded = False
    return {value: b.total(parts[value]) for value in sources if value in parts}


def _differentiate(
    b: GradientBuilder, node: Node, incoming: Sequence[Value | None], varying: Collection[Value]
) -> list[tuple[Value, Value]]:
    op = b.shapes.op(node)
    if op is None or (op.type not in RULES and op.type not in NODE_RULES):
        raise NoGradientError("tracefold has no rule for that op")
    operands = [value for value in dict.fromkeys(flow.data_inputs(node)) if value in varying]
    if op.type in NODE_RULES:
        return list(NODE_RULES[op.type](op, b, incoming, operands))
    rule, covered = RULES[op.type]
    if incoming[0] is None or any(incoming[1:]):
        raise NoGradientError("only its first output has one")
    results = []
    for index, value in enumerate(node.inputs):
        if value is not None and value in operands and not (op.type == "CastLike" and index):
            if index not in covered:
                raise NoGradientError(f"input {index} of that op has none")
            if (part := rule(op, b, incoming[0], index)) is not None:
                results.append((value, part))
    return results
