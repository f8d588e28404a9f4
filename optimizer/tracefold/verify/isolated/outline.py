"""Splits a model and its changed nodes into what is really computed, and regions that run on made-up values."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tracefold.ir import traits
from tracefold.ir.attributes import attribute_key
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.order import ancestors
from tracefold.limits import KIB, MIB
from tracefold.shapes.facts import FLOATS
from tracefold.verify.diff import Diff, Pair, are_alike
from tracefold.verify.isolated import UnprovedError

# The ops that may be left unrun. Their shapes follow from shapes, and none singles out one value of a float.
_SKIPPABLE = traits.MOVES_DATA | traits.FLOAT_PRODUCTS | traits.NORMALIZATIONS | traits.POOLS
_SKIPPABLE |= traits.names(
    "Abs Add Attention Cast CastLike Clip DepthToSpace Div Elu Erf Gelu GlobalAveragePool GlobalMaxPool HardSigmoid "
    "HardSwish IsNaN LeakyRelu LogSoftmax Max Min Mish Mul Neg Pad Pow PRelu Reciprocal ReduceL2 ReduceMax ReduceMean "
    "ReduceSum Relu Resize RotaryEmbedding Sigmoid Softmax Softplus SpaceToDepth Sqrt Sub Sum Swish Tanh Where"
)
_BEFORE_SOFTMAX = traits.KEEPS_ELEMENTS | {"Add", "Cast", "CastLike", "Where"}
_MOST_NODES = 64  # of the original in one region
_ORIGINAL, _RESULT, _BOTH = 1, 2, 3  # the sides of a pair that read a value


class Step(NamedTuple):
    """A node, with each input replaced by the first value that is identical to it."""

    node: Node
    inputs: tuple[Value | None, ...]
    kind: Hashable  # equal for nodes that compute the same function
    is_changed: bool
    is_skipped: bool


class Region(NamedTuple):
    """The nodes that compute both values of a pair from a common border."""

    pair: Pair
    steps: list[Step]
    border: list[Value]
    structure: Hashable  # equal for regions that compute the same functions of their borders
    ops: frozenset[str]  # of the steps that read more than weights


class Outline:
    """The steps of the original and then of the changed nodes, and a region for each pair.

    Layers with weights are *skipped*, and so is all that reads their values. The rest, such as sizes, positions and
    masks, is cheap. It is really computed, so that a region gets these values as they are in the model.
    """

    def __init__(self, original: Model, result: Model, diff: Diff) -> None:
        self.original, self.result, self._diff = original, result, diff
        self.steps: dict[Node, Step] = {}
        self._skipped: set[Value] = set()
        for node in original.graph:
            if any(diff.first_of(value) is value for value in node.outputs):
                self._add(node, original)
        for node in diff.changed:
            self._add(node, result)
        self._places = {node: place for place, node in enumerate(self.steps)}
        self.outputs = {value.name: diff.first_of(value) for value in original.graph.outputs}
        self.scores = self._scores()
        self.pairs = [Pair(diff.first_of(old) or old, new) for old, new in diff.pairs]
        self.regions = [self._region(pair) for pair in self.pairs if any(map(self.is_skipped, pair))]

    def is_skipped(self, value: Value | None) -> bool:
        if value is None or value.weight is None:
            return value in self._skipped
        return value.weight.nbytes >= (64 * KIB if value.weight.dtype in FLOATS else 4 * MIB)

    def only_changes_opset(self, pair: Pair) -> bool:
        """Return whether a pair is one node at two opsets, which moves or casts values that are really computed."""
        old, new = (self.steps.get(value.producer) if value.producer else None for value in pair)
        if old is None or new is None or old.is_skipped or old.node.op_type not in traits.MOVES_DATA | {"Cast"}:
            return False
        return old.inputs == new.inputs and are_alike(old.node, new.node)

    def _add(self, node: Node, model: Model) -> None:
        inputs = tuple(map(self._diff.first_of, node.inputs))
        has_weights = node.op_type in traits.PRODUCTS and any(value and value.weight for value in inputs)
        unread = traits.SHAPE_READS.get(node.op_type, ())
        is_skipped = has_weights or any(self.is_skipped(each) for at, each in enumerate(inputs) if at not in unread)
        if node.domain or node.subgraphs or (is_skipped and node.op_type not in _SKIPPABLE):
            raise UnprovedError(f"it has a {node.op_type} node")
        if is_skipped:
            self._skipped.update(node.outputs)
        kind = model.opset, node.op_type, attribute_key(node), tuple(bool(value.name) for value in node.outputs)
        self.steps[node] = Step(node, inputs, kind, model is self.result, is_skipped)

    def _scores(self) -> set[Value]:
        """Return the values on the way through a Softmax. A mask may make them infinite or NaN, unlike made-up ones."""
        scores: set[Value] = set()
        for node, inputs, *_ in reversed(self.steps.values()):
            if node.op_type in ("IsNaN", "Softmax") or (node.op_type in _BEFORE_SOFTMAX and node.outputs[0] in scores):
                scores.add(node.outputs[0])
                scores.update(value for value in self._made_up(inputs) if _op_of(value) in _BEFORE_SOFTMAX)
        return scores

    def _made_up(self, values: Iterable[Value | None]) -> list[Value]:
        return [value for value in values if value is not None and value in self._skipped]

    def _region(self, pair: Pair) -> Region:
        changed = ancestors([pair.result], lambda node: self.steps[node].is_changed and self.steps[node].is_skipped)
        read = [pair.result, *(value for node in changed for value in node.inputs)]
        is_by_product = pair.result.producer is not None and pair.result is not pair.result.producer.outputs[0]
        own = self._back_to_common_border(pair.original, read, is_by_product)
        steps = [self.steps[node] for node in sorted({*own, *changed}, key=self._places.__getitem__)]
        inner = dict.fromkeys(value for step in steps for value in step.node.outputs)
        needed = dict.fromkeys([*(value for step in steps for value in step.inputs), *pair])
        border = [value for value in needed if value is not None and value not in inner]
        numbers = {value: number for number, value in enumerate([None, *border, *inner])}
        wiring = tuple((step.kind, step.is_changed, *map(numbers.get, step.inputs)) for step in steps)
        ops = frozenset(step.node.op_type for step in steps if not all(v is None or v.weight for v in step.inputs))
        return Region(pair, steps, border, (wiring, *map(numbers.get, pair)), ops)

    def _back_to_common_border(self, expected: Value, read: Sequence[Value | None], is_by_product: bool) -> set[Node]:
        """Return the original's nodes between a pair and the latest values that both its sides depend on.

        A by-product, such as an Attention's present keys, need not depend on all that its node reads. What only the
        result reads is then made up as it is.
        """
        borders = (_BOTH, _RESULT) if is_by_product else (_BOTH,)
        sides: dict[Value, int] = {}
        waiting: list[tuple[int, int, Value]] = []  # the latest first, so that all its readers have been seen

        def reach(values: Iterable[Value | None], side: int) -> None:
            for value in self._made_up(values):
                assert value.producer is not None
                if value not in sides and not self.steps[value.producer].is_changed:
                    heapq.heappush(waiting, (-self._places[value.producer], len(sides), value))
                sides[value] = sides.get(value, 0) | side

        reach([expected], _ORIGINAL)
        reach(read, _RESULT)
        nodes: set[Node] = set()
        while waiting:
            *_, value = heapq.heappop(waiting)
            if value.producer is not None and (sides[value] not in borders or value in self.scores):
                nodes.add(value.producer)
                reach(self.steps[value.producer].inputs, sides[value])
            if len(nodes) > _MOST_NODES:
                raise UnprovedError(f"the change to {expected.name!r} has no narrow border")
        return nodes


def _op_of(value: Value) -> str:
    return value.producer.op_type if value.producer else ""
