"""Reads declared types, and asks the onnx package to infer the ops that have no shape rule here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import onnx

from tracefold.ir.graph import Node
from tracefold.ir.semantics import signature
from tracefold.ir.traits import names
from tracefold.shapes.dims import Dim, Shape
from tracefold.shapes.facts import MOST_VALUES, Op
from tracefold.storage.encode import write_attribute
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

# onnxruntime does not hold an op to the shape that the onnx package infers for it. So sizes are taken only for the
# ops on which tests/shapes/test_shapes.py finds the two to agree, ranks for a few more, and types alone for the rest.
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
    """A type as a model declares it. `container` is the serialized type of a sequence, optional or map."""

    dtype: DataType = DataType.UNDEFINED
    shape: tuple[int | str | None, ...] | None = None
    container: bytes | None = None


class OutputType(NamedTuple):
    """The inferred type of a node's output, with None for each size that is unknown."""

    dtype: DataType = DataType.UNDEFINED
    sizes: Sequence[Dim | None] | None = None
    container: bytes | None = None


class _Input(NamedTuple):
    """What the onnx package is told about one input."""

    type: Declared
    data: bytes | None  # the serialized tensor of a small constant


def read_type(proto: onnx.TypeProto) -> Declared:
    """Read a declared type. Negative sizes, `?` and empty names mean nothing."""
    if not proto.HasField("tensor_type"):
        return Declared(container=_without_shapes(proto).SerializeToString() or None)
    tensor = proto.tensor_type
    dtype = DataType.of(tensor.elem_type)
    if not tensor.HasField("shape"):
        return Declared(dtype)
    return Declared(dtype, tuple(map(_read_size, tensor.shape.dim)))


def fits(sizes: Sequence[int], declared: Sequence[int | str | None] | None) -> bool:
    """Return whether a declared shape admits these sizes. None admits any."""
    if declared is None:
        return True
    pairs = zip(sizes, declared, strict=False)
    return len(sizes) == len(declared) and all(size == fixed for size, fixed in pairs if isinstance(fixed, int))


def _read_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        if dim.dim_value < 0:
            return None
        return dim.dim_value
    name = str(dim.dim_param)
    if name in ("", "?", "-1", "None"):
        return None
    return name


def _without_shapes(proto: onnx.TypeProto) -> onnx.TypeProto:
    copy = inner = onnx.TypeProto()
    copy.CopyFrom(proto)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return copy


def infer_with_onnx(op: Op, version: int) -> list[OutputType]:
    """Return each output's type, and its sizes as far as they can be trusted; an empty list if onnx cannot tell."""
    labels: dict[Dim, str] = {}
    inputs: list[_Input | None] = []
    for value in op.node.inputs:
        if value is None:
            inputs.append(None)
            continue
        facts = op.facts_of(value)
        if facts.dtype == DataType.UNDEFINED and facts.container is None:
            return []
        declared = Declared(facts.dtype, _labelled(facts.shape, labels), facts.container)
        inputs.append(_Input(declared, _small_data(op.constant_of(value))))
    results = _ask(anonymous_proto(op.node).SerializeToString(), version, tuple(inputs))
    sizes = {label: size for size, label in labels.items()}
    return [OutputType(result.dtype, _trusted_sizes(op.node, result, sizes), result.container) for result in results]


def anonymous_proto(node: Node) -> onnx.NodeProto:
    """Return a node with its values named by position, so that equal nodes share one cached answer."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend(f"i{index}" if value else "" for index, value in enumerate(node.inputs))
    proto.output.extend(f"o{index}" if value.name else "" for index, value in enumerate(node.outputs))
    for attribute in node.attributes.values():
        write_attribute(attribute, proto.attribute.add(), None)
    return proto


def _labelled(shape: Shape | None, labels: dict[Dim, str]) -> tuple[int | str, ...] | None:
    """Return a shape with a name for each dynamic size. New names are entered in `labels`."""
    if shape is None:
        return None
    sizes: list[int | str] = []
    for size in shape:
        if isinstance(size, int):
            sizes.append(size)
        else:
            sizes.append(labels.setdefault(size, f"d{len(labels)}"))
    return tuple(sizes)


def _small_data(weight: Weight | None) -> bytes | None:
    if weight is None or weight.size > MOST_VALUES:
        return None
    return weight.to_proto().SerializeToString()


def _trusted_sizes(node: Node, result: Declared, labelled: Mapping[str, Dim]) -> list[Dim | None] | None:
    if result.shape is None or node.domain:
        return None
    if node.op_type in SIZES_TRUSTED:
        return [labelled.get(size) if isinstance(size, str) else size for size in result.shape]
    if node.op_type in RANK_TRUSTED:
        return [None] * len(result.shape)
    return None


@lru_cache(maxsize=1024)
def _ask(serialized: bytes, version: int, inputs: tuple[_Input | None, ...]) -> list[Declared]:
    node = onnx.NodeProto.FromString(serialized)
    found = signature(node.op_type, node.domain, version)
    assert found is not None
    types, data = {}, {}
    for name, entry in zip(node.input, inputs, strict=True):
        if entry is None:
            continue
        if entry.type.container is None:
            types[name] = onnx.helper.make_tensor_type_proto(entry.type.dtype, entry.type.shape)
        else:
            types[name] = onnx.TypeProto.FromString(entry.type.container)
        if entry.data is not None:
            data[name] = onnx.TensorProto.FromString(entry.data)
    opsets = [onnx.helper.make_opsetid(node.domain, version)]
    try:
        results = onnx.shape_inference.infer_node_outputs(found.schema, node, types, data, opset_imports=opsets)
    except Exception:  # C++ exceptions of many classes, all meaning that the node is not understood
        return []
    return [read_type(results.get(name, onnx.TypeProto())) for name in node.output]
