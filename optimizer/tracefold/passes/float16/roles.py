"""Tells the floats that layers compute, which bear rounding, from those that must stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes
from tracefold.ir.query import reads
from tracefold.passes.float16.growth import RESCALING
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.verify.decisions import PROBABILITIES, decision_kind
from tracefold.weights.datatypes import DataType

_LAYERS = traits.FLOAT_PRODUCTS | traits.RECURRENT | RESCALING | traits.names("Attention Einsum")
_MIXES_ELEMENTS = traits.names("Concat ScatterElements ScatterND Where")
# Op -> its first input that is a coordinate, an angle or a count. All later ones are too.
_COORDINATES = dict.fromkeys(traits.names("Cos Mod OneHot Range Sin Tan"), 0) | dict.fromkeys(
    traits.names("GridSample MaxRoiPool Resize RoiAlign Upsample"), 1
)
_SINGULAR = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0}  # the input that must not be rounded to 0


class Roles:
    """The nodes that work on features, and those whose results must be exact.

    The `fed` inputs count as weights, and the constants that hold `ids` do not.
    """

    def __init__(self, shapes: ShapeAnalysis, fed: Collection[Value], ids: Collection[Value]) -> None:
        self._shapes, self._fed, self._ids = shapes, fed, ids
        self.layers: set[Node] = set()
        self.features: set[Value] = set()  # what layers give, unmixed with ids, sizes, positions or raw inputs
        self.on_features: list[Node] = []  # the layers, and the nodes that compute with features alone
        self._owners = {graph: node for node in all_nodes(shapes.root) for graph in node.subgraphs}
        # What inputs and layers reach.
        self.data = {value for graph in (shapes.root, *self._owners) for value in graph.inputs if value not in fed}
        for node in all_nodes(shapes.root):
            self._classify(node)

    def floats(self, values: Iterable[Value | None]) -> list[Value]:
        return [value for value in values if value and value.name and self._shapes[value].dtype == DataType.FLOAT]

    def computed(self, node: Node) -> list[Value]:
        """Return a node's float inputs that are no weights."""
        floats = self.floats(node.inputs)
        return [value for value in floats if value in self._ids or (value.weight is None and value not in self._fed)]

    def _classify(self, node: Node) -> None:
        operands = self.computed(node)
        weights = [value for value in self.floats(node.inputs) if value not in operands]
        has_data = not self.data.isdisjoint(operands)
        has_matrix = any(sum(size != 1 for size in self._shapes[value].shape or ()) > 1 for value in weights)
        is_lookup = node.op_type in traits.SELECTS_ELEMENTS and has_matrix
        if is_lookup or ((node.op_type in _LAYERS or node.domain) and (has_data or has_matrix)):
            self.layers.add(node)
        are_features = [value in self.features for value in operands]
        if node in self.layers or (operands and all(are_features)):
            self.on_features.append(node)
            self.features.update(node.outputs)
        elif any(are_features) and node.op_type not in _MIXES_ELEMENTS:
            self.features.update(node.outputs)
        if has_data or node in self.layers or node.subgraphs:
            self.data.update(node.outputs)

    def exact_nodes(self) -> set[Node]:
        """Return the nodes that give indices, coordinates, angles or the scores of a decision."""
        values: list[Value | None] = []
        for node in all_nodes(self._shapes.root):
            if decision_kind(self._shapes, node):
                values += node.inputs
            elif node.op_type in _COORDINATES:
                values += node.inputs[_COORDINATES[node.op_type] :]
        return self.since_last_layers(values)

    def small_valued_nodes(self) -> set[Node]:
        """Return the nodes that give a divisor, the argument of a logarithm, or probabilities for the user."""

        def is_link(node: Node) -> bool:
            return node not in self.layers and len(set(self.computed(node))) == 1

        singular = [node for node in all_nodes(self._shapes.root) if node.op_type in _SINGULAR]
        singular = [node for node in singular if node.inputs[_SINGULAR[node.op_type]] in self.computed(node)]
        chains = self.upstream((node.inputs[_SINGULAR[node.op_type]] for node in singular), is_link)
        last = {node for node in self.upstream(self._shapes.root.outputs, is_link) if node.op_type in PROBABILITIES}
        return {*singular, *filter(is_link, chains), *last}

    def since_last_layers(self, values: Iterable[Value | None]) -> set[Node]:
        """Return the nodes that compute some floats, back to and with the nearest layers."""
        return self.upstream(values, lambda node: node not in self.layers)

    def upstream(self, values: Iterable[Value | None], goes_on: Callable[[Node], bool]) -> set[Node]:
        """Return the nodes that compute some floats, also across subgraphs, up to those where it does not go on."""
        nodes: set[Node] = set()
        pending = self.floats(values)
        for value in pending:
            node = self._owners.get(value.graph) if value.is_graph_input and value.graph else value.producer
            if node is not None and node not in nodes:
                nodes.add(node)
                if goes_on(node):
                    pending += self.floats([*node.inputs, *(each for body in node.subgraphs for each in body.outputs)])
        return nodes


def is_square(node: Node) -> bool:
    return node.op_type in ("Pow", "ReduceSumSquare") or (node.op_type == "Mul" and len(set(reads(node))) == 1)
