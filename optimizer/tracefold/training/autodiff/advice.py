"""Explains a missing gradient: which node is in the way, and which flags avoid it."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.training.autodiff import flow
from tracefold.training.autodiff.gradients.elementwise import STAIRCASES

_MOST_FLAGS = 6


def blocking_node(shapes: ShapeAnalysis, parameter: Value, loss: Value) -> Node | None:
    """Return the first node that reads what a parameter decides and passes no gradient back."""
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
    behind = {
        value
        for source in [*ancestors(flow.data_inputs(node), inputs=flow.data_inputs), node]
        for value in flow.data_inputs(source)
    }
    blocked = [value.name for value in parameters if value in behind]
    free = [value.name for value in parameters if value not in behind]
    freeze = _flags("--freeze", blocked, [other for name in free for other in spellings[name]])
    train = _flags("--trainable", free, [other for name in blocked for other in spellings[name]])
    if not free:
        return f"Every parameter lies behind it, so {freeze} would leave none; --trainable can name others."
    return f"Avoid it with {freeze}, or with {train}."


def _flags(flag: str, names: Sequence[str], others: Collection[str]) -> str:
    """Return flags that select `names` and none of `others`, by shared prefixes if there are many."""
    patterns = list(names)
    if len(names) > _MOST_FLAGS:
        taken = {other[:length] for other in others for length in range(len(other) + 1)}
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(next((name[:n] for n in range(1, len(name)) if name[:n] not in taken), name), []).append(
                name
            )
        patterns = [group[0] if len(group) == 1 else f"{_shared_start(group)}*" for group in groups.values()]
    more = len(patterns) - _MOST_FLAGS
    flags = " ".join(f"{flag} {shlex.quote(pattern)}" for pattern in patterns[:_MOST_FLAGS])
    return flags + (f" (and {more} more)" if more > 0 else "")


def _shared_start(names: Sequence[str]) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False)))
