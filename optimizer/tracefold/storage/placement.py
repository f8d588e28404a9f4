"""Decides which tensors may lie in a data file, and which other tools need in the model file itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx

_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_LONGEST_SIZES = 1 << 17  # A longer list of integers is taken for data, not for the sizes of a Split.
_ONE_HOT_READS_INDICES_BEFORE = 11


def movable_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the dense initializers and Constant values whose contents shape inference does not read.

    Shape inference, in onnxruntime too, fails on an external tensor that it has to read. `onnx.checker` reads sparse
    tensors, and `onnx.load` does not look for external data in training graphs or in the defaults of functions.
    """
    graphs, nodes = [model.graph], [node for function in model.functions for node in function.node]
    nodes += model.graph.node
    for node in nodes:  # The list grows by the nodes of subgraphs.
        for graph in _subgraphs(node):
            graphs.append(graph)
            nodes += graph.node
    indices = _one_hot_indices(model, nodes)
    for graph in graphs:
        for tensor in graph.initializer:
            if tensor.name not in indices and not _may_be_sizes(tensor):
                yield tensor
    for node in nodes:
        if node.op_type == "Constant" and indices.isdisjoint(node.output):
            for attribute in node.attribute:
                if attribute.HasField("t") and not _may_be_sizes(attribute.t):
                    yield attribute.t


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _may_be_sizes(tensor: onnx.TensorProto) -> bool:
    """Return whether a tensor's type and shape are those of sizes, which can reach their reader by any route."""
    return tensor.data_type in _INDEX_TYPES and len(tensor.dims) <= 1 and math.prod(tensor.dims) <= _LONGEST_SIZES


def _one_hot_indices(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """Return the names of the indices of OneHot's first version, which reads them during shape inference."""
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version < _ONE_HOT_READS_INDICES_BEFORE:
            return {node.input[0] for node in nodes if node.op_type == "OneHot" and node.input}
    return set()
