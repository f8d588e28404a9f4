"""Pairs the vertices of two outlines whose wiring differs, in time that grows linearly with them.

Nodes whose weights occur once in each model are paired first. Each pair then pairs its neighbours, those that agree in
more before those that agree in less. Modules' names only help where the weights do not, and no other inner name counts.
A poor pairing makes the list of differences longer, but hides none.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial

from tracefold.fingerprint.outline import SHAPE, Outline

_Pair = tuple[int, int]
_SAME_VALUES, _SAME_SHAPES, _SAME_OP = range(3)  # how much two vertices must have in common
_REACH = 48  # how many nodes are searched for the far side of a change


def _layer(module: str) -> str:
    """Return a module's name up to its last number, such as `encoder.layer.3`."""
    numbered = re.match(r".*\.\d+\b", module)
    return numbered[0] if numbered else ""


class _Side:
    """One outline, with its vertices' keys and readers, and those that are paired."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self.vertices = outline, outline.vertices
        self.partners: dict[int, int] = {}
        self.keys = [self._keys(index) for index in range(len(self.vertices))]
        self.readers: list[list[tuple[int, int, str]]] = [[] for _ in self.vertices]  # reader, output, port
        for reader, vertex in enumerate(self.vertices):
            for port, (source, output) in vertex.reads.items():
                self.readers[source].append((reader, output, port))

    def _keys(self, index: int) -> tuple[Hashable, Hashable, Hashable]:
        vertex, nodes = self.vertices[index], self.outline.nodes
        if index >= len(nodes):
            key = (vertex.op, vertex.name) if vertex.op in ("<input>", "<output>", "<function>") else vertex.op
            return key, key, key
        constants = {port: self.outline.constants[slot] for port, slot in vertex.constants.items()}
        shapes = (vertex.op, *nodes[index].attributes.items(), *((port, *c.dims) for port, c in constants.items()))
        return (shapes, *(constant.digest for constant in constants.values())), shapes, vertex.op

    def by_weights(self) -> Iterator[tuple[Hashable, int]]:
        for index, vertex in enumerate(self.vertices):
            if any(self.outline.constants[slot].role != SHAPE for slot in vertex.constants.values()):
                yield self.keys[index][_SAME_VALUES], index

    def by_module(self, renumbered: Mapping[str, str]) -> Iterator[tuple[Hashable, int]]:
        """Key vertices by module. If layers were renumbered, only those whose other name is known have a key."""
        for index, vertex in enumerate(self.vertices):
            layer = _layer(vertex.module)
            if vertex.op == "<function>" or (vertex.module and (not renumbered or layer in renumbered)):
                yield (renumbered.get(layer, layer), vertex.module[len(layer) :], self.keys[index][_SAME_SHAPES]), index

    def by_reading(self, index: int, likeness: int) -> Iterator[tuple[Hashable, int]]:
        for reader, output, port in self.readers[index]:
            yield (output, port, self.keys[reader][likeness]), reader

    def unpaired(self, keyed: Iterable[tuple[Hashable, int]]) -> dict[Hashable, list[int]]:
        groups = defaultdict(list)
        for key, index in keyed:
            if index not in self.partners:
                groups[key].append(index)
        return groups

    def has_unpaired_neighbour(self, index: int) -> bool:
        links = (*self.vertices[index].reads.values(), *self.readers[index])
        return any(link[0] not in self.partners for link in links)

    def behind(self, start: int) -> dict[Hashable, tuple[int, int]]:
        """Return the nearest unpaired ancestor of each kind, after its rank in a breadth-first search."""
        found = [start]
        for index in found:
            for source, _ in self.vertices[index].reads.values():
                if len(found) < _REACH and source not in self.partners and source not in found:
                    found.append(source)
        kinds: dict[Hashable, tuple[int, int]] = {}
        for rank, index in enumerate(found):
            sources = (self.vertices[source].op for source, _ in self.vertices[index].reads.values())
            kinds.setdefault((self.keys[index][_SAME_SHAPES], *sources), (rank, index))
        return kinds


class _Matcher:
    def __init__(self, old: Outline, new: Outline) -> None:
        self.old, self.new = _Side(old), _Side(new)
        self._steps: list[Callable[[int, int], Iterable[_Pair]]] = []
        for likeness in (_SAME_VALUES, _SAME_SHAPES, _SAME_OP):
            self._steps += [partial(self._sources, likeness), partial(self._sole_readers, likeness)]
        self._steps += [self._across_a_change, self._twin_readers]
        self._queues: list[deque[_Pair]] = [deque() for _ in self._steps]  # the pairs that wait for each step

    def match(self, interface: Iterable[_Pair]) -> dict[int, int]:
        self._add(interface)
        anchors = self._unique(self.old.by_weights(), self.new.by_weights())
        self._add(anchors)
        layers = {_layer(self.old.vertices[old].module): _layer(self.new.vertices[new].module) for old, new in anchors}
        renumbered = {} if all(ours == theirs for ours, theirs in layers.items()) else layers
        self._add(self._unique(self.old.by_module(renumbered), self.new.by_module({})))
        self._spread()
        return self.old.partners

    def _add(self, pairs: Iterable[_Pair]) -> None:
        for old, new in pairs:
            if old not in self.old.partners and new not in self.new.partners:
                self.old.partners[old], self.new.partners[new] = new, old
                self._queues[0].append((old, new))

    def _spread(self) -> None:
        """Take the surest step that has a pair left. A pair goes on to the next while it has unpaired neighbours."""
        step = 0
        while step < len(self._steps):
            if not self._queues[step]:
                step += 1
                continue
            old, new = self._queues[step].popleft()
            if self.old.has_unpaired_neighbour(old) and self.new.has_unpaired_neighbour(new):
                self._add(self._steps[step](old, new))
                if step + 1 < len(self._steps):
                    self._queues[step + 1].append((old, new))
                step = 0

    def _unique(self, old: Iterable[tuple[Hashable, int]], new: Iterable[tuple[Hashable, int]]) -> list[_Pair]:
        ours, theirs = self.old.unpaired(old), self.new.unpaired(new)
        return [(group[0], theirs[key][0]) for key, group in ours.items() if len(group) == len(theirs[key]) == 1]

    def _unpaired_sources(self, old: int, new: int) -> Iterator[_Pair]:
        theirs = self.new.vertices[new].reads
        for port, (source, _) in self.old.vertices[old].reads.items():
            if port in theirs and source not in self.old.partners and theirs[port][0] not in self.new.partners:
                yield source, theirs[port][0]

    def _sources(self, likeness: int, old: int, new: int) -> Iterator[_Pair]:
        for ours, theirs in self._unpaired_sources(old, new):
            if self.old.keys[ours][likeness] == self.new.keys[theirs][likeness]:
                yield ours, theirs

    def _sole_readers(self, likeness: int, old: int, new: int) -> list[_Pair]:
        return self._unique(self.old.by_reading(old, likeness), self.new.by_reading(new, likeness))

    def _across_a_change(self, old: int, new: int) -> Iterator[_Pair]:
        """Where two sources differ, pair the nearest nodes behind them that are alike."""
        for old_source, new_source in self._unpaired_sources(old, new):
            ours, theirs = self.old.behind(old_source), self.new.behind(new_source)
            if shared := [kind for kind in ours if kind in theirs]:
                nearest = min(shared, key=lambda kind: ours[kind][0] + theirs[kind][0])
                yield ours[nearest][1], theirs[nearest][1]

    def _twin_readers(self, old: int, new: int) -> Iterator[_Pair]:
        """Pair, in their order, the readers that nothing else has told apart."""
        theirs = self.new.unpaired(self.new.by_reading(new, _SAME_SHAPES))
        for key, group in self.old.unpaired(self.old.by_reading(old, _SAME_SHAPES)).items():
            yield from zip(group, theirs[key], strict=False)


def match(old: Outline, new: Outline, interface: Iterable[_Pair]) -> dict[int, int]:
    """Return the new vertex of each old one that has one. `interface` pairs the inputs and outputs."""
    return _Matcher(old, new).match(interface)
