"""Drops what exporters note down about a graph's parts: their doc strings and their metadata.

The model's own doc string and metadata, such as its licence or its class names, are always kept.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message

from tracefold.ir.graph import AttributeType
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights import markers, spans
from tracefold.weights.weight import Weight

_Proto = TypeVar("_Proto", bound=Message)
_Test = Callable[[str, str], bool]  # of a note's key and text; a doc string has the key ""

PLACEMENT_KEY = "layer_ann"  # onnxruntime assigns a node to a device by it.
_KEPT_KEYS = {PLACEMENT_KEY, "namespace", "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"}
_TRACE_KEY = re.compile(r"stack_?trace|trace_?back|call_?s(ite|tack)|source_(file|loc)|debug_info|fx_node", re.I)
_SOURCE_FILE = r"\.(py|pyx|ipynb|cc|cpp|cu|jl|lua|rs|cs|java)"
_TRACE_TEXT = re.compile(
    r'", line \d'  # a Python traceback
    rf"|{_SOURCE_FILE}[(:]\d|>\(\d+\): "  # TorchScript's `net.py(7): forward` and `<stdin>(7): forward`
    rf"|[/\\][\w.-]+{_SOURCE_FILE}\b"
    r"|/(home|Users|root|tmp|mnt|opt|usr|var)/|:\\"  # an absolute path
    r"|converted from \S*[/\\]"  # tf2onnx names the saved model
)
_CHILDREN: dict[type, tuple[str, ...]] = {
    onnx.ModelProto: ("graph", "functions", "training_info"),
    onnx.TrainingInfoProto: ("initialization", "algorithm"),
    onnx.FunctionProto: ("node", "value_info", "attribute_proto"),
    onnx.GraphProto: ("node", "input", "output", "value_info", "initializer", "sparse_initializer"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "tensors", "g", "graphs", "sparse_tensor", "sparse_tensors"),
    onnx.SparseTensorProto: ("values", "indices"),
}
_WITHOUT_NOTES = (onnx.ModelProto, onnx.TrainingInfoProto, onnx.SparseTensorProto)


def drop_stack_traces(model: Model) -> None:
    """Drop the notes that hold stack traces, source lines or local paths. The names of modules stay."""
    _drop(model, _is_trace)


def strip_annotations(model: Model) -> None:
    """Drop all notes but those that onnxruntime acts on."""
    _drop(model, _is_remark)


def drop_metadata_props(model: Model) -> None:
    """Drop the notes that IR versions before 10 have no field for. Doc strings stay."""
    _drop(model, lambda key, _: bool(key))


def _is_trace(key: str, text: str) -> bool:
    return key not in _KEPT_KEYS and bool(_TRACE_KEY.search(key) or _TRACE_TEXT.search(text))


def _is_remark(key: str, text: str) -> bool:
    return key != PLACEMENT_KEY


def _drop(model: Model, is_dropped: _Test) -> None:
    model.header = _cleaned(model.header, is_dropped)
    tables: list[dict[Any, Any]] = [model.declared, model.sparse, model.graph_headers, model.function_headers]
    for table in tables:
        table.update({key: _cleaned(proto, is_dropped) for key, proto in table.items()})
    for root in model.roots():
        for value in all_values(root):
            if value.weight is not None:
                value.weight = _cleaned_weight(value.weight, is_dropped)
        for node in all_nodes(root):
            if node.proto is not None:
                node.proto = _cleaned(node.proto, is_dropped)
            for attribute in node.attributes.values():
                if attribute.type == AttributeType.TENSOR and attribute.value is not None:
                    weight = _cleaned_weight(attribute.value, is_dropped)
                    node.attributes = {**node.attributes, attribute.name: attribute._replace(value=weight)}


def _cleaned_weight(weight: Weight, is_dropped: _Test) -> Weight:
    if weight.kept_proto is None:
        return weight
    proto = _cleaned(weight.kept_proto, is_dropped)
    if proto is weight.kept_proto:
        return weight
    return Weight(weight.dtype, weight.dims, weight.payload, proto)


def _cleaned(proto: _Proto, is_dropped: _Test) -> _Proto:
    """Return a proto without some notes. It is a copy if it has any notes, as the caller's model may share it."""
    if not any(_annotated_parts(proto)):
        return proto
    copy = type(proto)()
    copy.CopyFrom(proto)
    for part in _annotated_parts(copy):
        if is_dropped("", str(part.doc_string)):
            part.ClearField("doc_string")
        entries = getattr(part, "metadata_props", [])
        for index in reversed(range(len(entries))):
            if is_dropped(str(entries[index].key), str(entries[index].value)):
                del entries[index]
    return copy


def _annotated_parts(proto: Any) -> Iterator[Any]:
    """Yield the messages in a proto that have a doc string or metadata."""
    if not isinstance(proto, _WITHOUT_NOTES) and (proto.doc_string or getattr(proto, "metadata_props", None)):
        yield proto
    if names := _CHILDREN.get(type(proto)):
        for field, value in proto.ListFields():
            if field.name in names:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _annotated_parts(child)


def metadata_keys(model: onnx.ModelProto) -> set[str]:
    """Return the keys of the metadata on a model's parts."""
    return {entry.key for part in _annotated_parts(model) for entry in getattr(part, "metadata_props", ())}


def annotation_bytes(model: onnx.ModelProto) -> int:
    """Return how many bytes `strip_annotations` would save."""
    return model.ByteSize() - _cleaned(model, _is_remark).ByteSize()


def layout_digest(lazy: LazyProto) -> str:
    """Return a digest on which two files of one program agree if they are the same bytes. It reads no weights."""
    data = markers.substitute(lazy.proto.SerializeToString(), lazy.payloads, _length)
    external_flag = b"\x01" if lazy.external else b"\x00"
    return spans.digest(data + external_flag)


def _length(payload: spans.Payload) -> bytes:
    return len(payload).to_bytes(8, "little")
