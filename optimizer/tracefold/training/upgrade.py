"""Brings a model to an opset that has the ops which gradients are written in."""

from __future__ import annotations

import onnx
import onnx.version_converter

from tracefold.errors import TracefoldError, brief
from tracefold.graph.builder import make_attribute
from tracefold.graph.query import attr
from tracefold.storage import wire
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.model import Model, all_nodes
from tracefold.storage.skeleton import Skeleton

LEAST_OPSET = 18
_TARGET_OPSET, _TARGET_IR_VERSION = 20, 9  # It has Gelu.


def upgrade(model: Model) -> Model:
    """Return the model itself if its opset will do, and otherwise a converted copy."""
    if model.opset >= LEAST_OPSET:
        return model
    skeleton = encode(model)
    proto, graph = skeleton.proto, skeleton.proto.graph
    proto.ir_version = max(proto.ir_version, _TARGET_IR_VERSION)
    # The converter would read large and sparse weights, so it sees them as inputs. It drops functions.
    held = onnx.GraphProto(sparse_initializer=graph.sparse_initializer, input=graph.input)
    small: list[onnx.TensorProto] = []
    for tensor in graph.initializer:
        is_marker = len(wire.resolve(tensor.raw_data, skeleton.payloads)) != len(tensor.raw_data)
        (held.initializer if is_marker else small).append(tensor)
    stand_ins = [(t.name, t.data_type, t.dims) for t in held.initializer]
    stand_ins += [(s.values.name, s.values.data_type, s.dims) for s in held.sparse_initializer]
    inputs = {info.name for info in graph.input}
    graph.input.extend(onnx.helper.make_tensor_value_info(*entry) for entry in stand_ins if entry[0] not in inputs)
    for name in ("initializer", "sparse_initializer", "value_info"):
        graph.ClearField(name)
    graph.initializer.extend(small)
    try:
        converted = onnx.version_converter.convert_version(proto, _TARGET_OPSET)
    except Exception as error:  # C++ exceptions of many classes
        cause = f"its training step cannot be converted from opset {model.opset} to {_TARGET_OPSET}: {brief(error)}"
        raise TracefoldError(cause, file=model.label, hint=f"Export it at opset {LEAST_OPSET} or later.") from error
    for name in ("input", "value_info"):
        converted.graph.ClearField(name)
    converted.graph.MergeFrom(held)
    converted.ir_version = proto.ir_version
    if not converted.functions:
        converted.functions.extend(proto.functions)
    result = decode(Skeleton(converted, skeleton.payloads, skeleton.external), model.label)
    if model.opset < 11:
        _keep_old_resizing(result)
    return result


def _keep_old_resizing(model: Model) -> None:
    """The converter leaves Upsample and the first Resize with the later defaults, which sample elsewhere."""
    for node in all_nodes(model.graph):
        if node.op_type == "Resize" and not node.domain and attr(node, "coordinate_transformation_mode") is None:
            node.attributes.add(make_attribute("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(make_attribute("nearest_mode", "floor"))
            del model.node_protos[node]
