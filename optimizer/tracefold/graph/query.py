"""Small questions about nodes and values."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir
from google.protobuf.message import Message

from tracefold.errors import TracefoldError, suggest
from tracefold.storage.model import Model, all_graphs, all_nodes, subgraphs, weight_of
from tracefold.storage.weights import Weight


def attr(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.data.get(name)
    return default if attribute is None else attribute.value


def attrs(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def attribute_key(node: ir.Node) -> Hashable:
    """Return a key that is equal for nodes with equal attributes. Subgraphs are equal only to themselves."""
    attributes = node.attributes.data
    return tuple([(name, _hashable(attributes[name].value)) for name in sorted(attributes)]) if attributes else ()


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return struct.pack("f", value)  # 0.0 == -0.0
    if isinstance(value, tuple):
        return value if not value or isinstance(value[0], int | str) else tuple(map(_hashable, value))
    if isinstance(value, Weight):
        return (value.dtype, value.dims, value.digest())
    return value.SerializeToString() if isinstance(value, Message) else id(value)


def name_of(value: ir.Value) -> str:
    return value.name or ""


def constant(model: Model, value: ir.Value | None) -> Weight | None:
    """Return a value's tensor if nothing can change it: not an input's default, and not pinned."""
    if value is None or value.const_value is None or value.is_graph_input() or value in model.pinned:
        return None
    return weight_of(value)


def is_constant_node(node: ir.Node) -> bool:
    return node.op_type == "Constant" and not node.domain


def use_count(value: ir.Value) -> int:
    """Count the readers of a value; being a graph output counts as one."""
    return len(value._uses) + value.is_graph_output()  # `uses()` copies, which is quadratic for a popular constant.


def sole_user(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if use_count(value) == 1 and not value.is_graph_output() else None


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        inside = set(all_graphs(graph))
        values += [v for n in all_nodes(graph) for v in n.inputs if v is not None and v.graph not in inside]
    return values


def op_counts(model: Model) -> dict[str, int]:
    """Count the ops in a model's file, in subgraphs and function bodies too. Constants are not ops."""
    counts: dict[str, int] = {}
    for root in model.roots():
        for node in all_nodes(root):
            if not is_constant_node(node):
                counts[node.op_type] = counts.get(node.op_type, 0) + 1
    return dict(sorted(counts.items()))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Match a name against globs. A name also matches itself, whatever brackets it holds."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def require_matches(flag: str, patterns: Iterable[str], names: list[str], what: str, file: str) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise TracefoldError(f"{flag} {pattern!r} matches no {what}", file=file, hint=suggest(pattern, names))
