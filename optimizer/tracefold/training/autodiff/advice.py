"""Explains a missing gradient: which node is in the way, and which flags avoid it."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence

from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.training.autodiff import flow
from tracefold.training.autodiff.gradients.elementwise import STAIRCASES

_MOST_FLAGS = 6


def blocking_node(shapes: ShapeAnalysis, parameter: Value, loss: Value) -> Node | None:
    """Return the first node between a parameter and the loss that passes no gradient back."""
    reached = {parameter}
    for node in ancestors([loss], inputs=flow.data_inputs):
        if not reached.isdisjoint(flow.data_inputs(node)):
            smooth = [value for value in node.outputs if flow.carries_gradient(shapes, value)]
            if node.op_type in STAIRCASES or len(smooth) < len(node.outputs):
                return node
            reached.update(smooth)
    return None


def freezing_advice(node: Node, parameters: Sequence[Value], spellings: Mapping[str, Sequence[str]]) -> str:
    """`spellings` has, for each parameter, all the names by which a glob would reach it."""
    upstream = set(flow.data_inputs(node))
    for ancestor in ancestors(flow.data_inputs(node), inputs=flow.data_inputs):
        upstream.update(flow.data_inputs(ancestor))
    blocked = [value.name for value in parameters if value in upstream]
    free = [value.name for value in parameters if value not in upstream]
    freeze = _flags("--freeze", blocked, [other for name in free for other in spellings[name]])
    train = _flags("--trainable", free, [other for name in blocked for other in spellings[name]])
    if not free:
        return f"Every parameter lies behind it, so {freeze} would leave none; --trainable can name others."
    return f"Avoid it with {freeze}, or with {train}."


def _flags(flag: str, names: Sequence[str], others: Collection[str]) -> str:
    """Return flags that select `names` and none of `others`, by shared prefixes if there are many."""
    patterns = names
    if len(names) > _MOST_FLAGS:
        patterns = _prefix_patterns(names, others)
    flags = " ".join(f"{flag} {shlex.quote(pattern)}" for pattern in patterns[:_MOST_FLAGS])
    if len(patterns) > _MOST_FLAGS:
        flags += f" (and {len(patterns) - _MOST_FLAGS} more)"
    return flags


def _prefix_patterns(names: Sequence[str], others: Collection[str]) -> list[str]:
    """Return a glob for each group of names with a prefix that none of `others` has."""
    taken = {other[:length] for other in others for length in range(len(other) + 1)}
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_shortest_free_prefix(name, taken), []).append(name)
    patterns = []
    for group in groups.values():
        if len(group) == 1:
            patterns.append(group[0])
        else:
            patterns.append(f"{_common_prefix(group)}*")
    return patterns


def _common_prefix(names: Sequence[str]) -> str:
    prefix = names[0]
    while not all(name.startswith(prefix) for name in names):
        prefix = prefix[:-1]
    return prefix


def _shortest_free_prefix(name: str, taken: Collection[str]) -> str:
    for length in range(1, len(name)):
        if name[:length] not in taken:
            return name[:length]
    return name
