"""Differentiates a subgraph by running it again, as its inner values are gone once its node has run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.engine import backpropagate
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.singularities import is_singular
from tracefold.ir.graph import Graph, Value
from tracefold.ir.model import all_nodes


def differentiate_copy(
    outer: GradientBuilder,
    inner: GradientBuilder,
    graph: Graph,
    inputs: Sequence[Value],
    seeds: Mapping[int, Value],
    sources: Sequence[Value],
) -> dict[Value, Value]:
    """Build a copy of a subgraph on `inputs`, and backpropagate from `seeds`: its outputs' gradients, by index."""
    for node in all_nodes(graph):
        if outer.shapes.semantics.is_random(node):
            raise NoGradientError("it is random, and would give other values when the subgraph runs again", node)
    inner.passes_quantizers = outer.passes_quantizers
    outputs = inner.copy_of(graph, inputs)
    # In a loop, one step's gradient is the next one's seed, so a singular node can make any seed infinite.
    may_be_infinite = outer.may_be_infinite or any(is_singular(inner.shapes, node) for node in graph)
    seeded = [(outputs[index], seed) for index, seed in seeds.items()]
    return backpropagate(inner, list(inner.nodes), seeded, sources, seeds_may_be_infinite=may_be_infinite)
