"""onnxruntime's `.onnx_adapter` files. onnxruntime is slow to load, so it is imported only when one is met.

Such a file has two numbers for its writer to set. The adapter version is the format's, and the model version is a mark.
"""

from __future__ import annotations

import errno
import io
import os
from pathlib import Path
from typing import Any

from tracefold.errors import TracefoldError, brief
from tracefold.limits import GIB, MIB
from tracefold.options import PathLike
from tracefold.storage.formats.contract import VERSION, Arrays, check_version, in_memory, shape_of, type_name
from tracefold.weights.blocks import Array

SUFFIX = ".onnx_adapter"
_MARK = int.from_bytes(b"TrFo", "big")
_MOST_BYTES = 2 * GIB - 16 * MIB  # A flatbuffer's offsets have 31 bits, and the names and shapes need room too.
_TYPES = {"float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"}


def is_start(head: bytes) -> bool:
    return head[4:8] == b"TORT"


def read(file: io.BufferedReader, path: PathLike) -> dict[str, Array]:
    try:
        stored = _open(path)
        if stored.get_model_version() == _MARK:
            check_version(stored.get_adapter_version(), path)
        parameters = stored.get_parameters()
        return {name: _array(parameters[name], name, path) for name in sorted(parameters)}
    except (RuntimeError, ValueError) as error:  # The second if a name is not UTF-8.
        cause = f"is damaged, or is not an onnxruntime adapter ({_last_words(error)})"
        raise TracefoldError(cause, file=path, hint="Write or copy it again.") from error


def _open(path: PathLike) -> Any:
    from tracefold.runtime_import import ort

    return ort.AdapterFormat.read_adapter(_as_text(path))


def _as_text(path: PathLike) -> str:
    text = os.fspath(path)
    if text.encode(errors="replace").decode() != text:
        raise OSError("onnxruntime takes only paths that are valid UTF-8")
    return text


def _array(value: Any, name: str, path: PathLike) -> Array:
    try:
        array: Array = value.numpy()
    except RuntimeError as error:
        cause = f"{name!r} is a {value.data_type()}, which onnxruntime cannot hand to Python"
        raise TracefoldError(cause, file=path, hint="Save it in a wider type, such as float32.") from error
    return array.copy()  # The original lies in onnxruntime's buffer, where it need not be aligned.


def _last_words(error: Exception) -> str:
    """Return an error's message without the place in onnxruntime's source and the condition that failed there."""
    return brief(str(error).rpartition(" was false. ")[2].rpartition(") ")[2])


def written_names(path: Path) -> set[str] | None:
    try:
        stored = _open(path)
        if stored.get_model_version() != _MARK:
            return None
        return set(stored.get_parameters())
    except (RuntimeError, ValueError):
        return None


def refusal(arrays: Arrays) -> str | None:
    for name, array in arrays.items():
        if "\0" in name:
            return f"an adapter cannot hold the name {name!r}, which has a NUL character"
        if type_name(array) not in _TYPES:
            return f"an adapter cannot hold {name!r}, whose type is {type_name(array)}"
        if not shape_of(array):
            return f"an adapter cannot hold {name!r}, which is a scalar"
    size = sum(array.nbytes for array in arrays.values())
    if size > _MOST_BYTES:
        return f"an adapter holds less than 2 GiB, and the feeds have {size / GIB:.2f} GiB"
    return None


def write(path: Path, arrays: Arrays) -> None:
    from tracefold.runtime_import import ort

    values = {name: ort.OrtValue.ortvalue_from_numpy(in_memory(array)) for name, array in arrays.items()}
    stored = ort.AdapterFormat()
    stored.set_adapter_version(VERSION)
    stored.set_model_version(_MARK)
    stored.set_parameters(values)  # It borrows the arrays, which `values` keeps alive.
    path.touch()  # This tells why a file cannot be made, and onnxruntime would not.
    try:
        stored.export_adapter(_as_text(path))
    except RuntimeError as error:
        raise OSError(errno.ENOSPC, "onnxruntime failed to write it, perhaps as the disk is full") from error
