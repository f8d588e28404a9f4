"""Reads and writes `.npz` files, with any text as a key and the same bytes for the same arrays."""

from __future__ import annotations

import io
import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import ArraysLike
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

UNNAMED = "arr_0"  # what `numpy.savez` calls an array that was given no name
FORMAT_VERSION = 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip member's name and extra field, which follow it


def read_arrays(source: ArraysLike) -> dict[str, Array]:
    """Read a mapping or an .npz file. The one array of an .npy file is called `UNNAMED`."""
    if isinstance(source, Mapping):
        return {name: as_array(value, name) for name, value in source.items()}
    if not isinstance(source, str | os.PathLike):
        cause = f"the arrays are given as {type(source).__name__}"
        raise TracefoldError(cause, hint="Give a dict from names to arrays, or the path of an .npz file.")
    try:
        with open(source, "rb") as file:
            return _read_file(file, source)
    except OSError as error:
        raise unreadable(source, error) from error
    except TracefoldError:
        raise
    except Exception as error:  # zipfile, its codecs and numpy's header parser raise a dozen classes.
        hint = "Save the arrays by name with numpy.savez, without Python objects: text needs astype(str)."
        raise TracefoldError(f"is not an .npz file of arrays ({brief(error)})", file=source, hint=hint) from error


def _read_file(file: io.BufferedReader, source: object) -> dict[str, Array]:
    if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
        return {UNNAMED: _in_native_order(np.lib.format.read_array(file))}
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        _check_version(archive.comment, source)
        for entry in archive.infolist():
            if entry.is_dir():
                continue
            with archive.open(entry) as member:
                arrays[entry.filename.removesuffix(".npy")] = _in_native_order(np.lib.format.read_array(member))
    return arrays


def as_array(value: Any, name: str) -> Array:
    """A list whose items differ in shape, as those of a sequence input may, becomes an array of objects."""
    try:
        return _in_native_order(np.asarray(value))
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(value, list | tuple):
            return np.fromiter(value, object)
        raise TracefoldError(f"{name!r} is not an array: {brief(error)}", hint="Give a numpy array.") from error


def _in_native_order(array: Array) -> Array:
    """onnxruntime would read big-endian numbers as little-endian ones."""
    if array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def widened(array: Array) -> Array:
    """Return bfloat16, float8, int4 and the like as the same values in a type that numpy has of its own."""
    if array.dtype.isbuiltin != 2:
        return array
    if "int" in array.dtype.name:
        return array.astype(np.int8)
    return array.astype(np.float32)


def load_feeds(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read a feeds or state file as `numpy.load` would, but faster: straight from the file, without its checksums."""
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            _check_version(archive.comment, path)
            if all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist()):
                return {entry.filename.removesuffix(".npy"): _read_stored(file, entry) for entry in archive.infolist()}
    except (OSError, zipfile.BadZipFile, ValueError, EOFError, struct.error):
        pass  # The careful reader says what is wrong.
    return read_arrays(path)


def _read_stored(file: BinaryIO, entry: zipfile.ZipInfo) -> Array:
    file.seek(entry.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    array: Array = np.lib.format.read_array(file)
    return array


def is_written_by_tracefold(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment.startswith(b"tracefold ")
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def _check_version(comment: bytes, source: object) -> None:
    words = comment.split()
    if len(words) == 2 and words[0] == b"tracefold" and words[1].isdigit() and int(words[1]) > FORMAT_VERSION:
        raise TracefoldError("was written by a newer tracefold", file=source, hint="Upgrade tracefold.")


def write_arrays(path: Path, arrays: Mapping[str, Array | Weight]) -> None:
    """Write what `numpy.load` reads. The format's version is the archive's comment, so it adds no key."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = f"tracefold {FORMAT_VERSION}".encode()
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                if isinstance(array, Weight):
                    header = io.BytesIO()
                    layout = {"descr": array.dtype.numpy().str, "fortran_order": False, "shape": array.dims}
                    np.lib.format.write_array_header_1_0(header, layout)
                    member.write(header.getvalue())
                    member.writelines(spans.chunks(array.raw()))
                else:
                    plain = array.astype(str) if array.dtype == object else array
                    np.lib.format.write_array(member, plain, allow_pickle=False)
