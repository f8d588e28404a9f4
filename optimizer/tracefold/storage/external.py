"""Turns a model's external data into references, and refuses locations that leave its folder."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from tracefold.errors import TracefoldError
from tracefold.storage import spans, wire
from tracefold.storage.skeleton import Skeleton, tensors
from tracefold.storage.spans import Source, Span
from tracefold.storage.weights import tensor_bytes


def attach_external_data(skeleton: Skeleton, folder_of: Callable[[str], Path]) -> list[Path]:
    """Replace each external tensor's entries with a marker. Return the data files."""
    sources: dict[str, Source] = {}
    for tensor in tensors(skeleton.proto):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location != tensor.EXTERNAL or "location" not in entries:
            continue
        location = entries["location"]
        if location not in sources:
            sources[location] = _open(location, folder_of(location))
        span = _span(tensor, entries, sources[location])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = wire.mark(span, skeleton.payloads) if len(span) >= wire.LARGE else bytes(spans.read(span))
        skeleton.external = True
    return list(dict.fromkeys(source.path for source in sources.values()))


def _open(location: str, folder: Path) -> Source:
    # Only the written path is judged. Links may lead anywhere: a Hugging Face cache is made of them.
    written = PureWindowsPath(str(location))
    if written.anchor or ".." in written.parts or "\0" in str(location) or not isinstance(location, str):
        hint = "Save the model again with its data file beside it."
        raise TracefoldError(f"its external data path {location!r} leaves the model's folder", hint=hint)
    path = folder / location
    if not path.is_file():
        raise TracefoldError(f"its external data file {location!r} is missing", hint="Put that file beside the model.")
    try:
        return Source(path)
    except OSError as error:
        cause = f"its external data file {location!r} cannot be read: {error.strerror}"
        raise TracefoldError(cause, hint="Check its permissions.") from error


def _span(tensor: onnx.TensorProto, entries: dict[str, str], source: Source) -> Span:
    try:
        needed = tensor_bytes(ir.DataType(tensor.data_type), math.prod(tensor.dims))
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
