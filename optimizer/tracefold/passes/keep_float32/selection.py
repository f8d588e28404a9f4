"""Finds the nodes and weights that --keep-float32 names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.query import matches, require_matches
from tracefold.program.program import Program
from tracefold.training.parameters.names import WeightNames, modules_of


class Selection(NamedTuple):
    """Nodes of a program, and the constants that they read."""

    nodes: set[Node]
    weights: set[Value]


def named_float32(program: Program, patterns: Sequence[str]) -> Selection:
    """Return the nodes and weights that some patterns name. A pattern that matches nothing is an error.

    Names are also looked up in the model as it was before folding, which is the one that the user knows.
    """
    if not patterns:
        return Selection(set(), set())
    names = _names_by_node(program.model)
    earlier = _names_by_node(program.variants[0].snapshot.decode()) if program.variants else {}
    known = [name for each in (*names.values(), *earlier.values()) for name in each]
    require_matches("--keep-float32", patterns, known, "op type, node, value, weight or module", program.model.label)

    def named(table: dict[Node, list[str]]) -> list[Node]:
        return [node for node, spellings in table.items() if any(matches(name, patterns) for name in spellings)]

    producers = {value.name: node for node in names for value in node.outputs if value.name}
    nodes = set(all_nodes([*named(names), *_successors_after_folding(named(earlier), producers)]))
    return Selection(nodes, {value for node in nodes for value in node.inputs if value and value.weight})


def _names_by_node(model: Model) -> dict[Node, list[str]]:
    """Return each node's op type and name, and the names of its results, its weights and the modules it is in."""
    modules = modules_of(node for root in model.roots() for node in all_nodes(root))
    weights = {node: [value for value in node.inputs if value and value.weight] for node in modules}
    spellings = WeightNames(weight for each in weights.values() for weight in each)
    names = {}
    for node, module in modules.items():
        paths = [module]
        for weight in weights[node]:
            paths += [weight.name, *(spellings.of(weight, weight.name) if weight.use_count == 1 else ())]
        parents = [parent for path in paths for parent in accumulate(path.split("."), "{}.{}".format)]
        names[node] = list(filter(None, [node.op_type, node.name, *(value.name for value in node.outputs), *parents]))
    return names


def _successors_after_folding(nodes: list[Node], producers: dict[str, Node]) -> Iterator[Node]:
    """Yield the nodes that now do the work of some earlier ones: those that give the first results still there."""
    seen = set(nodes)
    for node in nodes:
        survivors = [producers[value.name] for value in node.outputs if value.name in producers]
        yield from survivors
        if not survivors:
            nodes += [reader for reader in node.successors() if reader not in seen]
            seen.update(node.successors())
