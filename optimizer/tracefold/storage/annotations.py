"""Removes what exporters note down about a graph's parts."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from tracefold.storage.lazy_proto import LazyProto, tensors
from tracefold.weights import markers, spans

_Annotated = onnx.GraphProto | onnx.FunctionProto | onnx.NodeProto | onnx.ValueInfoProto | onnx.TensorProto
_PLACEMENT_KEY = "layer_ann"  # onnxruntime assigns a node to a device by it.


def strip_annotations(model: onnx.ModelProto) -> None:
    """Remove all doc strings and metadata but the model's own."""
    _strip_graph(model.graph)
    for function in model.functions:
        _strip([function, *function.value_info])
        _strip_nodes(function.node)
        _strip_attributes(function.attribute_proto)
    _strip(tensors(model))


def annotation_bytes(model: onnx.ModelProto) -> int:
    stripped = onnx.ModelProto()
    stripped.CopyFrom(model)
    strip_annotations(stripped)
    return model.ByteSize() - stripped.ByteSize()


def _strip_graph(graph: onnx.GraphProto) -> None:
    _strip([graph, *graph.input, *graph.output, *graph.value_info])
    _strip_nodes(graph.node)


def _strip_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        placements = [entry.value for entry in node.metadata_props if entry.key == _PLACEMENT_KEY]
        _strip([node])
        for placement in placements:
            node.metadata_props.add(key=_PLACEMENT_KEY, value=placement)
        _strip_attributes(node.attribute)


def _strip_attributes(attributes: Iterable[onnx.AttributeProto]) -> None:
    for attribute in attributes:
        attribute.ClearField("doc_string")
        if attribute.HasField("g"):
            _strip_graph(attribute.g)
        for graph in attribute.graphs:
            _strip_graph(graph)


def _strip(parts: Iterable[_Annotated]) -> None:
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")


def layout_digest(lazy: LazyProto) -> str:
    """Return a digest on which two files of one program agree if they are the same bytes. It reads no weights."""
    data = markers.substitute(lazy.proto.SerializeToString(), lazy.payloads, _length)
    external_flag = b"\x01" if lazy.external else b"\x00"
    return spans.digest(data + external_flag)


def _length(payload: spans.Payload) -> bytes:
    return len(payload).to_bytes(8, "little")
