"""Folds the nodes that constants alone decide, where the result is worth storing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tracefold.ir import traits
from tracefold.ir.functions import expanded_sizes
from tracefold.ir.graph import Node, OpId, Value
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.limits import INLINED_NODES
from tracefold.rewrite.rule import GraphRule
from tracefold.rewrite.workspace import Workspace
from tracefold.rules.constant_chains import Chain, ChainPlanner, batches
from tracefold.rules.constant_evaluation import KEEP_THEIR_BYTES, RuntimeEvaluator, compute_with_numpy
from tracefold.rules.static_sizes import op_with_known_result, store_result
from tracefold.runtime.sandbox import warm_up
from tracefold.shapes import kernels
from tracefold.weights.weight import Weight


class ConstantFolding(GraphRule):
    """Replace nodes that constants alone decide with their results.

    Most nodes wait until the worklist is empty, so that one onnxruntime session computes many.
    """

    name = "constant_folding"
    on_weights = True

    def __init__(self, work: Workspace) -> None:
        super().__init__(work)
        self._derived = work.build.derived
        self._planner = ChainPlanner(work)
        self._runtime = RuntimeEvaluator(work, self._give_up)
        self._tried: dict[Node, Sequence[Value | None]] = {}  # A node is tried again once its inputs change.

    @cached_property
    def _call_sizes(self) -> dict[OpId, float]:
        return expanded_sizes(self.work.model)

    def start(self) -> None:
        """Start onnxruntime's process if it is likely to be needed, so that it loads while the rules run."""
        decided = {value for value in self.work.new_constants if self.work.shapes.constant(value)}
        decided.update(node.outputs[0] for node in self.work.constant_nodes())
        for node in self.work.queue.position:
            if node.inputs and decided.issuperset(filter(None, node.inputs)):
                needs_runtime = node.op_type not in kernels.KERNELS and node.op_type not in traits.SHAPE_READS
                if needs_runtime and self.work.semantics.is_pure(node):
                    warm_up()
                    return
                decided.update(node.outputs)

    def visit(self, node: Node) -> bool:
        """Fold a node now if that is cheap and plainly worth it; otherwise note whether it could be folded."""
        work = self.work
        op = op_with_known_result(work, node)
        if op is not None and all(map(op.constant_of, op.inputs)) and store_result(work, op, self.name):
            return True
        for value in node.inputs:  # Most nodes end here.
            if value is not None and not self._is_decided(value):
                return False
        if not self._can_be_computed(node):
            return False
        if self._fold_with_numpy(node):
            return True
        if node not in self._derived:
            self._derived[node] = None
            for value in node.outputs:
                work.queue.push_readers(value)
        return False

    def _is_decided(self, value: Value) -> bool:
        return value.producer in self._derived or self.work.shapes.constant(value) is not None

    def _can_be_computed(self, node: Node) -> bool:
        if node.op_type == "Constant" or not self.work.semantics.is_pure(node):
            return False
        if not all(map(self._is_decided, reads(node))):
            return False
        return node.op_id not in self.work.model.functions or self._call_sizes[node.op_id] <= INLINED_NODES

    def _fold_with_numpy(self, node: Node) -> bool:
        """Fold one node whose inputs are all stored. Return whether that was done."""
        shapes = self.work.shapes
        op = shapes.op(node)
        if op is None or op.type not in kernels.KERNELS or not all(map(shapes.constant, op.inputs)):
            return False
        size = shapes[op.out].nbytes
        if op.type in KEEP_THEIR_BYTES:
            size = op.weight(0).stored_bytes
        if size is None:
            return False
        chain = Chain([op.out], [node], size)
        if self._planner.refusal(chain) is not None:
            return False
        weights = compute_with_numpy(self.work, chain)
        return weights is not None and self._store(weights)

    def settle(self) -> bool:
        """Fold what has waited. Results that cannot be sized beforehand come last, under a limit."""
        nodes = [node for node in self._derived if self._tried.get(node) != node.inputs]
        nodes.sort(key=self.work.queue.position.__getitem__)
        if self._fold(list(self._planner.sized_chains(nodes))):
            return True
        return self._fold(self._unsized_chains(nodes))

    def _unsized_chains(self, nodes: list[Node]) -> list[Chain]:
        chains = []
        for node in filter(self._planner.has_unsized_tensors, nodes):
            self._tried[node] = node.inputs
            chain = self._planner.unsized_chain(node)
            if chain is not None:
                chains.append(chain)
        return chains

    def _fold(self, chains: list[Chain]) -> bool:
        """Return whether any of the chains was stored."""
        before = self.work.record.count
        for batch in batches(chains):
            # Everything is computed first, as storing one result changes the nodes of the others.
            for chain, weights in self._compute(batch):
                self._store_chain(chain, weights)
        return self.work.record.count > before

    def _compute(self, batch: Sequence[Chain]) -> list[tuple[Chain, dict[Value, Weight]]]:
        """Return each chain with those of its results that could be computed."""
        chains = [chain for chain in map(self._remainder, batch) if chain.results]
        by_numpy = [(chain, compute_with_numpy(self.work, chain)) for chain in chains]
        by_runtime = self._runtime.compute([chain for chain, weights in by_numpy if weights is None])
        computed = []
        for chain, weights in by_numpy:
            if weights is None:
                weights = {value: by_runtime[value] for value in chain.results if value in by_runtime}
            computed.append((chain, weights))
        return computed

    def _remainder(self, chain: Chain) -> Chain:
        """Return what earlier batches have left of a chain."""
        results = [value for value in chain.results if value.producer in self._derived and value.use_count]
        return Chain(results, ancestors(results, self._derived.__contains__), chain.size)

    def _store_chain(self, chain: Chain, weights: dict[Value, Weight]) -> None:
        if len(weights) < len(chain.results):
            self._give_up(chain, "its result is too large to store, or is no tensor", keep_reason=True)
            return
        live = {value: weight for value, weight in weights.items() if value.producer in self._derived}
        if not live:
            return
        size = sum(weight.stored_bytes for weight in live.values())
        reason = self._planner.refusal(Chain(list(live), [], size))
        if reason is not None:
            self._give_up(chain, reason)
        elif not self._store(live):
            self._give_up(chain, self.work.refusal)

    def _give_up(self, chain: Chain, reason: str, keep_reason: bool = False) -> None:
        """Note why a chain stays. With `keep_reason`, one that was noted earlier is not overwritten."""
        not_folded = self.work.record.not_folded
        for node in filter(None, (value.producer for value in chain.results)):
            self._tried[node] = node.inputs
            if not (keep_reason and node in not_folded):
                not_folded[node] = reason

    def _store(self, weights: dict[Value, Weight]) -> bool:
        build = self.work.build
        return self.work.replace(self.name, {value: build.const(weight) for value, weight in weights.items()})
