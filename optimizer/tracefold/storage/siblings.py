"""Tells, without decoding them, that two models differ only in the values of their initializers."""

from __future__ import annotations

import onnx

from tracefold.errors import TracefoldError
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile
from tracefold.weights import markers, spans
from tracefold.weights.weight import Weight


def skeleton(lazy: LazyProto) -> str:
    """Return a digest of all but the model's description and the values of its main graph's initializers."""
    proto = onnx.ModelProto()
    proto.CopyFrom(lazy.proto)
    proto.ClearField("doc_string")
    proto.ClearField("metadata_props")
    proto.graph.ClearField("initializer")
    for tensor in lazy.proto.graph.initializer:
        proto.graph.initializer.add(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    data = proto.SerializeToString(deterministic=True)
    return spans.digest(markers.substitute(data, lazy.payloads, lambda payload: spans.digest(payload).encode()))


def initializers(file: ModelFile) -> dict[str, Weight]:
    lazy = file.lazy
    try:
        return {tensor.name: Weight.from_proto(tensor, lazy.payloads) for tensor in lazy.proto.graph.initializer}
    except TracefoldError as error:
        error.file = file.label
        raise
