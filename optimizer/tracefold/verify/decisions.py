"""Judges a model of lower precision as its users do: by its probabilities, and by the scores behind its decisions.

Rounding may break a near tie in an ArgMax the other way, and change all that follows. So the scores are compared,
and the result then decides on the original's scores, which leaves the rest comparable.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracefold.ir import traits
from tracefold.ir.attributes import make_attribute
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.runtime.feeds import Feed
from tracefold.runtime.tolerance import Meaning
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS, MOST_VALUES
from tracefold.weights.datatypes import DataType

_DECISIONS: dict[str, Meaning] = {
    **dict.fromkeys(traits.names("ArgMax ArgMin Hardmax TopK"), "ranked"),
    **dict.fromkeys(traits.names("Ceil Floor Round"), "rounded"),
    **dict.fromkeys(traits.COMPARISONS | {"NonMaxSuppression", "NonZero", "Sign"}, "plain"),
}
PROBABILITIES = traits.names("Sigmoid Softmax")
_KEEPS_PROBABILITIES = traits.MOVES_DATA | traits.names("Cast GatherElements GatherND MaxPool ReduceMax ReduceMean")


def decision_kind(shapes: ShapeAnalysis, node: Node) -> Meaning | None:
    """Return what a node's float inputs mean if its result jumps when they change, and otherwise None."""
    if node.op_type == "Cast" and shapes[node.outputs[0]].dtype not in FLOATS:
        return "rounded"
    return _DECISIONS.get(node.op_type)


class _Score(NamedTuple):
    """A float input of a decision."""

    decision: str  # the name of the node's first output
    position: int
    dtype: DataType  # in which the result's node is given it


class Decisions:
    """The inner values of two models that are compared beside their outputs, and what each compared value means."""

    def __init__(self, original: ShapeAnalysis, result: ShapeAnalysis) -> None:
        self.meanings: dict[str, Meaning] = {}  # by the name of an output, old or new
        self._scores: dict[str, _Score] = {}
        self._probabilities: dict[str, str] = {}  # the names of those that are only a part of an output
        counterparts, inexact = _producers(result.model), _inexact_values(original)
        for node in original.root:
            counterpart = counterparts.get(node.outputs[0].name)
            if (
                (kind := decision_kind(original, node))
                and counterpart is not None
                and counterpart.op_type == node.op_type
            ):
                for index, (ours, theirs) in enumerate(zip(node.inputs, counterpart.inputs, strict=False)):
                    if ours in inexact and ours and theirs and original[ours].dtype == DataType.FLOAT:
                        label = f"input {index} of the {node.op_type} for {node.outputs[0].name}"
                        dtype = DataType.FLOAT if node.op_type in ("ArgMax", "ArgMin") else result[theirs].dtype
                        self._scores[label] = _Score(node.outputs[0].name, index, dtype or DataType.FLOAT)
                        self.meanings[label] = "probability" if kind != "rounded" and _is_probability(ours) else kind
        for output in original.root.outputs:
            if _is_probability(output):
                self.meanings[output.name] = "probability"
            elif original[output].dtype not in FLOATS and _follows_inner_decision(original, output):
                self.meanings[output.name] = "labels"
            else:
                parts = [
                    value.name for value in _sources(output) if _is_probability(value) and value.name in counterparts
                ]
                self._probabilities |= {f"{name} in {output.name}": name for name in parts}
        self.meanings |= dict.fromkeys(self._probabilities, "probability")

    @property
    def has_inner_values(self) -> bool:
        return bool(self._scores or self._probabilities)

    def expose(self, model: Model) -> None:
        """Make outputs of the inner values."""
        nodes = _producers(model)
        values = {label: nodes[score.decision].inputs[score.position] for label, score in self._scores.items()}
        for label, name in self._probabilities.items():
            values[label] = next(value for value in nodes[name].outputs if value.name == name)
        for label, value in values.items():
            output = model.declare(Value(label), DataType.FLOAT, None)
            model.graph.extend([Node("Cast", [value], [output], [make_attribute("to", DataType.FLOAT)])])
            model.graph.add_output(output)

    def impose(self, model: Model) -> None:
        """Expose the result's inner values, and make its decisions read new inputs, which `feed` fills."""
        self.expose(model)
        nodes = _producers(model)
        for label, (decision, index, dtype) in self._scores.items():
            given = model.declare(Value(f"original {label}"), dtype, None)
            model.graph.add_input(given)
            nodes[decision].replace_input(index, given)

    def feed(self, expected: Mapping[str, Any]) -> Feed:
        """Return the result's new inputs, from the original's outputs."""
        return {f"original {label}": expected[label].astype(each.dtype.numpy()) for label, each in self._scores.items()}


def _producers(model: Model) -> dict[str, Node]:
    return {value.name: node for node in model.graph for value in node.outputs if value.name}


def _inexact_values(shapes: ShapeAnalysis) -> set[Value]:
    """Return the floats that come from a layer. The others, such as sizes and ids, have no excuse to differ."""
    values: set[Value] = set()
    for node in all_nodes(shapes.root):
        operands = reads(node)
        has_weight = any(value.weight and value.weight.size > MOST_VALUES for value in operands)
        if has_weight or node.subgraphs or node.op_type in traits.FLOAT_PRODUCTS or not values.isdisjoint(operands):
            values.update(value for value in node.outputs if shapes[value].dtype in FLOATS)
    return values


def _sources(value: Value) -> list[Value]:
    """Return the values whose elements are moved into one, also through the branches of an If."""
    sources, pending = [], [value]
    for each in pending:
        node = each.producer
        if node is not None and node.op_type == "If":
            moved = [graph.outputs[node.outputs.index(each)] for graph in node.subgraphs]
        elif node is not None and node.op_type in _KEEPS_PROBABILITIES:
            moved = reads(node)[: None if node.op_type == "Concat" else 1]
        else:
            moved = []
            sources.append(each)
        pending += [other for other in dict.fromkeys(moved) if other not in pending]
    return sources


def _is_probability(value: Value) -> bool:
    return all(source.producer and source.producer.op_type in PROBABILITIES for source in _sources(value))


def _follows_inner_decision(shapes: ShapeAnalysis, output: Value) -> bool:
    """Return whether an output depends on a ranking inside a subgraph, whose scores cannot be given from outside."""
    inner = (node for owner in ancestors([output]) for graph in owner.subgraphs for node in all_nodes(graph))
    return any(decision_kind(shapes, node) == "ranked" for node in inner)
