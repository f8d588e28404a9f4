"""Works out how fast each value grows with a model's inputs, which tells what may overflow on inputs not seen.

A value's degree is its power of the inputs' scale. A product adds degrees, and a normalization gives 0.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.weights.datatypes import DataType

MEASURED = 1.0  # the degree of an input whose range is known. Anything of a higher degree may overflow.
UNKNOWN = 1024.0  # that of any other input. It is so high that no root brings it down to a measured one.
RESCALING = (traits.NORMALIZATIONS - {"BatchNormalization"}) | {"LpNormalization", "MeanVarianceNormalization"}
AVERAGES = traits.REDUCTIONS | traits.names("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool")
_BOUNDED = (
    RESCALING
    | traits.RECURRENT
    | traits.RANDOM
    | traits.names("Acos Asin Atan Cos Erf HardSigmoid Hardmax Log Sigmoid Sign Sin Softmax Softsign Tanh")
    | traits.names("ArgMax ArgMin NonMaxSuppression NonZero Shape Size")
)
_TAKES_INDICES = (traits.MOVES_DATA - {"Concat"}) | traits.names("CastLike GatherElements GatherND Resize TopK")
_LIMITING = traits.names("Clip Div Max Min")  # A huge constant does not make their result huge.


class Growth:
    """The degree of each value, from those of the inputs. What `huge` constants reach has an infinite one."""

    def __init__(self, shapes: ShapeAnalysis, inputs: Mapping[Value, float], huge: Container[Value]) -> None:
        self._shapes, self._huge = shapes, huge
        self.degrees = defaultdict(float, inputs)
        self._visit(shapes.root)

    def _visit(self, graph: Graph) -> None:
        for node in graph:
            if node.subgraphs:
                self._visit_subgraphs(node)
                continue
            for value in node.outputs:
                self.degrees[value] = 0 if self._shapes[value].dtype == DataType.BOOL else self._degree(node)

    def _visit_subgraphs(self, node: Node) -> None:
        for value in node.outputs:
            self.degrees[value] = 0
        for body in node.subgraphs:
            self.degrees.update(dict.fromkeys(body.inputs, UNKNOWN))
            self._visit(body)
            if body.inputs:
                self._settle_inputs(node, body)
                self._visit(body)
            for outer, inner in zip(reversed(node.outputs), reversed(body.outputs), strict=False):
                self.degrees[outer] = max(self.degrees[outer], self.degrees[inner])

    def _settle_inputs(self, node: Node, body: Graph) -> None:
        """Give a loop's inputs the degrees that they start with, unless they can grow from trip to trip."""
        states = len(body.inputs) - attr(node, "num_scan_inputs", 0)
        next_values = [None, *body.outputs] if node.op_type == "Loop" else body.outputs[:states]
        carried = dict(zip(body.inputs, next_values, strict=False))
        for inner, outer in zip(body.inputs, node.inputs, strict=False):
            if (following := carried.get(inner)) is None or self.degrees[following] == 0:
                self.degrees[inner] = self.degrees[outer] if outer else 0

    def _degree(self, node: Node) -> float:
        op, operands = node.op_type, reads(node)
        if op in _BOUNDED or not operands or self._is_clamp(node):
            return 0
        if op == "Attention":  # Its mask only chooses among the values, however large it is.
            query, key, value, _, past_key, past_value = (self._of(node, index) for index in range(6))
            return max(query + max(key, past_key), value, past_value)
        if op in _TAKES_INDICES:
            operands = operands[:1]
        if op not in _LIMITING and any(value in self._huge for value in operands):
            return math.inf
        degrees = [self.degrees[value] for value in operands]
        if not any(degrees) or math.inf in degrees:
            return max(degrees)
        if op in traits.FLOAT_PRODUCTS or op in ("Mul", "Einsum"):
            return max([sum(degrees[:2]), *degrees[2:]])
        if op in ("Div", "Reciprocal") and degrees[-1]:
            return sum(degrees[:-1]) - degrees[-1] if _is_statistic(operands[-1]) else math.inf
        if op == "Pow":
            exponent = self._shapes.constant(operands[1])
            return degrees[0] * float(exponent.numpy().max()) if exponent else math.inf
        powers = {"Sqrt": 0.5, "ReduceSumSquare": 2, "Exp": math.inf, "ReduceProd": math.inf}
        return max(degrees) * powers[op] if op in powers and max(degrees) > 0 else max(degrees)

    def _of(self, node: Node, index: int) -> float:
        """Return the degree of an input that may be left out."""
        value = node.inputs[index] if index < len(node.inputs) else None
        return self.degrees[value] if value else 0

    def _is_clamp(self, node: Node) -> bool:
        """Return whether a node is a Clip between two constants of ordinary size, such as ReLU6."""
        if node.op_type != "Clip":
            return False
        limits = [abs(attr(node, name, math.inf)) for name in ("min", "max")]
        constants = [value for value in reads(node)[1:] if value.weight and value not in self._huge]
        return len(constants) == 2 or max(limits) < 2**14


def _is_statistic(value: Value) -> bool:
    """Return whether a value is a norm or a mean, perhaps with a root and an epsilon. Dividing by one normalizes."""
    while (node := value.producer) is not None and node.op_type not in AVERAGES:
        computed = [operand for operand in reads(node) if operand.weight is None]
        if not computed or node.op_type not in traits.MOVES_DATA | traits.names("Add Cast Clip Div Max Mul Pow Sqrt"):
            return False
        value = computed[0]
    return node is not None
