"""Reverse-mode differentiation: walk the nodes backward and apply each one's rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from tracefold.autodiff import flow
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError, attributed_to
from tracefold.autodiff.registry import NODE_RULES, RULES, has_rule, rule_name
from tracefold.autodiff.singularities import is_singular
from tracefold.ir.graph import Node, Value


def backpropagate(
    b: GradientBuilder,
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Value, Value]],
    sources: Collection[Value],
    label: Callable[[Node], str] | None = None,
    seeds_may_be_infinite: bool = False,
) -> dict[Value, Value]:
    """Return the gradients of those `sources` that have one, given the gradients of some values in `seeds`.

    With `label`, the new nodes are named after the forward node that they differentiate.
    """
    varying = flow.varying_values(b.shapes, nodes, sources)
    terms: dict[Value, list[Value]] = {}  # A value's gradient is a sum, with a term from each of its readers.
    for value, seed in seeds:
        terms.setdefault(value, []).append(seed)
    maybe_infinite: set[Value] = set()  # values whose gradient may be infinite or NaN
    if seeds_may_be_infinite:
        maybe_infinite.update(terms)
    b.varying = varying
    for node in flow.backward_order(nodes, varying, terms):
        first_new = len(b.nodes)
        incoming = [b.add_all(terms.pop(value)) if value in terms else None for value in node.outputs]
        if not any(incoming):
            continue
        b.may_be_infinite = not maybe_infinite.isdisjoint(node.outputs)
        with attributed_to(node):
            for value, term in _differentiate(b, node, incoming, varying):
                terms.setdefault(value, []).append(term)
        if b.may_be_infinite or is_singular(b.shapes, node):
            maybe_infinite.update(flow.data_inputs(node))
        if label is not None:
            prefix = f"grad/{label(node)}"
            for index, new in enumerate(b.nodes[first_new:]):
                new.name = f"{prefix}/{index}"
    b.may_be_infinite = False
    return {value: b.add_all(terms[value]) for value in sources if value in terms}


def _differentiate(
    b: GradientBuilder, node: Node, incoming: Sequence[Value | None], varying: Collection[Value]
) -> list[tuple[Value, Value]]:
    """Return the node's varying inputs, each with a term of its gradient."""
    op, name = b.shapes.op(node) or b.shapes.contrib_op(node), rule_name(node)
    if op is None or not has_rule(name):
        raise NoGradientError("tracefold has no rule for that op")
    operands = [value for value in dict.fromkeys(flow.data_inputs(node)) if value in varying]
    if name in NODE_RULES:
        return list(NODE_RULES[name](op, b, incoming, operands))
    rule, covered = RULES[name]
    if incoming[0] is None or any(incoming[1:]):
        raise NoGradientError("only its first output has one")
    results = []
    for index, value in enumerate(node.inputs):
        if value is None or value not in operands:
            continue
        if op.type == "CastLike" and index == 1:  # Only its type is read.
            continue
        if index not in covered:
            raise NoGradientError(f"input {index} of that op has none")
        term = rule(op, b, incoming[0], index)
        if term is not None:
            results.append((value, term))
    return results
