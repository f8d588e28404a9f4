"""Turns a model's external data into references, and refuses locations that leave its folder."""

from __future__ import annotations

import math
import ntpath
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx

from tracefold.errors import TracefoldError, reading_hint
from tracefold.storage.lazy_proto import LazyProto, tensors
from tracefold.storage.placement import movable_tensors
from tracefold.weights import markers, spans
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Source, Span
from tracefold.weights.weight import tensor_bytes

_RUNTIME_KEYS = {"location", "offset", "length", "checksum"}  # onnxruntime refuses any other, such as `basepath`.


@dataclass
class ExternalData:
    """A model's data files, and whether onnxruntime would accept them as they are."""

    files: list[Path]
    plain: bool = True  # whether onnxruntime accepts the keys and the paths as they are written
    misplaced: bool = False  # whether some tensor in the files may be needed in the model file itself


def attach_external_data(lazy: LazyProto, folder_of: Callable[[str], Path], model: Path | None = None) -> ExternalData:
    """Replace each external tensor's entries with a marker. `model` is the model's file, if it has one."""
    found = ExternalData([])
    sources: dict[str, Source] = {}
    external = [tensor for tensor in tensors(lazy.proto) if _is_external(tensor)]
    if not external:
        return found
    movable = [tensor for tensor in movable_tensors(lazy.proto) if _is_external(tensor)]
    found.misplaced = len(movable) < len(external)
    lazy.external = True
    for tensor in external:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries["location"]
        if location not in sources:
            sources[location] = _open(location, folder_of(location), model)
            if not _is_direct(location, folder_of(location)):
                found.plain = False
        if not _RUNTIME_KEYS.issuperset(entries):
            found.plain = False
        span = _span(tensor, entries, sources[location])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if len(span) >= markers.LARGE:
            tensor.raw_data = markers.mark(span, lazy.payloads)
        else:  # Shape inference may need to read a tensor this small, such as the scales of a Resize.
            tensor.raw_data = bytes(spans.read(span))
            found.misplaced = True
    found.files = list(dict.fromkeys(source.path for source in sources.values()))
    return found


def locations(model: onnx.ModelProto) -> set[str]:
    """Return the paths of a model's data files, relative to its folder."""
    entries = (entry for tensor in filter(_is_external, tensors(model)) for entry in tensor.external_data)
    return {posixpath.normpath(str(entry.value)) for entry in entries if entry.key == "location"}


def _is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == tensor.EXTERNAL and any(entry.key == "location" for entry in tensor.external_data)


def _is_direct(location: str, folder: Path) -> bool:
    """Return whether a path reaches its file without `..` and without a link of either kind."""
    path = folder.resolve() / location
    return path.resolve() == path and path.stat().st_nlink == 1


def _checked_path(location: str, folder: Path) -> Path:
    """Return the path of a data file. Refuse a location that, as it is written, leaves the folder."""
    if not isinstance(location, str) or "\0" in location:
        raise _refused(location, "is not a file name")
    if PureWindowsPath(location).anchor:
        raise _refused(location, "is absolute, and ONNX allows only paths that start in the model's folder")
    normal = posixpath.normpath(location)
    if ".." in (*PureWindowsPath(ntpath.normpath(location)).parts, *normal.split("/")):
        raise _refused(location, "leaves the model's folder")
    if os.path.realpath(folder / location) != os.path.realpath(folder / normal):
        raise _refused(location, "has `..` after a link, so it could mean either of two files")
    return folder / normal


def _check_links(location: str, folder: Path, model: Path | None) -> None:
    """Refuse a location that a link leads out of the folder, by onnxruntime's rule.

    If the model is a link itself, the folder that it really lies in is allowed too, as in a Hugging Face cache.
    """
    target = Path(os.path.realpath(folder / location))
    allowed = [folder.resolve()] if model is None else [folder.resolve(), model.resolve().parent]
    if not any(map(target.is_relative_to, allowed)):
        cause = f"its external data path {location!r} leaves the model's folder through a link, to {target}"
        raise TracefoldError(cause, hint="If that file holds the model's weights, copy it in place of the link.")


def _refused(location: str, problem: str) -> TracefoldError:
    hint = "Save the model again with its data file beside it."
    return TracefoldError(f"its external data path {location!r} {problem}", hint=hint)


def _open(location: str, folder: Path, model: Path | None) -> Source:
    path = _checked_path(location, folder)
    _check_links(location, folder, model)
    if not path.is_file():
        raise TracefoldError(f"its external data file {location!r} is missing", hint="Put that file beside the model.")
    try:
        return Source(path)
    except OSError as error:
        cause = f"its external data file {location!r} cannot be read: {error.strerror}"
        raise TracefoldError(cause, hint=reading_hint(error)) from error


def _span(tensor: onnx.TensorProto, entries: dict[str, str], source: Source) -> Span:
    try:
        needed = tensor_bytes(DataType(tensor.data_type), math.prod(tensor.dims))
        offset = int(entries.get("offset") or 0)
        if min(offset, needed) < 0 or int(entries.get("length") or 0) not in (0, needed):
            raise ValueError
    except (ValueError, TypeError):
        cause = f"tensor {tensor.name!r} has an external offset or length that does not fit its shape and type"
        raise TracefoldError(cause, hint="Export the model again.") from None
    if offset + needed > source.size:
        raise TracefoldError(
            f"its external data file {entries['location']!r} is too short: it has {source.size:,} bytes "
            f"and tensor {tensor.name!r} ends at {offset + needed:,}",
            hint="Copy or download that file again.",
        )
    return Span(source, offset, needed)
