"""Says in words how a model differs from an earlier one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

from tracefold.promotion.outline import FREE, WHY_FIXED, Constant, Outline, cannot_promote

FIRST = "first model of this structure"
_MOST_LISTED = 4


def differences(old: Outline, new: Outline, was_input: Container[int], is_input: Container[int]) -> list[str]:
    """List the changes that call for a compile. The slots in `was_input` of one structure do not."""
    if old.frame != new.frame:
        return [f"{FIRST}: {_op_changes(old, new)}"]
    changes = list(_structure_changes(old, new))
    for slot, (before, after) in enumerate(zip(old.constants, new.constants, strict=True)):
        if (change := _constant_change(before, after)) is not None:
            changes.append(change)
        elif before.digest != after.digest and old.structure == new.structure and slot not in was_input:
            changes.append(f"`{after.name}` {_changed(before, after)}" + " and is now an input" * (slot in is_input))
    return changes or [FIRST] * (old.structure != new.structure)


def sentence(changes: list[str]) -> str:
    more = len(changes) - _MOST_LISTED
    return "; ".join(changes[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def _changed(before: Constant, after: Constant) -> str:
    return f"changed from {before.preview} to {after.preview}" if before.preview != after.preview else "changed"


def _constant_change(before: Constant, after: Constant) -> str | None:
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
        for name in sorted(before.attributes.keys() | after.attributes.keys()):
            a, b = before.attributes.get(name, "its default"), after.attributes.get(name, "its default")
            if a != b:
                values = "" if "#" in (a[:1], b[:1]) else f" from {a} to {b}"
                yield f"attribute `{name}` of {after.label} changed{values}"
    reshaped = any(_constant_change(a, b) for a, b in zip(old.constants, new.constants, strict=True))
    for (side, old_name, old_type), (_, name, kind) in zip(old.interface, new.interface, strict=True):
        if old_name != name:
            yield f"{side} `{old_name}` is now called `{name}`"
        elif old_type != kind and not (side == "output" and reshaped):  # That would only repeat its cause.
            yield f"{side} `{name}` changed from {old_type} to {kind}"


def _op_changes(old: Outline, new: Outline) -> str:
    before, after = (Counter(step.op for step in outline.nodes) for outline in (old, new))
    parts = [f"{count} more {op}" for op, count in (after - before).most_common(3)]
    parts += [f"{count} fewer {op}" for op, count in (before - after).most_common(3)]
    return f"it has {', '.join(parts)} than the closest" if parts else "it is wired differently from the closest"


def distance(old: Outline, new: Outline) -> tuple[bool, int]:
    if old.frame == new.frame:
        return False, len(differences(old, new, (), ()))
    before, after = (Counter(step.op for step in outline.nodes) for outline in (old, new))
    return True, (after - before).total() + (before - after).total()
