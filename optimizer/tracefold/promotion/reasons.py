"""Says in words how a model differs from an earlier one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from tracefold.promotion.outline import FREE, WHY_FIXED, Constant, NodeOutline, Outline, cannot_promote

FIRST = "first model of this structure"
_MOST_LISTED = 4


class Distance(NamedTuple):
    """It sorts the closest model first: any with the same wiring is closer than all with another."""

    is_wired_differently: bool
    changes: int


def differences(old: Outline, new: Outline, was_input: Container[int], is_input: Container[int]) -> list[str]:
    """List the changes that call for a compile. A new value of a constant that was an input already does not."""
    if old.frame != new.frame:
        return [f"{FIRST}: {_op_changes(old, new)}"]
    changes = list(_structure_changes(old, new))
    for slot, (before, after) in enumerate(zip(old.constants, new.constants, strict=True)):
        change = _constant_change(before, after)
        if change is not None:
            changes.append(change)
        elif before.digest != after.digest and old.structure == new.structure and slot not in was_input:
            change = f"`{after.name}` {_changed(before, after)}"
            if slot in is_input:
                change += " and is now an input"
            changes.append(change)
    if not changes and old.structure != new.structure:
        return [FIRST]
    return changes


def sentence(changes: list[str]) -> str:
    text = "; ".join(changes[:_MOST_LISTED])
    if len(changes) > _MOST_LISTED:
        text += f"; and {len(changes) - _MOST_LISTED} more"
    return text


def _changed(before: Constant, after: Constant) -> str:
    if before.preview == after.preview:
        return "changed"
    return f"changed from {before.preview} to {after.preview}"


def _constant_change(before: Constant, after: Constant) -> str | None:
    """Describe a change that promotion cannot absorb, if there is one."""
    if before.dtype != after.dtype:
        return f"`{after.name}` changed type from {before.dtype} to {after.dtype}"
    if before.dims != after.dims:
        old, new = (str(constant.dims).replace(" ", "") for constant in (before, after))
        return f"`{after.name}` changed shape from {old} to {new}"
    if before.digest != after.digest and after.role != FREE and after.role in WHY_FIXED:
        return f"{cannot_promote(after.name, after.role)} (it {_changed(before, after)})"
    return None


def _structure_changes(old: Outline, new: Outline) -> Iterator[str]:
    for domain, version in new.opsets.items():
        if old.opsets.get(domain) != version:
            yield f"opset {domain or 'ai.onnx'} changed from {old.opsets.get(domain)} to {version}"
    for before, after in zip(old.nodes, new.nodes, strict=True):
        yield from _attribute_changes(before, after)
    yield from _interface_changes(old, new)


def _attribute_changes(before: NodeOutline, after: NodeOutline) -> Iterator[str]:
    if after.op.startswith("TreeEnsemble") and before.attributes != after.attributes:
        yield f"the trees of {after.label} changed, and trees cannot be promoted"
        return
    for name in sorted(before.attributes.keys() | after.attributes.keys()):
        old = before.attributes.get(name, "its default")
        new = after.attributes.get(name, "its default")
        if old == new:
            continue
        if old.startswith("#") or new.startswith("#"):  # Only its digest was kept.
            yield f"attribute `{name}` of {after.label} changed"
        else:
            yield f"attribute `{name}` of {after.label} changed from {old} to {new}"


def _interface_changes(old: Outline, new: Outline) -> Iterator[str]:
    """An output's new type is left out if a changed constant explains it."""
    is_explained = any(_constant_change(*pair) for pair in zip(old.constants, new.constants, strict=True))
    for (side, old_name, old_type), (_, new_name, new_type) in zip(old.interface, new.interface, strict=True):
        if old_name != new_name:
            yield f"{side} `{old_name}` is now called `{new_name}`"
        elif old_type != new_type and not (side == "output" and is_explained):
            yield f"{side} `{new_name}` changed from {old_type} to {new_type}"


def _op_counts(outline: Outline) -> Counter[str]:
    return Counter(node.op for node in outline.nodes)


def _op_changes(old: Outline, new: Outline) -> str:
    before, after = _op_counts(old), _op_counts(new)
    parts = [f"{count} more {op}" for op, count in (after - before).most_common(3)]
    parts += [f"{count} fewer {op}" for op, count in (before - after).most_common(3)]
    if not parts:
        return "it is wired differently from the closest"
    return f"it has {', '.join(parts)} than the closest"


def distance(old: Outline, new: Outline) -> Distance:
    if old.frame == new.frame:
        return Distance(is_wired_differently=False, changes=len(differences(old, new, (), ())))
    before, after = _op_counts(old), _op_counts(new)
    return Distance(is_wired_differently=True, changes=(after - before).total() + (before - after).total())
