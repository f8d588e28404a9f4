"""Opens a model from a path, a proto or an onnx-ir model, and says why if it cannot."""

from __future__ import annotations

import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError

from tracefold.errors import TracefoldError, brief, unreadable, writing
from tracefold.storage import wire
from tracefold.storage.external import ExternalData, attach_external_data
from tracefold.storage.lazy_proto import INLINE_LIMIT, LazyProto, tensors
from tracefold.weights import markers
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Source
from tracefold.weights.weight import Weight

if TYPE_CHECKING:
    import onnx_ir

ModelLike: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | onnx_ir.Model"

TEXT_FORMATS = {
    **dict.fromkeys([".txtpb", ".textproto", ".prototxt", ".pbtxt"], "textproto"),
    **dict.fromkeys([".json", ".onnxjson"], "json"),
    **dict.fromkeys([".onnxtxt", ".onnxtext"], "onnxtxt"),
}
# How each text format starts, once comments are skipped: its name, and an extension under which it is read.
_TEXT_STARTS = [
    (rb"<\s*\w+\s*:", "ONNX's text syntax", ".onnxtxt"),
    (rb"(ir_version|producer_name|opset_import|graph)\s*[:{]", "protobuf's text format", ".txtpb"),
    (rb'\{\s*"(ir_?version|producer_?name|opset_?import|graph)"', "JSON text", ".json"),
]
_WIDEST_ELEMENT = 16  # bytes of a complex128


@dataclass
class ModelFile:
    """A model as it came."""

    lazy: LazyProto
    label: str  # the path as typed, or a description of an object
    files: list[Path] = field(default_factory=list)  # the model file, then its data files
    runnable: bool = False  # whether onnxruntime can open `files[0]` as it is
    misplaced: bool = False  # whether the only doubt about that is a tensor that may have to be in the model file
    borrowed: list[Path] = field(default_factory=list)  # the data files of a model in memory

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files) if self.files else self.lazy.size()


@contextmanager
def on_disk(stored: ModelFile) -> Iterator[Path]:
    """Yield a model's own file if onnxruntime can open that, and otherwise a temporary copy."""
    if stored.runnable:
        yield stored.files[0]
        return
    with writing(Path(tempfile.gettempdir())):
        folder = tempfile.TemporaryDirectory(prefix="tracefold-", ignore_cleanup_errors=True)
    with folder:
        with writing(path := Path(folder.name, "model.onnx")):
            stored.lazy.write(path)
        yield path


def read_model(model: ModelLike) -> ModelFile:
    if isinstance(model, onnx.ModelProto):
        return _from_memory(model, {})
    if not isinstance(model, str | os.PathLike):
        from tracefold.storage.from_onnx_ir import serialize

        return _from_memory(*serialize(model))
    label = os.fspath(model)
    try:
        return _from_file(Path(label), label)
    except TracefoldError as error:
        error.file = label
        raise
    except OSError as error:
        raise unreadable(label, error) from error


def peek(path: Path) -> onnx.ModelProto | None:
    """Return a binary model without its weights or its data files, and None for any other file."""
    source = Source(path)
    try:
        proto = _parse_binary(source)[0].proto
    except (ValueError, DecodeError):
        return None
    finally:
        source.close()
    return proto if proto.HasField("graph") else None


def _from_memory(proto: onnx.ModelProto, folders: dict[str, Path]) -> ModelFile:
    """`folders` says where each of the model's data files lies."""
    label = f"<{proto.graph.name or 'model'}>"
    if not proto.HasField("graph"):
        raise TracefoldError("the model has no graph", hint="Pass a loaded ONNX model or its path.")
    elements = 0
    for tensor in tensors(proto):
        elements += math.prod(tensor.dims)
        if any(entry.key == "location" and entry.value not in folders for entry in tensor.external_data):
            hint = "Pass the model's path instead, or load it with its external data."
            if tensor.data_location == tensor.EXTERNAL:
                raise TracefoldError(f"the data of tensor {tensor.name!r} is not loaded", file=label, hint=hint)
    stored = ModelFile(LazyProto(proto), label)
    try:
        if folders:
            stored.borrowed = attach_external_data(stored.lazy, folders.__getitem__).files
        if elements * _WIDEST_ELEMENT > INLINE_LIMIT and not _fits_one_message(proto):
            stored.lazy = _with_weights_apart(stored.lazy)
    except TracefoldError as error:
        error.file = label
        raise
    return stored


def _fits_one_message(proto: onnx.ModelProto) -> bool:
    """This costs as much as serializing it."""
    try:
        return proto.ByteSize() <= INLINE_LIMIT
    except EncodeError:
        return False


