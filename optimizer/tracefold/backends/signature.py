"""The inputs and outputs of a program, for backends that know them only by position."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tracefold.errors import TracefoldError

if TYPE_CHECKING:
    from tracefold.storage.reader import ModelFile

_FILE = "signature.json"


class Signature(NamedTuple):
    """The inputs that have no default, and the outputs with their numpy types, in order."""

    inputs: list[str]
    outputs: list[tuple[str, str]]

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
        return Signature([each.name for each in required(graph)], [(out.name, types[out.name]) for out in graph.output])

    @staticmethod
    def read(folder: Path) -> Signature:
        return Signature(*json.loads((folder / _FILE).read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self), encoding="ascii")

    def arguments(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Return the inputs in order."""
        if len(inputs) > len(self.inputs):
            name = min(inputs.keys() - self.inputs)
            raise TracefoldError(f"the input {name!r} cannot be given, as this backend compiles its default in")
        return [inputs[name] for name in self.inputs]
