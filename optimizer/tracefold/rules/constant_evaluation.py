"""Computes chains of constant nodes: with numpy where that is sure to give the same bits, or else with onnxruntime."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.workspace import Workspace
from tracefold.rules.constant_chains import Chain
from tracefold.runtime.evaluate import evaluate
from tracefold.runtime.sandbox import RunError
from tracefold.shapes import arguments, kernels
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

KEEP_THEIR_BYTES = traits.KEEPS_ORDER
_MOST_CRASHES = 16  # After so many, onnxruntime is not asked again.
_CRASHES_FOR_A_LIMIT = 8  # Running out of time or memory takes long, so it counts as this many.


def compute_with_numpy(work: Workspace, chain: Chain) -> dict[Value, Weight] | None:
    """Return a chain's results, or None if it takes onnxruntime."""
    if any(node.op_type not in kernels.KERNELS for node in chain.nodes):
        return None
    arrays: dict[Value, Array] = {}
    try:
        for node in chain.nodes:
            op = known(work.shapes.op(node))
            if len(chain.nodes) == 1:
                weight = _without_reading(op)
                if weight is not None:
                    return {op.out: weight}
            arrays[op.out] = kernels.compute(op, partial(_read_input, op, arrays))
    except UnknownError:
        return None
    return {value: Weight.from_array(arrays[value], work.model.spill) for value in chain.results}


def _without_reading(op: Op) -> Weight | None:
    """Return the result of a view or of a matrix Transpose, which can refer to the data of its input."""
    if op.type in KEEP_THEIR_BYTES:
        return op.weight(0).reshaped(op.dims(op.out))
    if op.type == "Transpose" and arguments.permutation(op) == (1, 0):
        return op.weight(0).transposed()
    return None


def _read_input(op: Op, computed: Mapping[Value, Array], index: int) -> Array:
    if op[index] in computed:
        return computed[op[index]]
    return op.weight(index).numpy()


class RuntimeEvaluator:
    """Computes chains with onnxruntime. `on_failure` is told of each chain that it cannot compute, and why."""

    def __init__(self, work: Workspace, on_failure: Callable[[Chain, str], None]) -> None:
        self.work = work
        self._on_failure = on_failure
        self._crashes = 0

    def compute(self, chains: Sequence[Chain]) -> dict[Value, Weight]:
        """Compute chains in one session. Where that fails, halve them until the one that fails stands alone."""
        if not chains or self._crashes >= _MOST_CRASHES:
            return {}
        try:
            return self._in_one_session(chains)
        except RunError as error:
            self._count_crash(error)
            if len(chains) == 1:
                self._on_failure(chains[0], f"onnxruntime cannot compute it: {error}")
                return {}
        half = len(chains) // 2
        return self.compute(chains[:half]) | self.compute(chains[half:])

    def _in_one_session(self, chains: Sequence[Chain]) -> dict[Value, Weight]:
        work = self.work
        nodes = sorted({node for chain in chains for node in chain.nodes}, key=work.queue.position.__getitem__)
        wanted = list(dict.fromkeys(value for chain in chains for value in chain.results))
        most_bytes = max(chain.size for chain in chains) + SLACK
        weights = {}
        for value, array in evaluate(work.shapes, nodes, wanted, most_bytes).items():
            weight = Weight.from_array(array, work.model.spill)
            if work.shapes[value].dtype in (weight.dtype, DataType.UNDEFINED):
                weights[value] = weight
        return weights

    def _count_crash(self, error: RunError) -> None:
        if error.fatal and error.limit:
            self._crashes += _CRASHES_FOR_A_LIMIT
        elif error.fatal:
            self._crashes += 1
