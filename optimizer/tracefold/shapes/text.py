"""Short texts for names, types, tensors and attributes."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from tracefold.ir.graph import Graph
from tracefold.shapes.facts import PLAIN, Facts
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_MOST_SHOWN = 12  # items of a tensor or a list
_LEADING = 4  # items that are shown of a larger tensor


def dtype_text(dtype: int) -> str:
    if 0 < dtype <= max(DataType):
        return DataType(dtype).name.lower()
    return "?"


def type_text(proto: onnx.TypeProto) -> str:
    """Spell out a declared type. Fingerprints hash this text, so it must never change."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        text = dtype_text(tensor.elem_type)
        if tensor.HasField("shape"):
            text += f"[{','.join(map(_dim_text, tensor.shape.dim))}]"
        return text
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}({type_text(getattr(proto, kind).elem_type)})"
    if kind == "map_type":
        return f"map({dtype_text(proto.map_type.key_type)},{type_text(proto.map_type.value_type)})"
    return "?"


def _dim_text(dim: onnx.TensorShapeProto.Dimension) -> str:
    if dim.HasField("dim_value"):
        return str(dim.dim_value)
    return str(dim.dim_param) or "?"


def facts_text(facts: Facts) -> str:
    if facts.container is not None:
        return type_text(onnx.TypeProto.FromString(facts.container))
    text = dtype_text(facts.dtype)
    if facts.shape is not None:
        text += f"[{','.join(map(str, facts.shape))}]"
    return text


def format_tensor(weight: Weight) -> str:
    if weight.size <= _MOST_SHOWN and max(weight.dims, default=0) <= _MOST_SHOWN:
        return _item_text(weight.numpy())
    items = [*map(_item_text, _leading_items(weight)), "..."]
    return f"[{', '.join(items)}] ({'x'.join(map(str, weight.dims))})"


def _leading_items(weight: Weight) -> Array:
    """Return a tensor's first items, if possible without reading the rest."""
    if weight.payload is not None and weight.dtype in PLAIN:
        data = spans.read(weight.payload, 0, _LEADING * weight.dtype.bitwidth // 8)
        return np.frombuffer(data, weight.dtype.numpy())
    return weight.numpy().ravel()[:_LEADING]


def _item_text(item: Any) -> str:
    if isinstance(item, np.ndarray):
        if item.ndim == 0:
            return _item_text(item[()])
        return f"[{', '.join(map(_item_text, item))}]"
    if isinstance(item, bytes):
        return repr(item[:40].decode(errors="replace"))
    return str(item).lower()


def format_attribute(value: Any) -> str:
    if isinstance(value, tuple):
        shown = [format_attribute(item) for item in value[:_MOST_SHOWN]]
        if len(value) > _MOST_SHOWN:
            shown.append("...")
        return f"[{', '.join(shown)}]"
    if isinstance(value, Weight):
        return format_tensor(value)
    if isinstance(value, Graph):
        return f"<graph of {len(value)} nodes>"
    if isinstance(value, float):
        return str(np.float32(value))
    if isinstance(value, int | str):
        return repr(value)
    return "<...>"
