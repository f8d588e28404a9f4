"""Chooses the nodes that compute in float16."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import MOST_VALUES
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_SMALLEST, _LARGEST = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)
_HEADROOM = 4  # for the values of other inputs than those that were measured
OVERFLOWS, VANISHES = "overflows", "vanishes"
# These take float32 settings beside their data.
ONLY_FIRST_INPUT = traits.names("Resize Upsample Dropout")
_NEVER = traits.QUANTIZATION | traits.names("Cast CastLike CumSum OneHot Range Sin Cos Tan NonMaxSuppression STFT DFT")
# What these give is of ordinary size, whatever they are given.
_BOUNDED = traits.NORMALIZATIONS | traits.names("Softmax Sigmoid Tanh Exp Erf Sign Attention")
_AFTER_EPSILON = traits.VIEWS | traits.names("Sqrt Reciprocal Expand Pow Log")


def largest_magnitude(weight: Weight) -> float:
    """Return the largest finite magnitude in a float32 weight. Infinities do not count, as float16 has them too."""
    largest = 0.0
    for chunk in spans.chunks(weight.raw()):
        magnitudes = np.abs(np.frombuffer(chunk, np.float32))
        largest = max(largest, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
    return largest


def fault_of(magnitude: float, headroom: float = 1) -> str | None:
    """Return OVERFLOWS or VANISHES if a magnitude is outside float16's normal range, narrowed by `headroom`."""
    if magnitude * headroom > _LARGEST:
        return OVERFLOWS
    return VANISHES if 0 < magnitude < _SMALLEST * headroom else None


class Choice:
    """The nodes that can compute in float16, and why others cannot.

    `measured` has the largest magnitude of each value that was run.
    """

    def __init__(self, shapes: ShapeAnalysis, measured: Mapping[Value, float]) -> None:
        self.halved: set[Node] = set()
        self.kept: dict[Node, str] = {}  # those that could be halved but for their values, with the reason
        self.faults: dict[Value, str] = {}  # the values that float16 cannot hold
        self._shapes, graph = shapes, shapes.model.graph
        self._from_data = {value for value in graph.inputs if self._is_float(value)}
        for value in graph.initializers.values():
            self._judge_constant(value)
        self.faults |= {value: fault for value, size in measured.items() if (fault := fault_of(size, _HEADROOM))}
        for node in graph:
            self._judge(node, is_measured=bool(measured))

    def _is_float(self, value: Value) -> bool:
        return self._shapes[value].dtype == DataType.FLOAT

    def _judge_constant(self, value: Value) -> None:
        if value.weight is None or not self._is_float(value):
            return
        if fault := fault_of(largest_magnitude(value.weight)):
            self.faults[value] = fault

    def _judge(self, node: Node, is_measured: bool) -> None:
        """Decide whether a node is converted. Floats computed from sizes, positions and masks alone stay exact."""
        operands = reads(node)
        faults = [self.faults[value] for value in operands if value in self.faults]
        if OVERFLOWS in faults and not is_measured and node.op_type not in _BOUNDED:
            self.faults |= dict.fromkeys(filter(self._is_float, node.outputs), OVERFLOWS)
        elif VANISHES in faults and self._passes_epsilon_on(node):
            self.faults |= dict.fromkeys(filter(self._is_float, node.outputs), VANISHES)
        faults += [self.faults[value] for value in node.outputs if value in self.faults]
        if self._from_data.isdisjoint(operands) and not self._reads_a_weight(node):
            return
        self._from_data.update(filter(self._is_float, node.outputs))
        if not self._has_float16_form(node):
            return
        if faults:
            self.kept[node] = faults[0]
        else:
            self.halved.add(node)

    def _passes_epsilon_on(self, node: Node) -> bool:
        """Return whether a node's result holds an epsilon. Such a divisor must stay float32 until it has divided."""
        if node.op_type in ("Add", "Max", "Clip"):
            return any(value in self.faults and self._shapes[value].nbytes == 4 for value in reads(node))
        return node.op_type in _AFTER_EPSILON

    def _reads_a_weight(self, node: Node) -> bool:
        """Return whether a node may bring in floats without a float input, as a lookup in an embedding does."""
        weights = [value.weight for value in reads(node) if value.weight and self._is_float(value)]
        has_table = node.op_type == "Gather" or any(weight.size > MOST_VALUES for weight in weights)
        return (bool(weights) and has_table) or node.op_type in traits.QUANTIZATION or bool(node.domain)

    def _has_float16_form(self, node: Node) -> bool:
        signature = self._shapes.semantics.signature(node)
        if signature is None or node.domain or node.subgraphs or node.op_type in _NEVER:
            return False
        values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        if any(not self._shapes[value].dtype or value in self._shapes.model.pinned for value in values):
            return False
        inputs = node.inputs[:1] if node.op_type in ONLY_FIRST_INPUT else node.inputs
        for index, value in enumerate(inputs):
            if value is not None and self._is_float(value) and not signature.accepts(index, DataType.FLOAT16):
                return False
        tied = map(signature.output_type, range(len(node.outputs)))
        floats = [kind for kind, value in zip(tied, node.outputs, strict=True) if value.name and self._is_float(value)]
        return node.op_type == "RMSNormalization" or all(type(kind) is int for kind in floats)
