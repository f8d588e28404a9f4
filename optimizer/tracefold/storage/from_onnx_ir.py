"""Takes a model of the onnx-ir package. It is imported only for a caller who has one."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir


def serialize(model: object) -> tuple[onnx.ModelProto, dict[str, Path]]:
    """Return a model's proto, and the folder of each of its data files."""
    if not isinstance(model, ir.Model):
        raise TypeError(f"expected a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
    held = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    held += [attr.value for node in model.graph.all_nodes() for attr in node.attributes.values()]
    names = [(tensor, tensor.name) for tensor in held if isinstance(tensor, ir.TensorProtocol)]
    external = [tensor for tensor in held if isinstance(tensor, ir.ExternalTensor)]
    folders = {os.fspath(tensor.location): Path(tensor.base_dir) for tensor in external}
    try:
        return ir.serde.serialize_model(model), folders
    finally:
        for tensor, name in names:  # Serializing renames tensors after their values.
            if tensor.name != name:
                tensor.name = name
