"""What can be told of a model without decoding its graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import onnx

from tracefold.storage.lazy_proto import LazyProto

_DESCRIBING_FIELDS = {
    onnx.ModelProto: ("doc_string", "domain", "model_version", "producer_name", "producer_version"),
    onnx.GraphProto: ("doc_string", "name"),
}


def op_counts(lazy: LazyProto) -> dict[str, int]:
    """Count the ops of a model, in subgraphs and function bodies too. Constants are not ops."""
    counts = Counter[str]()

    def count(nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
                continue
            counts[node.op_type] += 1
            for attribute in node.attribute:
                if attribute.HasField("g") or attribute.graphs:
                    count(inner for graph in (attribute.g, *attribute.graphs) for inner in graph.node)

    count(lazy.proto.graph.node)
    count(node for function in lazy.proto.functions for node in function.node)
    return dict(sorted(counts.items()))


def metadata(lazy: LazyProto) -> dict[str, str]:
    """Return what a model says of itself to its loaders: its metadata entries and its doc string."""
    entries = {str(entry.key): str(entry.value) for entry in lazy.proto.metadata_props}
    if lazy.proto.doc_string:
        entries["doc_string"] = lazy.proto.doc_string
    return entries


def description(models: Sequence[LazyProto]) -> onnx.ModelProto:
    """Return a proto with only what all these models say of themselves and of their main graphs."""
    shared = onnx.ModelProto()
    describe(shared, [model.proto for model in models])
    describe(shared.graph, [model.proto.graph for model in models])
    return shared


def describe(target: Any, protos: Sequence[Any]) -> None:
    """Give a model's or a graph's proto only the describing fields and metadata on which all `protos` agree."""
    first = protos[0]
    for name in _DESCRIBING_FIELDS[type(target)]:
        target.ClearField(name)
        if first.HasField(name) and all(getattr(each, name) == getattr(first, name) for each in protos):
            setattr(target, name, getattr(first, name))
    del target.metadata_props[:]
    target.metadata_props.extend(e for e in first.metadata_props if all(e in each.metadata_props for each in protos))
