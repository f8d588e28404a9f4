"""Folds the nodes that constants alone decide, where the result is worth storing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracefold.ir.functions import expanded_sizes
from tracefold.ir.graph import Graph, Node, OpId, Value
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.limits import FOLD_BYTES, INLINED_NODES, MIB
from tracefold.rewrite.budget import SLACK, released
from tracefold.rewrite.rule import GraphRule
from tracefold.rewrite.workspace import Workspace
from tracefold.rules.static_sizes import op_with_known_result, store_result
from tracefold.runtime.evaluate import evaluate
from tracefold.runtime.sandbox import RunError, warm_up
from tracefold.shapes import families, kernels
from tracefold.shapes.facts import Op, UnknownError, known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_BATCH_BYTES = 16 * MIB
_LONGEST_CHAIN = 64  # when judging single nodes of a group that is too large to fold whole
_PATIENCE = 16  # Evaluation ends after this many crashes of onnxruntime. Running out of time counts as half of them.
_ENTRY_BYTES = 48  # about what an initializer takes beside its data


@dataclass
class Chain:
    """Values to be stored, and the nodes that compute them."""

    results: list[Value]
    nodes: list[Node]
    size: int  # bytes of the results, or the most that they may take


class ConstantFolding(GraphRule):
    """Replace nodes that constants alone decide with their results.

    Most nodes wait until the worklist is empty, so that one onnxruntime session computes many.
    """

    name = "constant_folding"

    def __init__(self, work: Workspace) -> None:
        super().__init__(work)
        self.derived = work.build.derived
        self._failed: dict[Node, Sequence[Value | None]] = {}  # A node is tried again once its inputs change.
        self._patience = _PATIENCE

    @cached_property
    def _call_sizes(self) -> dict[OpId, float]:
        return expanded_sizes(self.work.model)

    def start(self) -> None:
        """Start onnxruntime's process if it is likely to be needed, so that it loads while the rules run."""
        decided = {value for value in self.work.new_constants if self.work.shapes.constant(value)}
        decided.update(node.outputs[0] for node in self.work.constant_nodes())
        for node in self.work.queue.position:
            if node.inputs and decided.issuperset(filter(None, node.inputs)):
                without = node.op_type in kernels.KERNELS or node.op_type in families.SHAPE_READS
                if not without and self.work.semantics.is_pure(node):
                    warm_up()
                    return
                decided.update(node.outputs)

    def visit(self, node: Node) -> bool:
        """Fold a node now if that is cheap and plainly worth it; otherwise note whether it could be folded."""
        work, shapes = self.work, self.work.shapes
        op = op_with_known_result(work, node)
        if op is not None and all(map(op.constant_of, op.inputs)) and store_result(work, op, self.name):
            return True
        for value in node.inputs:
            if value is not None and not self._is_decided(value):
                return False
        if (
            node.op_type == "Constant"
            or not work.semantics.is_pure(node)
            or not all(map(self._is_decided, reads(node)))
        ):
            return False
        if node.op_id in work.model.functions and self._call_sizes[node.op_id] > INLINED_NODES:
            return False
        op = shapes.op(node)
        if op is not None and op.type in kernels.KERNELS and all(map(shapes.constant, op.inputs)):
            if op.type in families.VIEWS or op.type == "Identity":
                size: int | None = op.weight(0).stored_bytes
            else:
                size = shapes[op.out].nbytes
            if size is not None and self._refusal(chain := Chain([op.out], [node], size), 0) is None:
                weights = self._with_numpy(chain)
                if weights is not None and self._store(weights):
                    return True
        if node not in self.derived:
            self.derived[node] = None
            for value in node.outputs:
                work.queue.push_readers(value)
        return False

    def _is_decided(self, value: Value) -> bool:
        return value.producer in self.derived or self.work.shapes.constant(value) is not None

    def settle(self) -> bool:
        """Fold what has waited. Results that cannot be sized beforehand come last, under a limit."""
        nodes = sorted(
            (n for n in self.derived if self._failed.get(n) != n.inputs), key=self.work.queue.position.__getitem__
        )
        hits = len(self.work.record.replacements)
        for chains in (self._sized_chains(nodes), self._unsized_chains(nodes)):
            for batch in self._batches(list(chains)):
                self._fold_batch(batch)
            if len(self.work.record.replacements) > hits:
                return True
        return False

    def _sized_chains(self, nodes: list[Node]) -> Iterator[Chain]:
        """Try each connected group whole, since its members may free a weight only together; then its nodes."""
        planned = 0
        for group in self._groups([node for node in nodes if self._size(node.outputs) is not None]):
            members = set(group)
            results = [v for node in group for v in node.outputs if self._is_read_outside(v, members)]
            whole = self._chain(results)
            if whole is not None and self._refusal(whole, planned) is None:
                planned += self._growth(whole)
                yield whole
                continue
            chosen: set[Node] = set()
            for node in reversed(group):  # The last of a chain may be small where those before it are not.
                if node in chosen:
                    continue
                chain = self._chain([value for value in node.outputs if value.use_count], _LONGEST_CHAIN)
                reason = "its chain is too long" if chain is None else self._refusal(chain, planned)
                if chain is not None and reason is None:
                    planned += self._growth(chain)
                    chosen.update(released(self.work.semantics, chain.results).nodes)
                    yield chain
                else:
                    self.work.record.not_folded[node] = reason or ""

    def _unsized_chains(self, nodes: list[Node]) -> Iterator[Chain]:
        for node in nodes:
            results = [value for value in node.outputs if value.use_count]
            if self._size(results) is None and all(self.work.shapes[value].container is None for value in results):
                self._failed[node] = node.inputs
                chain = self._chain(results, _LONGEST_CHAIN)
                if chain is not None and self._too_large(chain) is None:
                    chain.size = released(self.work.semantics, results).data_bytes + SLACK
                    chain.size = max(chain.size, self.work.settings.max_growth if self.work.settings.pool else 0)
                    yield chain

    def _groups(self, nodes: list[Node]) -> list[list[Node]]:
        """Split nodes into groups that share no large value and no long chain, which each would compute anew."""
        parent = {node: node for node in nodes}

        def root(node: Node) -> Node:
            while parent[node] is not node:
                parent[node] = parent[parent[node]]
                node = parent[node]
            return node

        first: dict[tuple[Value, Graph | None], Node] = {}
        behind: dict[Node | None, int] = {}  # at least as many nodes as compute a node's inputs
        for node in nodes:
            operands = reads(node)
            behind[node] = min(1 + sum(behind.get(value.producer, 0) for value in operands), _LONGEST_CHAIN)
            for value in (*operands, *node.outputs):
                if (self.work.shapes[value].nbytes or 0) > SLACK or behind.get(value.producer) == _LONGEST_CHAIN:
                    parent[root(node)] = root(first.setdefault((value, node.graph), node))
        groups: dict[Node, list[Node]] = {}
        for node in nodes:
            groups.setdefault(root(node), []).append(node)
        return list(groups.values())

    @staticmethod
    def _is_read_outside(value: Value, nodes: set[Node]) -> bool:
        return value.is_graph_output or any(user not in nodes for user, _ in value.uses())

    def _size(self, values: Iterable[Value]) -> int | None:
        sizes = [self.work.shapes[value].nbytes for value in values if value.use_count]
        return None if None in sizes else sum(filter(None, sizes))

    def _chain(self, results: list[Value], longest: int | None = None) -> Chain | None:
        """Return the nodes behind some values. Small values on the way are results of chains of their own."""
        budget = [longest]

        def within(node: Node) -> bool:
            budget[0] = None if budget[0] is None else budget[0] - 1
            return node in self.derived and (budget[0] is None or budget[0] >= 0)

        nodes = ancestors(results, within)
        return None if (budget[0] or 0) < 0 else Chain(results, nodes, self._size(results) or 0)

    def _growth(self, chain: Chain) -> int:
        return chain.size + _ENTRY_BYTES * len(chain.results) - released(self.work.semantics, chain.results).bytes

    def _refusal(self, chain: Chain, planned: int) -> str | None:
        work = self.work
        if chain.size > SLACK and not work.settings.pool:
            frees = released(work.semantics, chain.results).data_bytes
            if chain.size > frees + SLACK:
                return f"it would store {chain.size:,} bytes and free {frees:,}"
        if not work.budget.affords(planned + chain.size + _ENTRY_BYTES * len(chain.results)):
            growth = self._growth(chain) - _ENTRY_BYTES * len(chain.results)
            if growth > 0 and not work.budget.affords(planned + growth):
                return f"its {chain.size:,} bytes would grow the file past the limit of {work.budget.max_growth:,}"
        return self._too_large(chain)

    def _too_large(self, chain: Chain) -> str | None:
        shapes = self.work.shapes
        largest = max((shapes[value].nbytes or 0 for node in chain.nodes for value in node.outputs), default=0)
        if largest <= FOLD_BYTES:
            return None
        stored = sum(w.nbytes for node in chain.nodes for value in reads(node) if (w := shapes.constant(value)))
        if largest <= max(4 * stored, self.work.settings.max_growth if self.work.settings.pool else 0):
            return None
        return f"it computes a tensor of {largest:,} bytes"

    @staticmethod
    def _batches(chains: list[Chain]) -> Iterator[list[Chain]]:
        batch: list[Chain] = []
        size = 0
        for chain in chains:
            if any(node.subgraphs for node in chain.nodes):
                yield [chain]
                continue
            if batch and size + chain.size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(chain)
            size += chain.size
        if batch:
            yield batch

    def _fold_batch(self, batch: Sequence[Chain]) -> None:
        """Compute everything first: storing one result changes the nodes of the others."""
        fresh = [self._refreshed(chain) for chain in batch]
        results = [(chain, self._with_numpy(chain)) for chain in fresh if chain.results]
        computed = self._with_onnxruntime([chain for chain, weights in results if weights is None])
        for chain, weights in results:
            weights = weights or {value: computed[value] for value in chain.results if value in computed}
            if len(weights) < len(chain.results):
                self._give_up(chain, "its result is too large to store, or is no tensor", keep_reason=True)
                continue
            live = {value: weight for value, weight in weights.items() if value.producer in self.derived}
            size = sum(weight.stored_bytes for weight in live.values())
            reason = self._refusal(Chain(list(live), [], size), 0) if live else None
            if live and (reason or not self._store(live)):
                self._give_up(chain, reason or self.work.refusal)

    def _refreshed(self, chain: Chain) -> Chain:
        results = [value for value in chain.results if value.producer in self.derived and value.use_count]
        return Chain(results, ancestors(results, self.derived.__contains__), chain.size)

    def _give_up(self, chain: Chain, reason: str, keep_reason: bool = False) -> None:
        for node in filter(None, (value.producer for value in chain.results)):
            self._failed[node] = node.inputs
            if not (keep_reason and node in self.work.record.not_folded):
                self.work.record.not_folded[node] = reason

    def _with_numpy(self, chain: Chain) -> dict[Value, Weight] | None:
        shapes, arrays = self.work.shapes, dict[Value, Array]()
        if any(node.op_type not in kernels.KERNELS for node in chain.nodes):
            return None
        try:
            for node in chain.nodes:
                op = known(shapes.op(node))
                if len(chain.nodes) == 1 and (op.type in families.VIEWS or op.type == "Identity"):
                    return {op.out: op.weight(0).reshaped(op.dims(op.out))}
                swaps = len(chain.nodes) == 1 and op.type == "Transpose" and families.permutation(op) == (1, 0)
                if swaps and (weight := op.weight(0).transposed()):
                    return {op.out: weight}

                def read(index: int, op: Op = op) -> Array:
                    return arrays[op[index]] if op[index] in arrays else op.weight(index).numpy()

                arrays[op.out] = kernels.compute(op, read)
        except UnknownError:
            return None
        return {value: Weight.from_array(arrays[value], self.work.model.spill) for value in chain.results}

    def _with_onnxruntime(self, chains: Sequence[Chain]) -> dict[Value, Weight]:
        """Evaluate chains in one session; where that fails, halve them until the culprit stands alone."""
        if not chains or self._patience <= 0:
            return {}
        work = self.work
        nodes = sorted({node for chain in chains for node in chain.nodes}, key=work.queue.position.__getitem__)
        wanted = list(dict.fromkeys(value for chain in chains for value in chain.results))
        try:
            arrays = evaluate(work.shapes, nodes, wanted, max(chain.size for chain in chains) + SLACK)
        except RunError as error:
            self._patience -= error.fatal * (_PATIENCE // 2 if error.limit else 1)
            if len(chains) > 1:
                half = len(chains) // 2
                return self._with_onnxruntime(chains[:half]) | self._with_onnxruntime(chains[half:])
            self._give_up(chains[0], f"onnxruntime cannot compute it: {error}")
            return {}
        weights = {value: Weight.from_array(array, work.model.spill) for value, array in arrays.items()}
        return {v: w for v, w in weights.items() if work.shapes[v].dtype in (w.dtype, DataType.UNDEFINED)}

    def _store(self, weights: dict[Value, Weight]) -> bool:
        build = self.work.build
        return self.work.replace(self.name, {value: build.const(weight) for value, weight in weights.items()})
