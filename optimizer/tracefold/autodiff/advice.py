"""Explains a missing gradient: which node is in the way, and which flags avoid it."""

from __future__ import annotations

import os.path
import shlex
from collections.abc import Collection, Mapping, Sequence

from tracefold.autodiff import flow
from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.ir.traits import PIECEWISE_CONSTANT
from tracefold.shapes.analysis import ShapeAnalysis

_MOST_FLAGS = 6


def blocking_node(shapes: ShapeAnalysis, parameter: Value, loss: Value) -> Node | None:
    """Return the first node between a parameter and the loss that passes no gradient back."""
    reached = {parameter}
    for node in ancestors([loss], inputs=flow.data_inputs):
        if not reached.isdisjoint(flow.data_inputs(node)):
            smooth = [value for value in node.outputs if flow.carries_gradient(shapes, value)]
            if node.op_type in PIECEWISE_CONSTANT or len(smooth) < len(node.outputs):
                return node
            reached.update(smooth)
    return None


def freezing_advice(node: Node, parameters: Sequence[Value], aliases: Mapping[str, Sequence[str]]) -> str:
    """Return a hint with the flags that keep gradients away from a node.

    `aliases` has, for each parameter, all the names by which a glob would reach it.
    """
    upstream = set(flow.data_inputs(node))
    for ancestor in ancestors(flow.data_inputs(node), inputs=flow.data_inputs):
        upstream.update(flow.data_inputs(ancestor))
    blocked = [value.name for value in parameters if value in upstream]
    free = [value.name for value in parameters if value not in upstream]
    freeze = _flags("--freeze", blocked, [other for name in free for other in aliases[name]])
    train = _flags("--trainable", free, [other for name in blocked for other in aliases[name]])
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
    return [
        group[0] if len(group) == 1 else f"{os.path.commonprefix(group)}*"  # noqa: RUF071 - These are no paths.
        for group in groups.values()
    ]


def _shortest_free_prefix(name: str, taken: Collection[str]) -> str:
    for length in range(1, len(name)):
        if name[:length] not in taken:
            return name[:length]
    return name
