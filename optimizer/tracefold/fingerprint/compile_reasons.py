"""Picks, from the differences between a model and an earlier one, those that call for a compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from tracefold.events import Reason
from tracefold.fingerprint import reasons
from tracefold.fingerprint.differences import find_differences, is_promotable
from tracefold.fingerprint.outline import Outline

_MOST_OPS = 3


def compile_reasons(old: Outline, new: Outline, was_input: Container[int], is_input: Container[int]) -> list[Reason]:
    """Return the differences that call for a compile. A new value of a constant that was an input already does not."""
    if old.topology_hash != new.topology_hash and not old.vertices:
        before, after = _op_counts(old), _op_counts(new)
        more, fewer = (dict(counts.most_common(_MOST_OPS)) for counts in (after - before, before - after))
        return [reasons.OtherOps(more, fewer)]
    findings = find_differences(old, new)
    if old.structure == new.structure:
        changes = [(each.reason, each.slots[1]) for each in findings if each.slots and is_promotable(each.reason)]
        return [replace(change, is_input=slot in is_input) for change, slot in changes if slot not in was_input]
    fixed = [each for each in findings if not is_promotable(each.reason)]
    if any(each.slots for each in fixed):  # A changed constant explains an output's new type.
        fixed = [each for each in fixed if not _is_output_type(each.reason)]
    return [each.reason for each in fixed] or [reasons.FirstModel()]


def _is_output_type(change: Reason) -> bool:
    return isinstance(change, reasons.InterfaceChanged) and change.side == "output"


def _op_counts(outline: Outline) -> Counter[str]:
    return Counter(node.op for node in outline.nodes)


def distance(old: Outline, new: Outline) -> tuple[bool, int]:
    """Return how far two models are apart. Any with the same wiring sorts before all with another."""
    if old.topology_hash == new.topology_hash:
        return False, len(compile_reasons(old, new, (), ()))
    before, after = _op_counts(old), _op_counts(new)
    return True, (after - before).total() + (before - after).total()
