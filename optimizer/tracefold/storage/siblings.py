"""Tells, without decoding them, that two models differ only in the values of their initializers."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from tracefold.errors import TracefoldError
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile, ModelLike, read_model
from tracefold.weights import markers, spans
from tracefold.weights.spans import Payload, Source, Span
from tracefold.weights.weight import Weight


def file_layout_hash(lazy: LazyProto) -> str:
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


class Template:
    """A model file that others may equal in every byte but those of its large tensors. They then need no parsing."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._spans = [payload for payload in file.lazy.payloads if isinstance(payload, Span)]
        self._is_usable = file.runnable and len(file.files) == 1 and 0 < len(self._spans) == len(file.lazy.payloads)
        self._gaps = self._gaps_of(self._spans[0].source) if self._is_usable else []

    def _gaps_of(self, source: Source) -> list[bytes]:
        in_order = sorted(self._spans, key=lambda span: span.offset)
        starts = [0, *(span.offset + span.length for span in in_order)]
        ends = [*(span.offset for span in in_order), source.size]
        return [source.read(start, end - start).tobytes() for start, end in zip(starts, ends, strict=True)]

    def read(self, model: ModelLike) -> ModelFile:
        if self._is_usable and isinstance(model, str | os.PathLike):
            with suppress(OSError, TracefoldError):  # The reader says what is wrong with it.
                if file := self._read_alike(Path(model), os.fspath(model)):
                    return file
        return read_model(model)

    def _read_alike(self, path: Path, label: str) -> ModelFile | None:
        if path.suffix != self._file.files[0].suffix or path.stat().st_size != self._spans[0].source.size:
            return None
        source = Source(path)
        if self._gaps_of(source) != self._gaps:
            return None
        payloads: list[Payload] = [Span(source, span.offset, span.length) for span in self._spans]
        return ModelFile(replace(self._file.lazy, payloads=payloads), label, [path], runnable=True)
