"""Chooses which constant nodes to fold, and which of them to compute together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.limits import FOLD_BYTES, MIB
from tracefold.rewrite.budget import SLACK, released
from tracefold.rewrite.workspace import Workspace

_BATCH_BYTES = 16 * MIB
_LONGEST_CHAIN = 64  # when judging single nodes of a group that is too large to fold whole
_ENTRY_BYTES = 48  # about what an initializer takes beside its data


@dataclass
class Chain:
    """Values to be stored, and the nodes that compute them."""

    results: list[Value]
    nodes: list[Node]
    size: int  # bytes of the results, or the most that they may take


class ChainPlanner:
    """Finds the chains that are worth storing, among the nodes that constants alone decide."""

    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._derived = work.build.derived
        self._pool_bytes = 0  # what the `pool` policy may store without freeing anything
        if work.settings.pool:
            self._pool_bytes = work.settings.max_growth

    def sized_chains(self, nodes: list[Node]) -> Iterator[Chain]:
        """Yield the chains of known size. A connected group is tried whole first, as it may free a weight only so."""
        planned = 0
        for group in self._groups([node for node in nodes if self._size(node.outputs) is not None]):
            members = set(group)
            results = [value for node in group for value in node.outputs if _is_read_outside(value, members)]
            whole = self._chain(results)
            if self.refusal(whole, planned) is None:
                planned += self._growth(whole)
                yield whole
                continue
            for chain, growth in self._single_chains(group, planned):
                planned += growth
                yield chain

    def _single_chains(self, group: list[Node], planned: int) -> Iterator[tuple[Chain, int]]:
        """Yield the chains that end at single nodes of a group, each with what it adds to the file."""
        covered: set[Node] = set()
        for node in reversed(group):  # The last of a chain may be small where those before it are not.
            if node in covered:
                continue
            chain = self._short_chain(_used_outputs(node))
            if chain is None:
                self.work.record.not_folded[node] = "its chain is too long"
                continue
            reason = self.refusal(chain, planned)
            if reason is not None:
                self.work.record.not_folded[node] = reason
                continue
            growth = self._growth(chain)
            planned += growth
            covered.update(released(self.work.semantics, chain.results).nodes)
            yield chain, growth

    def has_unsized_tensors(self, node: Node) -> bool:
        """Return whether a node gives tensors whose size shows only once they are computed."""
        results = _used_outputs(node)
        return self._size(results) is None and all(self.work.shapes[value].container is None for value in results)

    def unsized_chain(self, node: Node) -> Chain | None:
        """Return the chain of a node with unsized tensors. Its size is the most that would be worth storing."""
        chain = self._short_chain(_used_outputs(node))
        if chain is None or self._too_large_to_compute(chain) is not None:
            return None
        freed = released(self.work.semantics, chain.results).data_bytes
        chain.size = max(freed + SLACK, self._pool_bytes)
        return chain

    def _chain(self, results: list[Value]) -> Chain:
        return Chain(results, ancestors(results, self._derived.__contains__), self._size(results) or 0)

    def _short_chain(self, results: list[Value]) -> Chain | None:
        """Return the chain of some results, or None for a long one, without walking all of it."""
        visits = 0

        def within(node: Node) -> bool:
            nonlocal visits
            visits += 1
            return node in self._derived and visits <= _LONGEST_CHAIN

        nodes = ancestors(results, within)
        if visits > _LONGEST_CHAIN:
            return None
        return Chain(results, nodes, self._size(results) or 0)

    def _groups(self, nodes: list[Node]) -> list[list[Node]]:
        """Group the nodes that share a large value or a long chain, which each would otherwise compute anew."""
        groups = _DisjointSets(nodes)
        first_user: dict[tuple[Value, Graph | None], Node] = {}
        chain_lengths: dict[Node | None, int] = {}  # upper bounds, counted no further than the longest chain
        for node in nodes:
            operands = reads(node)
            length = 1 + sum(chain_lengths.get(value.producer, 0) for value in operands)
            chain_lengths[node] = min(length, _LONGEST_CHAIN)
            for value in (*operands, *node.outputs):
                is_large = (self.work.shapes[value].nbytes or 0) > SLACK
                if is_large or chain_lengths.get(value.producer) == _LONGEST_CHAIN:
                    groups.join(node, first_user.setdefault((value, node.graph), node))
        return groups.members()

    def _size(self, values: Iterable[Value]) -> int | None:
        """Return the bytes of those values that are read, if all are known."""
        total = 0
        for value in values:
            if value.use_count:
                size = self.work.shapes[value].nbytes
                if size is None:
                    return None
                total += size
        return total

    def _growth(self, chain: Chain) -> int:
        return chain.size + _ENTRY_BYTES * len(chain.results) - released(self.work.semantics, chain.results).bytes

    def refusal(self, chain: Chain, planned: int = 0) -> str | None:
        """Return why a chain is not worth storing, given the bytes that other chains are `planned` to add."""
        work = self.work
        if chain.size > SLACK and not work.settings.pool:
            freed = released(work.semantics, chain.results).data_bytes
            if chain.size > freed + SLACK:
                return f"it would store {chain.size:,} bytes and free {freed:,}"
        if not work.budget.affords(planned + chain.size + _ENTRY_BYTES * len(chain.results)):
            growth = chain.size - released(work.semantics, chain.results).bytes
            if growth > 0 and not work.budget.affords(planned + growth):
                return f"its {chain.size:,} bytes would grow the file past the limit of {work.budget.max_growth:,}"
        return self._too_large_to_compute(chain)

    def _too_large_to_compute(self, chain: Chain) -> str | None:
        shapes = self.work.shapes
        largest = max((shapes[value].nbytes or 0 for node in chain.nodes for value in node.outputs), default=0)
        if largest <= FOLD_BYTES:
            return None
        weights = [shapes.constant(value) for node in chain.nodes for value in reads(node)]
        stored = sum(weight.nbytes for weight in weights if weight is not None)
        if largest <= max(4 * stored, self._pool_bytes):
            return None
        return f"it computes a tensor of {largest:,} bytes"


def batches(chains: list[Chain]) -> Iterator[list[Chain]]:
    """Split chains into lists that are computed at once. A chain with control flow stands alone."""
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


def _used_outputs(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.use_count]


def _is_read_outside(value: Value, nodes: set[Node]) -> bool:
    return value.is_graph_output or not nodes.issuperset(value.readers())


class _DisjointSets:
    """Union-find over nodes."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parent = {node: node for node in nodes}

    def join(self, first: Node, second: Node) -> None:
        self._parent[self._root(first)] = self._root(second)

    def members(self) -> list[list[Node]]:
        """Return the sets, with their nodes in the order in which they were given."""
        sets: dict[Node, list[Node]] = {}
        for node in self._parent:
            sets.setdefault(self._root(node), []).append(node)
        return list(sets.values())

    def _root(self, node: Node) -> Node:
        parent = self._parent
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node
