"""Opens a model from a path, a proto or an onnx-ir model, and says why if it cannot."""

from __future__ import annotations

import codecs
import math
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError

from tracefold.errors import TracefoldError, brief, unreadable, writing
from tracefold.options import PathLike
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
_EXPORT = "Export the model with torch.onnx.export first."
_CONVERT = "Convert it with tf2onnx first."
_TEXT_PREFIX = rb"(?i)(\xef\xbb\xbf)?\s*"  # a byte order mark and white space
# How the files start that people take for models: what each is, and what to do.
_OTHER_FORMATS = [
    (_TEXT_PREFIX + rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the model."),
    (
        _TEXT_PREFIX + rb"<(!doctype|html|head|\?xml)",
        "an HTML page",
        "Download the file itself, from its raw or download link.",
    ),
    (rb".{4}TFL3", "a TFLite file", _CONVERT),
    (rb".{4}ORTM", "in onnxruntime's ORT format", "Use the .onnx file that it was made from."),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", _EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb'.{8}\{"', "a safetensors file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _CONVERT),
    (rb"\x1f\x8b", "a gzip archive", "Unpack it first."),
]
_WIDEST_ELEMENT = 16  # bytes of a complex128


@dataclass
class ModelFile:
    """A model as it was read, and the files that it came from."""

    lazy: LazyProto
    label: str  # the path as typed, or a description of an object
    files: list[Path] = field(default_factory=list)  # the model file, then its data files
    runnable: bool = False  # whether onnxruntime can open `files[0]` as it is
    misplaced: bool = False  # whether it would be runnable, but for an external tensor that may have to be inline
    borrowed: list[Path] = field(default_factory=list)  # the data files of a model in memory

    def size(self) -> int:
        if not self.files:
            return self.lazy.size()
        return sum(file.stat().st_size for file in self.files)


class _Parsed(NamedTuple):
    """A model as it was parsed, before its external data is attached."""

    lazy: LazyProto
    may_have_data_files: bool  # False spares a walk over all tensors.


@contextmanager
def on_disk(model_file: ModelFile) -> Iterator[Path]:
    """Yield a model's own file if onnxruntime can open that, and otherwise a temporary copy."""
    if model_file.runnable:
        yield model_file.files[0]
        return
    with writing(Path(tempfile.gettempdir())):
        folder = tempfile.TemporaryDirectory(prefix="tracefold-", ignore_cleanup_errors=True)
    with folder:
        path = Path(folder.name, "model.onnx")
        with writing(path):
            model_file.lazy.write(path)
        yield path


def read_model(model: ModelLike) -> ModelFile:
    if isinstance(model, onnx.ModelProto):
        return _from_memory(model, {})
    if not isinstance(model, str | os.PathLike):
        if "onnx_ir" not in sys.modules:  # It is no dependency, and whoever has such a model has imported it.
            raise TypeError(f"expected a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")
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


def files_of_model(path: PathLike) -> list[Path]:
    """Return a model's file and its data files, as far as it can be read."""
    try:
        return read_model(path).files
    except TracefoldError:
        return [Path(path)]


def peek(path: Path) -> onnx.ModelProto | None:
    """Return a binary model without its weights or its data files, and None for any other file."""
    source = Source(path)
    try:
        proto = _parse_binary(source).lazy.proto
    except (ValueError, DecodeError):
        return None
    finally:
        source.close()
    if not proto.HasField("graph"):
        return None
    return proto


def _from_memory(proto: onnx.ModelProto, folders: dict[str, Path]) -> ModelFile:
    """Return a proto as a `ModelFile`. `folders` says where each of its data files lies."""
    label = f"<{proto.graph.name or 'model'}>"
    if not proto.HasField("graph"):
        raise TracefoldError("the model has no graph", hint="Pass a loaded ONNX model or its path.")
    elements = 0
    for tensor in tensors(proto):
        elements += math.prod(tensor.dims)
        if _is_unloaded(tensor, folders):
            hint = "Pass the model's path instead, or load it with its external data."
            raise TracefoldError(f"the data of tensor {tensor.name!r} is not loaded", file=label, hint=hint)
    model_file = ModelFile(LazyProto(proto), label)
    try:
        if folders:
            model_file.borrowed = attach_external_data(model_file.lazy, folders.__getitem__).files
        if elements * _WIDEST_ELEMENT > INLINE_LIMIT and not _fits_one_message(proto):
            model_file.lazy = _with_weights_apart(model_file.lazy)
    except TracefoldError as error:
        error.file = label
        raise
    return model_file


def _is_unloaded(tensor: onnx.TensorProto, folders: dict[str, Path]) -> bool:
    """Return whether a tensor's data is in a file whose folder is not known."""
    if tensor.data_location != tensor.EXTERNAL:
        return False
    return any(entry.key == "location" and entry.value not in folders for entry in tensor.external_data)


def _fits_one_message(proto: onnx.ModelProto) -> bool:
    """Return whether protobuf can serialize a model. This costs as much as serializing it."""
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
    source = _open(path)
    try:
        lazy, may_have_data_files = _parse(source)
        _check_is_model(lazy.proto)
    except (ValueError, DecodeError) as error:
        raise _not_a_model(source, error) from error
    data = ExternalData([])
    if may_have_data_files:
        data = attach_external_data(lazy, lambda _: path.parent, path)
    opens = _runtime_accepts(source, data)
    return ModelFile(
        lazy, label, [path, *data.files], runnable=opens and not data.misplaced, misplaced=opens and data.misplaced
    )


def _open(path: Path) -> Source:
    hint = "Give the path of an .onnx file."
    if path.is_dir():
        raise TracefoldError("is a folder", hint=hint)
    if path.exists() and not path.is_file():
        raise TracefoldError("is not a regular file", hint=hint)
    source = Source(path)
    if not source.size:
        raise TracefoldError("is empty", hint="Export or download the model again.")
    return source


def _runtime_accepts(source: Source, data: ExternalData) -> bool:
    """Return whether onnxruntime takes a file's format, its size and the paths of its data files."""
    path = source.path
    suffix = path.suffix.lower()
    if suffix in TEXT_FORMATS or suffix == ".ort" or source.size > INLINE_LIMIT:
        return False
    if data.files and (path.is_symlink() or path.stat().st_nlink > 1):
        return False
    return data.plain


def _parse(source: Source) -> _Parsed:
    text_format = TEXT_FORMATS.get(source.path.suffix.lower())
    if text_format is None:
        return _parse_binary(source)
    return _parse_text(source.path, text_format)


def _check_is_model(proto: onnx.ModelProto) -> None:
    """Raise ValueError for a proto that is no whole model. Protobuf parses many other files, and cut-off ones."""
    if not proto.HasField("graph") or proto.ir_version < 1:
        raise ValueError("it has no graph or no IR version")
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ValueError("it names no opset")


def _parse_binary(source: Source) -> _Parsed:
    data, payloads = wire.strip(source)
    lazy = LazyProto(onnx.ModelProto.FromString(data), payloads)
    return _Parsed(lazy, may_have_data_files=b"location" in data)


def _parse_text(path: Path, text_format: str) -> _Parsed:
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    try:
        with warnings.catch_warnings(action="ignore"):
            serializer = onnx.serialization.registry.get(text_format)
            proto = serializer.deserialize_proto(text, onnx.ModelProto())
    except Exception as error:  # Each format's parser has exceptions of its own.
        raise ValueError(_parser_message(error)) from error
    return _Parsed(LazyProto(proto), may_have_data_files=True)


def _parser_message(error: Exception) -> object:
    if not error.args:
        return error
    if isinstance(error.args[0], bytes):
        return error.args[0].decode(errors="replace")
    return error.args[0]


def _not_a_model(source: Source, error: Exception) -> TracefoldError:
    """Return the error for a file that is no model. It says what the file is, if its first bytes show that."""
    head = source.read(0, min(source.size, 512)).tobytes()
    for pattern, what, hint in _OTHER_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return TracefoldError(f"is {what}, not an ONNX model", hint=hint)
    text = _first_words(head)
    for pattern, syntax, suffix in _TEXT_STARTS:
        if re.match(pattern, text) and TEXT_FORMATS.get(source.path.suffix.lower()) != TEXT_FORMATS[suffix]:
            cause = f"looks like a model in {syntax}, which is read only under its own extension"
            return TracefoldError(cause, hint=f"Rename it so that it ends in {suffix}.")
    cause = f"is truncated, damaged or not an ONNX model ({brief(error)})"
    return TracefoldError(cause, hint="Export or download the model again.")


def _first_words(head: bytes) -> bytes:
    """Return the start of a UTF-8 or UTF-16 text in lower case, without its byte order mark and its comments."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    text = text.replace(b"\0", b"").lstrip(b"\xff\xfe")
    return re.sub(rb"(?m)^\s*#.*$", b"", text).lstrip()