def _with_weights_apart(lazy: LazyProto) -> LazyProto:
    """Return a copy whose large tensors are references, since protobuf cannot serialize more than 2 GB."""
    proto, payloads = onnx.ModelProto(), list(lazy.payloads)
    proto.CopyFrom(lazy.proto)
    for tensor in tensors(proto):
        weight = Weight.from_proto(tensor, payloads)
        if weight.dtype != DataType.STRING and weight.nbytes >= markers.LARGE:
            tensor.ClearField(onnx.helper.tensor_dtype_to_field(tensor.data_type))
            tensor.raw_data = markers.mark(weight.raw(), payloads)
    compact = onnx.ModelProto()
    compact.CopyFrom(proto)  # A message keeps the memory of the fields that it had.
    return LazyProto(compact, payloads, lazy.external)


def _from_file(path: Path, label: str) -> ModelFile:
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "not a regular file"
        raise TracefoldError(f"is {what}", hint="Give the path of an .onnx file.")
    source = Source(path)
    if not source.size:
        raise TracefoldError("is empty", hint="Export or download the model again.")
    text_format = TEXT_FORMATS.get(path.suffix.lower())
    try:
        lazy, has_locations = _parse_text(path, text_format) if text_format else _parse_binary(source)
        if not lazy.proto.HasField("graph") or lazy.proto.ir_version < 1:
            raise ValueError("it has no graph or no IR version")
        if lazy.proto.ir_version >= 3 and not lazy.proto.opset_import:
            raise ValueError("it names no opset")
    except (ValueError, DecodeError) as error:
        raise _not_a_model(source, error) from error
    data = attach_external_data(lazy, lambda _: path.parent) if has_locations else ExternalData([])
    linked = bool(data.files) and (path.is_symlink() or path.stat().st_nlink > 1)
    binary = not text_format and source.size <= INLINE_LIMIT and path.suffix.lower() != ".ort"
    opens = binary and data.plain and not linked
    return ModelFile(lazy, label, [path, *data.files], opens and not data.misplaced, opens and data.misplaced)


def _parse_binary(source: Source) -> tuple[LazyProto, bool]:
    data, payloads = wire.strip(source)
    return LazyProto(onnx.ModelProto.FromString(data), payloads), b"location" in data


def _parse_text(path: Path, text_format: str) -> tuple[LazyProto, bool]:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    try:
        with warnings.catch_warnings(action="ignore"):
            serializer = onnx.serialization.registry.get(text_format)
            return LazyProto(serializer.deserialize_proto(text, onnx.ModelProto())), True
    except Exception as error:  # Each format's parser has exceptions of its own.
        detail = error.args[0] if error.args else error
        raise ValueError(detail.decode(errors="replace") if isinstance(detail, bytes) else detail) from error


def _not_a_model(source: Source, error: Exception) -> TracefoldError:
    head = source.read(0, min(source.size, 512)).tobytes()
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    export = "Export the model with torch.onnx.export first."
    for found, what, hint in [
        (start.startswith(b"version https://git-lfs"), "a Git LFS pointer", "Run `git lfs pull` to fetch the model."),
        (
            start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")),
            "an HTML page",
            "Download the file itself, from its raw or download link.",
        ),
        (head[4:8] == b"TFL3", "a TFLite file", "Convert it with tf2onnx first."),
        (head[4:8] == b"ORTM", "in onnxruntime's ORT format", "Use the .onnx file that it was made from."),
        (head.startswith(b"PK\x03\x04"), "a zip archive, such as a PyTorch checkpoint", export),
        (head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05", "a pickle, such as a PyTorch checkpoint", export),
        (head[8:10] == b'{"', "a safetensors file", export),
        (head.startswith(b"\x89HDF"), "an HDF5 file, such as a Keras model", "Convert it with tf2onnx first."),
        (head.startswith(b"\x1f\x8b"), "a gzip archive", "Unpack it first."),
    ]:
        if found:
            return TracefoldError(f"is {what}, not an ONNX model", hint=hint)
    text = re.sub(rb"(?m)^\s*#.*$", b"", start.replace(b"\0", b"").lstrip(b"\xff\xfe")).lstrip()
    for pattern, syntax, suffix in _TEXT_STARTS:
        if re.match(pattern, text) and TEXT_FORMATS.get(source.path.suffix.lower()) != TEXT_FORMATS[suffix]:
            cause = f"looks like a model in {syntax}, which is read only under its own extension"
            return TracefoldError(cause, hint=f"Rename it so that it ends in {suffix}.")
    cause = f"is truncated, damaged or not an ONNX model ({brief(error)})"
    return TracefoldError(cause, hint="Export or download the model again.")
