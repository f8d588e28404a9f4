"""Asks the onnx package about one node, for ops that have no rule here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import onnx

from tracefold.ir.graph import Node
from tracefold.ir.semantics import signature
from tracefold.shapes.dims import Dim
from tracefold.shapes.facts import MOST_VALUES, Op
from tracefold.shapes.families import names
from tracefold.storage.encode import write_attribute
from tracefold.weights.datatypes import DataType

# onnxruntime does not hold an op to the shape that the onnx package infers for it. So sizes are taken only for the
# ops on which tests/graph/test_shapes.py finds the two to agree, ranks for a few more, and types alone for the rest.
SIZES_TRUSTED = names(
    "AffineGrid ArgMax ArgMin Attention BatchNormalization Bernoulli BitCast BlackmanWindow Col2Im Compress CumProd "
    "DeformConv DepthToSpace DequantizeLinear Det DynamicQuantizeLinear EyeLike GRU GatherND GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool GridSample HammingWindow HannWindow LSTM LayerNormalization LinearAttention "
    "LpNormalization MaxRoiPool MeanVarianceNormalization MelWeightMatrix Multinomial NonMaxSuppression NonZero OneHot "
    "OptionalGetElement OptionalHasElement QLinearMatMul QuantizeLinear RNN RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike RegexFullMatch ReverseSequence RoiAlign RotaryEmbedding SequenceLength "
    "SpaceToDepth StringConcat StringSplit TensorScatter TfIdfVectorizer TopK Unique"
)
RANK_TRUSTED = names("CenterCropPad DFT MaxUnpool QLinearConv STFT StringNormalizer")


class Declared(NamedTuple):
    dtype: DataType = DataType.UNDEFINED
    shape: tuple[int | str | None, ...] | None = None
    container: bytes | None = None


def read_type(proto: onnx.TypeProto) -> Declared:
    """Read a declared type. Negative sizes, `?` and empty names mean nothing."""
    if not proto.HasField("tensor_type"):
        return Declared(container=_without_shapes(proto).SerializeToString() or None)
    tensor = proto.tensor_type
    try:
        dtype = DataType(tensor.elem_type)
    except ValueError:
        dtype = DataType.UNDEFINED
    if not tensor.HasField("shape"):
        return Declared(dtype)
    sizes = (dim.dim_value if dim.HasField("dim_value") else str(dim.dim_param) for dim in tensor.shape.dim)
    meaningless = ("", "?", "-1", "None")
    return Declared(dtype, tuple(None if s in meaningless or (isinstance(s, int) and s < 0) else s for s in sizes))


def _without_shapes(proto: onnx.TypeProto) -> onnx.TypeProto:
    copy = inner = onnx.TypeProto()
    copy.CopyFrom(proto)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return copy


def infer_with_onnx(op: Op, version: int) -> list[tuple[Declared, Sequence[Dim | None] | None]]:
    """Return each output's type, and its sizes as far as they can be trusted; an empty list if onnx cannot tell."""
    node = op.node
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.output.extend(f"o{index}" if value.name else "" for index, value in enumerate(node.outputs))
    for attribute in node.attributes.values():
        write_attribute(attribute, proto.attribute.add(), None)
    labels: dict[Dim, str] = {}

    def label(size: Dim) -> int | str:
        return size if isinstance(size, int) else labels.setdefault(size, f"d{len(labels)}")

    inputs: list[tuple[Declared, bytes | None] | None] = []
    for value in node.inputs:
        proto.input.append("" if value is None else f"i{len(inputs)}")
        if value is None:
            inputs.append(None)
            continue
        facts, weight = op.facts_of(value), op.constant_of(value)
        if facts.dtype == DataType.UNDEFINED and facts.container is None:
            return []
        shape = None if facts.shape is None else tuple(map(label, facts.shape))
        data = weight.to_proto().SerializeToString() if weight and weight.size <= MOST_VALUES else None
        inputs.append((Declared(facts.dtype, shape, facts.container), data))
    sizes = {name: size for size, name in labels.items()}
    results = _ask(proto.SerializeToString(), version, tuple(inputs))
    return [(result, _trusted_sizes(node, result, sizes)) for result in results]


def _trusted_sizes(node: Node, result: Declared, labelled: Mapping[str, Dim]) -> list[Dim | None] | None:
    if result.shape is None or node.domain:
        return None
    if node.op_type in SIZES_TRUSTED:
        return [labelled.get(size) if isinstance(size, str) else size for size in result.shape]
    if node.op_type in RANK_TRUSTED:
        return [None] * len(result.shape)
    return None


@lru_cache(maxsize=1024)
def _ask(serialized: bytes, version: int, inputs: tuple[tuple[Declared, bytes | None] | None, ...]) -> list[Declared]:
    node = onnx.NodeProto.FromString(serialized)
    found = signature(node.op_type, node.domain, version)
    assert found is not None
    types, data = {}, {}
    for name, entry in zip(node.input, inputs, strict=True):
        if entry is not None:
            (dtype, shape, container), tensor = entry
            types[name] = onnx.TypeProto.FromString(container or b"")
            if container is None:
                types[name] = onnx.helper.make_tensor_type_proto(dtype, shape)
            if tensor is not None:
                data[name] = onnx.TensorProto.FromString(tensor)
    opsets = [onnx.helper.make_opsetid(node.domain, version)]
    try:
        results = onnx.shape_inference.infer_node_outputs(found.schema, node, types, data, opset_imports=opsets)
    except Exception:  # C++ exceptions of many classes, all meaning that the node is not understood
        return []
    return [read_type(results[name]) if name in results else Declared() for name in node.output]
