"""Short texts for names, types, tensors and attributes."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from tracefold.ir.graph import Graph
from tracefold.shapes.facts import PLAIN, Facts
from tracefold.weights import spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_MOST_SHOWN, _LEADING = 12, 4


def dtype_text(dtype: int) -> str:
    return DataType(dtype).name.lower() if 0 < dtype <= max(DataType) else "?"


def type_text(proto: onnx.TypeProto) -> str:
    """Spell out a declared type. Fingerprints hash this text, so it must never change."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        sizes = (
            str(dim.dim_value) if dim.HasField("dim_value") else str(dim.dim_param) or "?" for dim in tensor.shape.dim
        )
        return dtype_text(tensor.elem_type) + (f"[{','.join(sizes)}]" if tensor.HasField("shape") else "")
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}({type_text(getattr(proto, kind).elem_type)})"
    if kind == "map_type":
        return f"map({dtype_text(proto.map_type.key_type)},{type_text(proto.map_type.value_type)})"
    return "?"


def facts_text(facts: Facts) -> str:
    if facts.container is not None:
        return type_text(onnx.TypeProto.FromString(facts.container))
    return dtype_text(facts.dtype) + ("" if facts.shape is None else f"[{','.join(map(str, facts.shape))}]")


def format_tensor(weight: Weight) -> str:
    if weight.size <= _MOST_SHOWN and max(weight.dims, default=0) <= _MOST_SHOWN:
        return _nested(weight.numpy())
    if weight.payload is not None and weight.dtype in PLAIN:
        leading = np.frombuffer(
            spans.read(weight.payload, 0, _LEADING * weight.dtype.bitwidth // 8), weight.dtype.numpy()
        )
    else:
        leading = weight.numpy().ravel()[:_LEADING]
    return f"[{', '.join([*map(_nested, leading), '...'])}] ({'x'.join(map(str, weight.dims))})"


def _nested(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return f"[{', '.join(map(_nested, item))}]" if item.ndim else _nested(item[()])
    if isinstance(item, bytes):
        return repr(item[:40].decode(errors="replace"))
    return str(item).lower()


def format_attribute(value: Any) -> str:
    if isinstance(value, tuple):
        shown = [*map(format_attribute, value[:_MOST_SHOWN]), *["..."] * (len(value) > _MOST_SHOWN)]
        return f"[{', '.join(shown)}]"
    if isinstance(value, Weight):
        return format_tensor(value)
    if isinstance(value, Graph):
        return f"<graph of {len(value)} nodes>"
    if isinstance(value, float):
        return str(np.float32(value))
    return repr(value) if isinstance(value, int | str) else "<...>"
