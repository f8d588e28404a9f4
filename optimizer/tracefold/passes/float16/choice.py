"""Chooses the nodes that compute in float16, and the weights that are stored in it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes, all_values
from tracefold.passes.float16 import Why
from tracefold.passes.float16.growth import MEASURED, RESCALING, Growth
from tracefold.passes.float16.roles import Roles, is_square
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.verify.decisions import decision_kind
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_SMALLEST, _LARGEST = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)
_LARGEST_EXACT_INTEGER = 2048
_HEADROOM = 4  # for the values of other inputs than those that were measured
_LEAST_STORED = 256  # bytes. Halving a smaller weight saves less than its Cast takes.
# These take float32 settings beside their data.
ONLY_FIRST_INPUT = traits.names("Resize Upsample Dropout")
_NEVER = traits.QUANTIZATION | traits.RANDOM | traits.names("Cast CastLike OneHot Range Sin Cos Tan STFT DFT")
# Their results can be far larger than any that was measured.
_SWELLING = (traits.REDUCTIONS - {"ReduceMax", "ReduceMin"}) | traits.names("Cosh CumSum Exp Reciprocal Sinh")
_EXPONENTIAL_INSIDE = traits.names("LogSoftmax Mish Softplus")
_PASSING = traits.MOVES_DATA | traits.names("Add Clip Div Max Mul Neg Sqrt Sub")


class Contents(NamedTuple):
    """What one reading of a float32 weight has shown."""

    peak: float  # its largest magnitude, which may be NaN or infinite
    holds_ids: bool  # whether it holds only integers, some of which float16 would round

    @staticmethod
    def of(weight: Weight) -> Contents:
        peak, is_integral = 0.0, True
        for chunk in spans.chunks(weight.raw()):
            numbers = np.frombuffer(chunk, np.float32)
            peak = float(np.max([peak, numbers.max(initial=0), -numbers.min(initial=0)]))
            is_integral = is_integral and np.array_equal(numbers, np.rint(numbers))
        return Contents(peak, is_integral and weight.size > 1 and peak > _LARGEST_EXACT_INTEGER)


def _misfit(peak: float, headroom: float) -> Why | None:
    """Return why a magnitude is outside float16's normal range, narrowed by `headroom`, if it is."""
    if not peak * headroom <= _LARGEST:
        return "overflows"
    return "vanishes" if 0 < peak < _SMALLEST * headroom else None


def _is_fused_transpose(node: Node) -> bool:
    """Return whether onnxruntime fuses a node into a MatMul. In float16, that can crash a default session on x86."""
    if node.op_type != "Transpose" or all(reader.op_type != "MatMul" for reader in node.successors()):
        return False
    batch_axes = list(attr(node, "perm", ()))[:-2]
    return batch_axes in (list(range(len(batch_axes))), list(range(1, len(batch_axes) + 1)))


