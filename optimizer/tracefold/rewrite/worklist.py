"""The nodes that wait to be visited, and the order in which all nodes run."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping
from itertools import count

from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import all_nodes

# Positions sort in execution order. A node put before (5, inf) gets (5, n, inf), so none ever has to move.
Position = tuple[float, ...]
FEW_READERS = 8  # A value with more is a popular constant, whose readers have little to do with each other.
_WIDE = 64


class Worklist:
    """A queue of nodes in execution order. `owners` maps each subgraph to the node that it belongs to."""

    def __init__(self, root: Graph, owners: Mapping[Graph, Node]) -> None:
        self.position: dict[Node, Position] = {node: (i, math.inf) for i, node in enumerate(all_nodes(root))}
        self._owners = owners
        self._unseen = list(reversed(self.position))  # the first last
        self._heap: list[tuple[Position, Node]] = []  # of nodes that were queued again, or are new
        self._queued = dict.fromkeys(self.position, True)  # whether anything near each has changed
        self._serial = count()

    @property
    def has_started(self) -> bool:
        return len(self._queued) < len(self.position)

    def pop(self) -> tuple[Node, bool] | None:
        """Return the earliest queued node that is still in the graph, and whether anything near it has changed."""
        heap, unseen = self._heap, self._unseen
        while heap or unseen:
            if unseen and unseen[-1] not in self.position:
                unseen.pop()
                continue
            if heap and (not unseen or heap[0][0] < self.position[unseen[-1]]):
                _, node = heapq.heappop(heap)
            else:
                node = unseen.pop()
            if node in self._queued:
                return node, self._queued.pop(node)
        return None

    def push(self, node: Node, disturbed: bool = True) -> None:
        """Queue a node. `disturbed` is false if nothing near it has changed, so that only late rules need to look."""
        if node in self._queued:
            self._queued[node] |= disturbed
        elif node in self.position:
            self._queued[node] = disturbed
            position = self.position[node]
            if len(node.inputs) > _WIDE:  # It waits for all others, or each change to an input would cost a visit.
                position = (math.inf, *position)
            heapq.heappush(self._heap, (position, node))

    def push_readers(self, value: Value, levels: int = 1) -> None:
        """Queue the nodes that read a value and, with more levels, their readers."""
        home = value.graph
        if value.is_graph_output and home is not None and home in self._owners:
            self.push(self._owners[home])
        for node in value.readers():
            self.push(node)
            graph = node.graph
            while graph is not home and graph is not None and graph in self._owners:
                self.push(self._owners[graph])
                graph = self._owners[graph].graph
            if levels > 1:
                for output in node.outputs:
                    if output.use_count <= FEW_READERS:
                        self.push_readers(output, levels - 1)

    def add_before(self, anchor: Node, node: Node) -> None:
        self.position[node] = (*self.position[anchor][:-1], next(self._serial), math.inf)
        self.push(node)

    def forget(self, node: Node) -> None:
        self.position.pop(node, None)
        self._queued.pop(node, None)

    def encloses(self, outer: Graph | None, graph: Graph | None) -> bool:
        """Return whether `graph` is `outer` or is nested in it."""
        while graph is not outer and graph is not None and graph in self._owners:
            graph = self._owners[graph].graph
        return graph is outer

    def precedes(self, first: Node, second: Node) -> bool:
        """Return whether `second` can read what `first` gives."""
        return self.position[first] < self.position[second] and self.encloses(first.graph, second.graph)
