"""The inputs and outputs of a program, for backends that know them only by position."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracefold.errors import TracefoldError

if TYPE_CHECKING:
    import onnx

    from tracefold.storage.reader import ModelFile
    from tracefold.weights.blocks import Array

_FILE = "signature.json"


class Signature(NamedTuple):
    """The inputs that have no default, and the outputs with their numpy types, in order."""

    inputs: list[str]
    outputs: list[tuple[str, str]]
    table_sizes: dict[str, int]  # by the input that is looked up in the table

    @staticmethod
    def of(model: ModelFile, backend: str) -> Signature:
        """Return a model's signature. It must consist of tensors of numpy's own numeric types."""
        from tracefold.runtime.feeds import required
        from tracefold.shapes.fallback import read_type
        from tracefold.shapes.text import type_text

        graph, types = model.lazy.proto.graph, {}
        for info in (*required(graph), *graph.output):
            dtype = read_type(info.type).dtype
            if not dtype or dtype.numpy().kind not in "biuf" or dtype.numpy().isbuiltin != 1:
                cause = f"{info.name!r} is a {type_text(info.type)}, which tracefold cannot exchange with {backend}"
                raise TracefoldError(cause, file=model.label, hint="Use the backend onnxruntime.")
            types[info.name] = dtype.numpy().name
        for info in required(graph):
            if read_type(info.type).shape is None:
                cause = f"{backend} needs the rank of the input {info.name!r}"
                raise TracefoldError(cause, file=model.label, hint="Declare it with `optimize --input-shape`.")
        outputs = [(info.name, types[info.name]) for info in graph.output]
        return Signature([info.name for info in required(graph)], outputs, _table_sizes(graph))

    @staticmethod
    def read(folder: Path) -> Signature:
        return Signature(*json.loads((folder / _FILE).read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self), encoding="ascii")

    def check_indices(self, name: str, array: Array) -> None:
        """Refuse indices outside their table, for which these backends give zeros, read other memory or crash."""
        size = self.table_sizes.get(name)
        if size is not None and array.size and not -size <= array.min() <= array.max() < size:
            raise TracefoldError(f"the input {name!r} has an index outside its table of {size:,} rows")

    def arguments(self, inputs: Mapping[str, Any], upload: Callable[[str, Array], Any]) -> list[Any]:
        """Return the inputs in order. Those that are still arrays go through `upload`."""
        if len(inputs) > len(self.inputs):
            name = min(inputs.keys() - self.inputs)
            raise TracefoldError(f"the input {name!r} cannot be given, as this backend compiles its default in")
        given = ((name, inputs[name]) for name in self.inputs)
        return [upload(name, value) if isinstance(value, np.ndarray) else value for name, value in given]


def _table_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the size of the smallest table in which a Gather looks up each input, or a view of it."""
    from tracefold.ir.traits import VIEWS

    shapes = {info.name: [axis.dim_value for axis in info.type.tensor_type.shape.dim] for info in graph.input}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    source = {info.name: info.name for info in graph.input}
    sizes: dict[str, int] = {}
    for node in (node for node in graph.node if not node.domain):
        if node.op_type in VIEWS and node.input[0] in source:
            source[node.output[0]] = source[node.input[0]]
        elif node.op_type == "Gather" and node.input[1] in source:
            name, shape = source[node.input[1]], shapes.get(node.input[0], [])
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            if -len(shape) <= axis < len(shape) and shape[axis] > 0:
                sizes[name] = min(shape[axis], sizes.get(name, shape[axis]))
    return sizes