class Choice:
    """The nodes that compute in float16, why others do not, and the weights that are stored in float16.

    It starts from what the graph alone shows, given the degree of each input that is no weight (see `growth`).
    """

    def __init__(self, shapes: ShapeAnalysis, inputs: Mapping[Value, float]) -> None:
        self.shapes = shapes
        constants = {value: weight for value in all_values(shapes.root) if (weight := shapes.constant(value))}
        self.contents = {value: Contents.of(each) for value, each in constants.items() if each.dtype == DataType.FLOAT}
        fed = {value for value in shapes.root.inputs if value not in inputs}
        self.roles = Roles(shapes, fed, ids={value for value, each in self.contents.items() if each.holds_ids})
        self.halved = dict.fromkeys(filter(self._has_float16_form, self.roles.on_features))
        self.kept: dict[Node, Why] = {}
        self.stored = set(filter(self._can_be_stored, self.contents))
        for value, (peak, _) in self.contents.items():
            if why := _misfit(peak, 1 if value in self.stored else _HEADROOM):
                self.keep(value.readers(), why)
            elif value.is_graph_output:
                self.keep(value.readers(), "must be exact")
        huge = {value for value, (peak, _) in self.contents.items() if peak * _HEADROOM > _LARGEST}
        self.degrees = Growth(shapes, inputs, huge).degrees
        self._keep_what_may_overflow()
        self._keep_what_must_be_exact()
        self.keep(list(filter(_is_fused_transpose, self.halved)), "does not load")

    def keep(self, nodes: Iterable[Node], why: Why) -> None:
        """Make some nodes compute in float32. Their weights may still be stored in float16."""
        for node in nodes:
            if node in self.halved:
                del self.halved[node]
                self.kept[node] = why

    def keep_with_weights(self, nodes: Collection[Node], why: Why) -> None:
        self.keep(nodes, why)
        weights = self.stored & {value for node in nodes for value in node.inputs}
        self.stored -= weights
        self.keep((reader for value in weights for reader in value.readers()), why)  # They would need a second copy.

    def operands(self, node: Node) -> list[Value]:
        """Return the floats that a node reads and gives, without the constants."""
        return [value for value in self.roles.floats((*node.inputs, *node.outputs)) if value not in self.contents]

    def keep_what_does_not_fit(self, peaks: Mapping[str, float]) -> None:
        """Keep the nodes with a value whose measured magnitude is too large, too small, or missing."""
        for node in list(self.halved):
            for value in self.operands(node):
                peak = peaks.get(value.name)
                if peak is not None and node.op_type in RESCALING and value is node.inputs[0]:
                    peak *= peak  # Some kernels square their input in its own type.
                if why := "never ran" if peak is None else _misfit(peak, _HEADROOM):
                    self.keep([node], why)
        self._drop_islands()

    def _drop_islands(self) -> None:
        """Leave the nodes in float32 that no float16 layer is connected to, as they would only add Casts."""
        reached = [node for node in self.halved if node in self.roles.layers]
        others = self.halved.keys() - reached
        for node in reached:
            values = self.operands(node)
            neighbors = {each for value in values for each in (value.producer, *value.readers()) if each in others}
            others -= neighbors
            reached += filter(None, neighbors)
        self.halved = {node: None for node in self.halved if node not in others}

    def _can_be_stored(self, value: Value) -> bool:
        peak, holds_ids = self.contents[value]
        is_large = value.weight is not None and value.weight.nbytes >= _LEAST_STORED
        return is_large and not (_misfit(peak, 1) or holds_ids or value.is_graph_output)

    def _keep_what_may_overflow(self) -> None:
        swollen: set[Value] = set()  # squares, sums and exponentials, until they meet another value
        for node in all_nodes(self.shapes.root):
            computed = self.roles.computed(node)
            passes_one_on = node.op_type in _PASSING and computed and swollen.issuperset(computed)
            if node.op_type in _SWELLING or is_square(node) or self._sums_any_length(node) or passes_one_on:
                swollen.update(node.outputs)
            at_risk = (value in swollen or abs(self.degrees[value]) > MEASURED for value in self.operands(node))
            if node.op_type in _EXPONENTIAL_INSIDE or any(at_risk):
                self.keep([node], "may overflow")

    def _sums_any_length(self, node: Node) -> bool:
        """Return whether a node is a product along a dynamic axis, and no weighted mean such as attention."""
        operands = self.roles.computed(node)
        if node.op_type not in ("Einsum", "Gemm", "MatMul") or len(operands) < 2:
            return False
        sources = self.roles.upstream(operands, lambda source: source.op_type in ("Cast", "Dropout", "Where"))
        if any(source.op_type == "Softmax" for source in sources):
            return False
        shape = self.shapes[operands[0]].shape
        return node.op_type == "Einsum" or not (shape and isinstance(shape[0 if attr(node, "transA") else -1], int))

    def _keep_what_must_be_exact(self) -> None:
        exact = self.roles.exact_nodes()
        self.keep(exact, "must be exact")
        self.keep_with_weights(exact - self.roles.layers, "must be exact")
        self.keep(self.roles.small_valued_nodes(), "vanishes")
        self.keep_with_weights(self._filter_banks(), "must be exact")

    def _filter_banks(self) -> list[Node]:
        """Return the first layers of a log spectrogram. Rounding their weights would drown its quiet bands."""
        logs = [node for node in all_nodes(self.shapes.root) if node.op_type == "Log"]
        powers = [value for node in logs for value in self.operands(node) if 0 < self.degrees[value] < math.inf]
        nodes = self.roles.upstream(powers, lambda node: self.degrees[node.outputs[0]] > 0)
        squared = self.roles.since_last_layers(node.inputs[0] for node in nodes if is_square(node))
        return [node for node in squared & nodes if self.roles.features.isdisjoint(node.inputs)]

    def _has_float16_form(self, node: Node) -> bool:
        shapes = self.shapes
        signature = shapes.semantics.signature(node)
        if signature is None or node.domain or node.subgraphs or node.op_type in _NEVER or decision_kind(shapes, node):
            return False
        values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        if any(not shapes[value].dtype or value in shapes.model.pinned for value in values):
            return False
        inputs = node.inputs[:1] if node.op_type in ONLY_FIRST_INPUT else node.inputs
        floats = self.roles.floats(values)
        if not all(signature.accepts(index, DataType.FLOAT16) for index, value in enumerate(inputs) if value in floats):
            return False
        tied = [signature.output_type(index) for index, value in enumerate(node.outputs) if value in floats]
        return node.op_type == "RMSNormalization" or all(type(kind) is int for kind in tied)
