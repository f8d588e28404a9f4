"""A model's proto whose large tensors are references, and how to write it out."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from tracefold.errors import TracefoldError
from tracefold.storage import copying, wire
from tracefold.storage.placement import movable_tensors
from tracefold.weights import markers, spans
from tracefold.weights.spans import Payload

INLINE_LIMIT = 2**31 - 1  # protobuf's largest message
_PAGE = 4096  # onnx.proto recommends such offsets, so that a runtime can map a tensor into memory.
_LEAST_MAPPED = 16 * _PAGE  # Padding smaller tensors to a page would bloat the file.
_ALIGNMENT = 16


@dataclass
class LazyProto:
    """A model's proto in which each large tensor is a marker, and the payloads that the markers index."""

    proto: onnx.ModelProto
    payloads: list[Payload] = field(default_factory=list)
    external: bool = False  # whether the weights belong in a side file even if they would fit inline

    def _serialized(self) -> bytes:
        try:
            return self.proto.SerializeToString()
        except EncodeError as error:
            cause = "the model passes protobuf's limit of 2 GB, even without the weights that can lie in a data file"
            raise TracefoldError(cause, hint="Store its large tensors as raw_data, or split the model.") from error

    def _inline_pieces(self) -> list[Payload]:
        return wire.splice(self._serialized(), self.payloads, wire.inline)

    def size(self) -> int:
        """Return the size of the model as a single file."""
        return sum(map(len, self._inline_pieces()))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        buffer.writelines(chunk for piece in self._inline_pieces() for chunk in spans.chunks(piece))
        return buffer.getvalue()

    def to_proto(self) -> onnx.ModelProto:
        """Return an ordinary proto, with every weight read into memory."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        for tensor in tensors(proto):
            if tensor.HasField("raw_data"):
                tensor.raw_data = bytes(spans.read(markers.resolve(tensor.raw_data, self.payloads)))
        return proto

    def write(self, path: Path, data_name: str | None = None) -> list[Path]:
        """Write the model, and its data file beside it if it needs one. Return the files, the model last."""
        if not self.external:
            pieces = self._inline_pieces()
            if sum(map(len, pieces)) <= INLINE_LIMIT:
                return [_write_file(path, pieces)]
        pieces, data = self._split(data_name or f"{path.name}.data")
        written = []
        if data.pieces:
            written.append(_write_file(path.with_name(data.name), data.pieces))
        written.append(_write_file(path, pieces))
        return written

    def _split(self, data_name: str) -> tuple[list[Payload], _DataFile]:
        """Return the pieces of the model file, and a data file with the tensors that may lie there."""
        data = _DataFile(data_name)
        movable = Counter(tensor.raw_data for tensor in movable_tensors(self.proto))
        staying = Counter(tensor.raw_data for tensor in tensors(self.proto)) - movable
        inline = {id(markers.resolve(raw_data, self.payloads)) for raw_data in staying if markers.is_marker(raw_data)}

        def place(payload: Payload) -> list[Payload]:
            if id(payload) in inline:
                return wire.inline(payload)
            return data.place(payload)

        pieces = wire.splice(self._serialized(), self.payloads, place)
        if sum(map(len, pieces)) > INLINE_LIMIT:  # No tool could open that, so every large tensor has to move.
            pieces = wire.splice(self._serialized(), self.payloads, data.place)
        return pieces, data


def _write_file(path: Path, pieces: list[Payload]) -> Path:
    with path.open("wb") as file:
        copying.write(pieces, file)
    return path


class _DataFile:
    """The pieces of a data file that is being laid out."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pieces: list[Payload] = []
        self._size = 0
        self._offsets: dict[object, int] = {}

    def place(self, payload: Payload) -> list[Payload]:
        """Give a payload its place in the file, and return the tensor fields that point there."""
        key = id(payload) if isinstance(payload, bytes) else payload  # Hashing bytes would read them all.
        if key not in self._offsets:
            self._offsets[key] = self._append(payload)
        fields = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
        for name, value in (("location", self.name), ("offset", self._offsets[key]), ("length", len(payload))):
            fields.external_data.add(key=name, value=str(value))
        return [fields.SerializeToString()]

    def _append(self, payload: Payload) -> int:
        """Add a payload at the next aligned offset, and return that."""
        alignment = _PAGE if len(payload) >= _LEAST_MAPPED else _ALIGNMENT
        padding = bytes(-self._size % alignment)
        offset = self._size + len(padding)
        self.pieces += [padding, payload]
        self._size = offset + len(payload)
        return offset


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor of a model, wherever it is kept."""
    yield from _graph_tensors(model.graph)
    for info in model.training_info:
        yield from _graph_tensors(info.initialization)
        yield from _graph_tensors(info.algorithm)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        yield from _attribute_tensors(attribute for node in function.node for attribute in node.attribute)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(attribute for node in graph.node for attribute in node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        for sparse in attribute.sparse_tensors:
            yield from (sparse.values, sparse.indices)
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        for graph in attribute.graphs:
            yield from _graph_tensors(graph)
        if attribute.HasField("g"):
            yield from _graph_tensors(attribute.g)
