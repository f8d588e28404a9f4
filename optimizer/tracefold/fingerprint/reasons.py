"""Tells how a model differs from an earlier one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tracefold.events import Note, Reason
from tracefold.fingerprint.outline import FREE, WHY_FIXED, Constant, NodeOutline, Outline

_MOST_LISTED, _MOST_OPS = 4, 3


class FirstModel(Reason):
    template = "first model of this structure"


class OtherOps(Reason):
    """The graph is wired differently. The fields count the ops that it has more or fewer of."""

    more: dict[str, int]
    fewer: dict[str, int]

    def compared_with(self, other: str) -> str:
        parts = [f"{count} more {op}" for op, count in self.more.items()]
        parts += [f"{count} fewer {op}" for op, count in self.fewer.items()]
        return f"it has {', '.join(parts)} than {other}" if parts else f"it is wired differently from {other}"

    def __str__(self) -> str:
        return f"{FirstModel()}: {self.compared_with('the closest')}"


class CannotPromote(Note):
    name: str
    role: str

    def __str__(self) -> str:
        return f"`{self.name}` {WHY_FIXED[self.role]}, so it cannot be promoted"


class ConstantChanged(Reason):
    """A constant has other values. Only those of a scalar or a short shape are known."""

    name: str
    before: str
    after: str
    role: str
    is_input: bool

    def __str__(self) -> str:
        changed = _changed(self.before, self.after)
        if self.role != FREE:
            return f"{CannotPromote(self.name, self.role)} (it {changed})"
        return f"`{self.name}` {changed}" + (" and is now an input" if self.is_input else "")


class ConstantReshaped(Reason):
    name: str
    aspect: str  # "shape" or "type"
    before: str
    after: str
    template = "`{name}` changed {aspect} from {before} to {after}"


class OpsetChanged(Reason):
    domain: str
    before: int | None
    after: int
    template = "opset {domain} changed from {before} to {after}"


class AttributeChanged(Reason):
    """An attribute has another value. Both texts are empty if only a digest of one was kept."""

    node: str
    name: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"attribute `{self.name}` of {self.node} {_changed(self.before, self.after)}"


class TreesChanged(Reason):
    node: str
    template = "the trees of {node} changed, and trees cannot be promoted"


class InterfaceChanged(Reason):
    side: str  # "input" or "output"
    name: str
    before: str
    after: str
    template = "{side} `{name}` changed from {before} to {after}"


class Renamed(Reason):
    side: str
    before: str
    after: str
    template = "{side} `{before}` is now called `{after}`"


def _changed(before: str, after: str) -> str:
    return "changed" if before == after else f"changed from {before} to {after}"


def sentence(reasons: Sequence[object]) -> str:
    """Return the first few reasons as one sentence."""
    text = "; ".join(map(str, reasons[:_MOST_LISTED]))
    if len(reasons) > _MOST_LISTED:
        text += f"; and {len(reasons) - _MOST_LISTED} more"
    return text


class Distance(NamedTuple):
    """How far two models are apart. Any with the same wiring sorts before all with another."""

    is_wired_differently: bool
    changes: int


def differences(old: Outline, new: Outline, was_input: Container[int], is_input: Container[int]) -> list[Reason]:
    """Return the changes that call for a compile. A new value of a constant that was an input already does not."""
    if old.topology_hash != new.topology_hash:
        before, after = _op_counts(old), _op_counts(new)
        return [OtherOps(dict((after - before).most_common(_MOST_OPS)), dict((before - after).most_common(_MOST_OPS)))]
    changes = list(_structure_changes(old, new))
    for slot, (earlier, later) in enumerate(zip(old.constants, new.constants, strict=True)):
        if change := _fixed_change(earlier, later):
            changes.append(change)
        elif earlier.digest != later.digest and old.structure == new.structure and slot not in was_input:
            changes.append(ConstantChanged(later.name, earlier.preview, later.preview, FREE, slot in is_input))
    if not changes and old.structure != new.structure:
        return [FirstModel()]
    return changes


def _fixed_change(before: Constant, after: Constant) -> Reason | None:
    """Return a change of a constant that promotion cannot absorb, if there is one."""
    if before.dtype != after.dtype:
        return ConstantReshaped(after.name, "type", before.dtype, after.dtype)
    if before.dims != after.dims:
        old, new = (str(constant.dims).replace(" ", "") for constant in (before, after))
        return ConstantReshaped(after.name, "shape", old, new)
    if before.digest != after.digest and after.role in WHY_FIXED:
        return ConstantChanged(after.name, before.preview, after.preview, after.role, is_input=False)
    return None


def _structure_changes(old: Outline, new: Outline) -> Iterator[Reason]:
    for domain, version in new.opsets.items():
        if old.opsets.get(domain) != version:
            yield OpsetChanged(domain or "ai.onnx", old.opsets.get(domain), version)
    for before, after in zip(old.nodes, new.nodes, strict=True):
        yield from _attribute_changes(before, after)
    yield from _interface_changes(old, new)


def _attribute_changes(before: NodeOutline, after: NodeOutline) -> Iterator[Reason]:
    if after.op.startswith("TreeEnsemble") and before.attributes != after.attributes:
        yield TreesChanged(after.label)
        return
    for name in sorted(before.attributes.keys() | after.attributes.keys()):
        old, new = (node.attributes.get(name, "its default") for node in (before, after))
        if old == new:
            continue
        if old.startswith("#") or new.startswith("#"):  # Only its digest was kept.
            old = new = ""
        yield AttributeChanged(after.label, name, old, new)


def _interface_changes(old: Outline, new: Outline) -> Iterator[Reason]:
    """Yield the changes of inputs and outputs. An output's new type is left out if a changed constant explains it."""
    is_explained = any(_fixed_change(*pair) for pair in zip(old.constants, new.constants, strict=True))
    for (side, old_name, old_type), (_, new_name, new_type) in zip(old.interface, new.interface, strict=True):
        if old_name != new_name:
            yield Renamed(side, old_name, new_name)
        elif old_type != new_type and not (side == "output" and is_explained):
            yield InterfaceChanged(side, new_name, old_type, new_type)


def _op_counts(outline: Outline) -> Counter[str]:
    return Counter(node.op for node in outline.nodes)


def distance(old: Outline, new: Outline) -> Distance:
    if old.topology_hash == new.topology_hash:
        return Distance(is_wired_differently=False, changes=len(differences(old, new, (), ())))
    before, after = _op_counts(old), _op_counts(new)
    return Distance(is_wired_differently=True, changes=(after - before).total() + (before - after).total())
