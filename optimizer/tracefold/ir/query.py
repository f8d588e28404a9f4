"""Small questions about nodes and values."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from tracefold.errors import TracefoldError, suggest
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_graphs, all_nodes
from tracefold.weights.weight import Weight

_SCOPES = "pkg.torch.onnx.name_scopes"  # "['', 'encoder', 'encoder.dense', 'linear']"


def name_of(value: Value) -> str:
    return value.name


def describe(node: Node) -> str:
    if node.name:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that gives {node.outputs[0].name!r}"


def module_path(node: Node) -> str:
    """Return the module in which a node was traced, such as `encoder.layer.0.dense`."""
    if node.proto is not None and node.proto.metadata_props:
        scopes = [entry.value for entry in node.proto.metadata_props if entry.key == _SCOPES]
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            return str(ast.literal_eval(scopes[0])[-2])
    parts: list[str] = []
    for scope in node.name.strip("/").split("/")[:-1]:
        if parts and scope.startswith(f"{parts[-1]}."):  # A Sequential's items repeat its name: layer1/layer1.0
            parts.pop()
        parts.append(scope)
    return ".".join(parts)


def constant(model: Model, value: Value | None) -> Weight | None:
    """Return a value's tensor if nothing can change it: not an input's default, and not pinned."""
    if value is None or value.weight is None or value.is_graph_input or value in model.pinned:
        return None
    return value.weight


def is_constant_node(node: Node) -> bool:
    return node.op_type == "Constant" and not node.domain


def is_identity(node: Node) -> bool:
    return node.op_id == ("", "Identity", "") and len(node.inputs) == len(node.outputs) == 1 and None not in node.inputs


def before_identities(value: Value) -> Value:
    while value.producer is not None and is_identity(value.producer):
        [value] = reads(value.producer)
    return value


def sole_user(value: Value) -> Node | None:
    if value.use_count != 1 or value.is_graph_output:
        return None
    return value.readers()[0]


def reads(node: Node) -> list[Value]:
    """Return a node's inputs, and the outer values that its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for graph in node.subgraphs:
        inside = set(all_graphs(graph))
        for inner in all_nodes(graph):
            values += [value for value in inner.inputs if value is not None and value.graph not in inside]
    return values


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Match a name against globs. A name also matches itself, whatever brackets it holds."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def require_matches(flag: str, patterns: Iterable[str], names: list[str], what: str, file: str) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise TracefoldError(f"{flag} {pattern!r} matches no {what}", file=file, hint=suggest(pattern, names))
