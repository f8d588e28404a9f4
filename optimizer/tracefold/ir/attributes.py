"""Making and comparing the attributes of nodes."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from tracefold.ir.graph import Attr, AttributeType, Graph, Node
from tracefold.weights.weight import Weight


def attr(node: Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    if attribute is None:
        return default
    return attribute.value


def attrs(node: Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def make_attribute(name: str, value: Any) -> Attr:
    if isinstance(value, Weight):
        return Attr(name, AttributeType.TENSOR, value)
    if isinstance(value, np.ndarray):
        return Attr(name, AttributeType.TENSOR, Weight.from_array(value))
    if isinstance(value, Graph):
        return Attr(name, AttributeType.GRAPH, value)
    if isinstance(value, list | tuple | range):
        return _list_attribute(name, tuple(value))
    if isinstance(value, str):
        return Attr(name, AttributeType.STRING, value)
    if isinstance(value, float | np.floating):
        return Attr(name, AttributeType.FLOAT, float(np.float32(value)))
    return Attr(name, AttributeType.INT, int(value))


def _list_attribute(name: str, items: tuple[Any, ...]) -> Attr:
    if any(isinstance(item, str) for item in items):
        return Attr(name, AttributeType.STRINGS, items)
    if any(isinstance(item, float | np.floating) for item in items):
        return Attr(name, AttributeType.FLOATS, tuple(np.array(items, np.float32).tolist()))
    return Attr(name, AttributeType.INTS, tuple(map(int, items)))


def constant_weight(attribute: Attr) -> Weight | None:
    """Return the tensor that a Constant node with this attribute gives, if it is dense and known."""
    kind, value = attribute.type, attribute.value
    if value is None or isinstance(value, Weight):
        return value
    dims, items = [], [value]
    if isinstance(value, tuple):
        dims, items = [len(value)], list(value)
    if kind in (AttributeType.FLOAT, AttributeType.FLOATS):
        proto = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=dims, float_data=items)
    elif kind in (AttributeType.INT, AttributeType.INTS):
        proto = onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=dims, int64_data=items)
    elif kind in (AttributeType.STRING, AttributeType.STRINGS):
        strings = [item.encode(errors="surrogateescape") for item in items]
        proto = onnx.TensorProto(data_type=onnx.TensorProto.STRING, dims=dims, string_data=strings)
    else:
        return None
    return Weight.from_proto(proto, [])


def attribute_key(node: Node, but_subgraphs: bool = False) -> Hashable:
    """Return a key that is equal for nodes with equal attributes. Subgraphs are equal only to themselves."""
    attributes = node.attributes
    if not attributes:
        return ()
    names = [name for name in sorted(attributes) if not (but_subgraphs and isinstance(attributes[name].value, Graph))]
    return tuple([(name, _hashable(attributes[name].value)) for name in names])


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return struct.pack("f", value)  # by its bits, which tell 0.0 from -0.0
    if isinstance(value, tuple):
        if not value or isinstance(value[0], int | str):
            return value
        return tuple(map(_hashable, value))
    if isinstance(value, Weight):
        return (value.dtype, value.dims, value.digest())
    if isinstance(value, Message):
        return value.SerializeToString()
    return id(value)
