"""Finds how two outlines differ. `tracefold diff` lists all that it finds, and a compile's reason leads with it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from tracefold.events import Reason
from tracefold.fingerprint import reasons
from tracefold.fingerprint.matching import match
from tracefold.fingerprint.outline import FREE, Outline, Vertex
from tracefold.fingerprint.wiring import module_of_weight

_OLD, _NEW = 0, 1
_MOST = 0.8  # the share of a region that its module must hold
_Member = tuple[int, int]  # a side, and a node of it


class Border(NamedTuple):
    """A port of two paired vertices, at which a change ends."""

    old: int
    new: int
    port: str


class Finding(NamedTuple):
    """A difference, with the numbers of what it concerns in each outline."""

    reason: reasons.Difference
    old_nodes: Sequence[int] = ()
    new_nodes: Sequence[int] = ()
    borders: Sequence[Border] = ()
    slots: tuple[int, int] | None = None


def find_differences(old: Outline, new: Outline) -> list[Finding]:
    """Return all differences. Those of the graph come first, and constants that promotion could feed last."""
    return _Comparison(old, new).findings()


class _Comparison:
    def __init__(self, old: Outline, new: Outline) -> None:
        self.old, self.new = old, new
        self._is_aligned = old.topology_hash == new.topology_hash and not (old.vertices and _is_reordered(old, new))
        if self._is_aligned:
            self._interface = {place: place for place in range(min(len(old.interface), len(new.interface)))}
            self._pairs = {index: index for index in range(len(new.vertices))}
        else:
            self._interface = _pair_interfaces(old, new)
            ends = [(len(old.nodes) + ours, len(new.nodes) + theirs) for ours, theirs in self._interface.items()]
            self._pairs = dict(sorted(match(old, new, ends).items(), key=lambda pair: pair[1]))

    def findings(self) -> list[Finding]:
        found = [Finding(change) for change in self._opsets()]
        if not self._is_aligned:
            found += self._wiring()
        found += self._attributes()
        found += map(Finding, self._ends("input"))
        constants = list(self._constants())
        found += [each for each in constants if not is_promotable(each.reason)]
        found += map(Finding, [*self._ends("output"), *self._parts()])
        return found + [each for each in constants if is_promotable(each.reason)]

    def _opsets(self) -> Iterator[reasons.Difference]:
        for domain, version in self.new.opsets.items():
            if self.old.opsets.get(domain, version) != version:  # The nodes of a new domain are a finding already.
                yield reasons.OpsetChanged(domain or "ai.onnx", self.old.opsets[domain], version)

    def _parts(self) -> Iterator[reasons.Difference]:
        for part, digest in self.new.parts.items():
            if self.old.parts.get(part, digest) != digest:
                yield reasons.PartChanged(part)

    def _ends(self, side: str) -> Iterator[reasons.Difference]:
        """Yield the changes of the inputs, or of the outputs."""
        ours = {place: entry[1:] for place, entry in enumerate(self.old.interface) if entry[0] == side}
        theirs = {place: entry[1:] for place, entry in enumerate(self.new.interface) if entry[0] == side}
        order = [self._interface[place] for place in ours if place in self._interface]
        for place, (name, kind) in ours.items():
            if place not in self._interface:
                yield reasons.InterfaceRemoved(side, name, kind)
                continue
            new_name, new_kind = theirs.pop(self._interface[place])
            if name != new_name:
                yield reasons.Renamed(side, name, new_name)
            if kind != new_kind:
                yield reasons.InterfaceChanged(side, new_name, kind, new_kind)
        yield from (reasons.InterfaceAdded(side, name, kind) for name, kind in theirs.values())
        if order != sorted(order):
            yield reasons.PartChanged(f"the order of the {side}s")

    def _attributes(self) -> Iterator[Finding]:
        for old, new in self._pairs.items():
            if new >= len(self.new.nodes) or self.old.nodes[old].attributes == self.new.nodes[new].attributes:
                continue
            before, after, place = self.old.nodes[old], self.new.nodes[new], _place([self.new.vertices[new]])
            if after.op.startswith("TreeEnsemble"):
                yield Finding(reasons.TreesChanged(after.label, **place), [old], [new])
                continue
            for name in sorted(before.attributes.keys() | after.attributes.keys()):
                was, now = (node.attributes.get(name, "its default") for node in (before, after))
                if was != now:
                    if was.startswith("#") or now.startswith("#"):  # Only its digest was kept.
                        was = now = ""
                    yield Finding(reasons.AttributeChanged(after.label, name, was, now, **place), [old], [new])

    def _constants(self) -> Iterator[Finding]:
        """Pair constants by who reads them, so one that a model stores once may have several partners."""
        readers: dict[tuple[int, int], Vertex] = {}
        for old, new in self._pairs.items():
            reader = self.new.vertices[new]
            ours = reader.constants if self._is_aligned else self.old.vertices[old].constants
            for port, slot in reader.constants.items():
                if port in ours:
                    readers.setdefault((ours[port], slot), reader)
        for (ours_slot, slot), reader in readers.items():
            before, after = self.old.constants[ours_slot], self.new.constants[slot]
            if before is not after and (change := reasons.of_constants(before, after)):
                module = module_of_weight(after.name) or reader.module
                yield Finding(replace(change, module=module, scope=reader.scope), slots=(ours_slot, slot))
        for side, outline in enumerate((self.old, self.new)):
            partners = Counter(slots[side] for slots in readers)
            if shared := [outline.constants[slot].name for slot, count in partners.items() if count > 1]:
                yield Finding(reasons.SharingChanged(shared, is_shared=side == _NEW))

    def _wiring(self) -> Iterator[Finding]:
        """Yield each connected region of unpaired nodes, and each port that reads something else outside those."""
        paired = set(self._pairs.values())
        unpaired = [(_OLD, index) for index in range(len(self.old.nodes)) if index not in self._pairs]
        unpaired += [(_NEW, index) for index in range(len(self.new.nodes)) if index not in paired]
        neighbours: dict[_Member, list[_Member]] = {member: [] for member in unpaired}
        borders: dict[_Member, list[Border]] = defaultdict(list)
        rewired = []

        def join(first: _Member, second: _Member) -> None:
            if first in neighbours and second in neighbours:
                neighbours[first].append(second)
                neighbours[second].append(first)

        for side, index in unpaired:
            for source, _ in (self.old, self.new)[side].vertices[index].reads.values():
                join((side, index), (side, source))
        for border in self._changed_ports():
            reads = (self.old.vertices[border.old].reads, self.new.vertices[border.new].reads)
            sources = [(side, each[border.port][0]) for side, each in enumerate(reads) if border.port in each]
            if members := [source for source in sources if source in neighbours]:
                join(members[0], members[-1])
                borders[members[0]].append(border)
            else:
                rewired.append(self._rewired(border))
        for region in _components(neighbours):
            yield self._region(region, [border for member in region for border in borders[member]])
        yield from rewired

    def _changed_ports(self) -> Iterator[Border]:
        for old, new in self._pairs.items():
            ours, theirs = self.old.vertices[old], self.new.vertices[new]
            expected = {port: (self._pairs.get(source), output) for port, (source, output) in ours.reads.items()}
            ports = {port for port in expected | theirs.reads if expected.get(port) != theirs.reads.get(port)}
            for port in sorted(ports | (ours.constants.keys() ^ theirs.constants.keys())):
                yield Border(old, new, port)

    def _rewired(self, border: Border) -> Finding:
        old, new, port = border
        reader = " of ".join(filter(None, [port, _title(self.new, new)]))
        was, now = _operand(self.old, old, port), _operand(self.new, new, port)
        return Finding(reasons.Rewired(reader, was, now, **_place([self.new.vertices[new]])), borders=[border])

    def _region(self, members: Sequence[_Member], borders: Sequence[Border]) -> Finding:
        removed, added = (sorted(index for side, index in members if side == wanted) for wanted in (_OLD, _NEW))
        vertices = [*(self.new.vertices[index] for index in added), *(self.old.vertices[index] for index in removed)]
        old_labels = [self.old.nodes[index].label for index in removed]
        new_labels = [self.new.nodes[index].label for index in added]
        kind = reasons.NodesReplaced if removed and added else reasons.NodesAdded if added else reasons.NodesRemoved
        other = self.old if added else self.new
        slots = (other.vertices[each.old if added else each.new].constants.get(each.port) for each in borders)
        constant = next((other.constants[slot].name for slot in slots if slot is not None), "")
        change = kind(old_labels, new_labels, vertices[0].name, constant, **_place(vertices))
        return Finding(change, removed, added, borders)


def _is_reordered(old: Outline, new: Outline) -> bool:
    ours, theirs = ([entry[:2] for entry in outline.interface] for outline in (old, new))
    return ours != theirs and sorted(ours) == sorted(theirs)


def _pair_interfaces(old: Outline, new: Outline) -> dict[int, int]:
    """Pair inputs and outputs by name. If as many are left over in each model, they were renamed."""
    places = defaultdict(list)
    for place, (side, name, _) in enumerate(new.interface):
        places[side, name].append(place)
    pairs = {}
    for place, (side, name, _) in enumerate(old.interface):
        if places[side, name]:
            pairs[place] = places[side, name].pop(0)
    for side in ("input", "output"):
        ours = [place for place, entry in enumerate(old.interface) if entry[0] == side and place not in pairs]
        theirs = sorted(place for (its_side, _), left in places.items() if its_side == side for place in left)
        if len(ours) == len(theirs):
            pairs.update(zip(ours, theirs, strict=True))
    return pairs


def _components(neighbours: dict[_Member, list[_Member]]) -> Iterator[list[_Member]]:
    seen = set()
    for start in neighbours:
        if start not in seen:
            seen.add(start)
            component = [start]
            for member in component:
                fresh = [other for other in dict.fromkeys(neighbours[member]) if other not in seen]
                seen.update(fresh)
                component += fresh
            yield component


def _place(vertices: Sequence[Vertex]) -> dict[str, str]:
    """Return the innermost module that holds most of some vertices, and the graph of the first."""
    paths = [vertex.module.split(".") for vertex in vertices if vertex.module]
    counts = Counter(".".join(path[:length]) for path in paths for length in range(1, len(path) + 1))
    module = max((name for name, count in counts.items() if count >= _MOST * len(paths)), key=len, default="")
    return {"module": module, "scope": vertices[0].scope}


def _title(outline: Outline, index: int) -> str:
    vertex = outline.vertices[index]
    return outline.nodes[index].label if index < len(outline.nodes) else f"{vertex.op[1:-1]} `{vertex.name}`"


def _operand(outline: Outline, index: int, port: str) -> str:
    vertex = outline.vertices[index]
    if port in vertex.constants:
        return f"constant `{outline.constants[vertex.constants[port]].name}`"
    if port not in vertex.reads:
        return "nothing"
    source, output = vertex.reads[port]
    return f"output {output} of {_title(outline, source)}" if output else _title(outline, source)


def is_promotable(change: Reason) -> TypeGuard[reasons.ConstantChanged]:
    """Return whether a difference is only new values for a constant that could be an input."""
    return isinstance(change, reasons.ConstantChanged) and change.role == FREE
