"""Reads and writes named arrays. A file is read in the format that its first bytes show."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import ArraysLike, FeedsFormat, PathLike
from tracefold.storage.formats import adapter, npz, safetensors
from tracefold.storage.formats.contract import ArrayFormat, Arrays
from tracefold.weights.blocks import Array

UNNAMED = npz.UNNAMED
FORMATS: dict[FeedsFormat, ArrayFormat] = {"npz": npz, "safetensors": safetensors, "adapter": adapter}
_USER_DEFINED = 2  # the value of `numpy.dtype.isbuiltin` for the types of ml_dtypes


def read_arrays(source: ArraysLike) -> dict[str, Array]:
    """Read a mapping or a file. The one array of an .npy file is called `UNNAMED`."""
    if isinstance(source, Mapping):
        return {name: as_array(value, name) for name, value in source.items()}
    if not isinstance(source, str | os.PathLike):
        cause = f"the arrays are given as {type(source).__name__}"
        raise TracefoldError(cause, hint="Give a dict from names to arrays, or the path of an .npz file.")
    return load_feeds(source)


def load_feeds(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Return the arrays of a state file, or of a feeds file in any format: .npz, .safetensors or .onnx_adapter."""
    try:
        with open(path, "rb") as file:
            arrays = _format_of(file.peek(), path).read(file, path)
    except OSError as error:
        raise unreadable(path, error) from error
    return {name: _in_native_order(array) for name, array in arrays.items()}


def _format_of(head: bytes, path: PathLike) -> ArrayFormat:
    for candidate in FORMATS.values():
        if candidate.is_start(head):
            return candidate
    return _format_named(path)  # Its reader says what is wrong with the file.


def _format_named(path: PathLike) -> ArrayFormat:
    suffix = Path(path).suffix.lower()
    return next((candidate for candidate in FORMATS.values() if suffix == candidate.SUFFIX), npz)


def as_array(value: Any, name: str) -> Array:
    """Return a value as an array. A list whose items differ in shape becomes an array of objects."""
    try:
        return _in_native_order(np.asarray(value))
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(value, list | tuple):
            return np.fromiter(value, object)
        raise TracefoldError(f"{name!r} is not an array: {brief(error)}", hint="Give a numpy array.") from error


def _in_native_order(array: Array) -> Array:
    """Return an array in this machine's byte order, which onnxruntime takes for granted."""
    if array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def same_array(first: Any, second: Array) -> bool:
    """Return whether a value is an array with the type, the shape and the very bits of another."""
    if not isinstance(first, np.ndarray) or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.tolist() == second.tolist() if first.dtype == object else first.tobytes() == second.tobytes()


def is_extension_type(dtype: np.dtype[Any]) -> bool:
    """Return whether a type is one that numpy lacks, such as bfloat16, float8 or int4."""
    return dtype.isbuiltin == _USER_DEFINED


def widened(array: Array) -> Array:
    """Return bfloat16, float8, int4 and the like as the same values in a type that numpy has of its own."""
    if not is_extension_type(array.dtype):
        return array
    if "int" in array.dtype.name:
        return array.astype(np.int8)
    return array.astype(np.float32)


def written_array_names(path: Path) -> set[str] | None:
    """Return the names in a file of arrays that tracefold wrote, and None for any other file."""
    if not os.path.isfile(path):
        return None
    try:
        return _format_named(path).written_names(path)
    except (FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error


def write_arrays(path: Path, arrays: Arrays, feeds_format: FeedsFormat = "npz") -> None:
    FORMATS[feeds_format].write(path, arrays)


def require_storable(path: Path, arrays: Arrays, feeds_format: FeedsFormat) -> None:
    """Refuse feeds that a format cannot hold, and name one that can."""
    refusal = FORMATS[feeds_format].refusal(arrays)
    if refusal is None:
        return
    hint = "Rename that constant in the model."
    if able := [name for name, candidate in FORMATS.items() if candidate.refusal(arrays) is None]:
        hint = f"Pass --feeds-format {' or '.join(able)}."
    raise TracefoldError(f"cannot be written: {refusal}", file=path, hint=hint)
