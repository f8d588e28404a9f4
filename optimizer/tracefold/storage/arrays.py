"""Reads and writes `.npz` files, with any text as a key and the same bytes for the same arrays."""

from __future__ import annotations

import io
import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from tracefold.errors import TracefoldError, brief, unreadable
from tracefold.options import ArraysLike, PathLike
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

UNNAMED = "arr_0"  # what `numpy.savez` calls an array that was given no name
FORMAT_VERSION = 1
_USER_DEFINED = 2  # the value of `numpy.dtype.isbuiltin` for the types of ml_dtypes
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip member's name and extra field, which follow it


def read_arrays(source: ArraysLike) -> dict[str, Array]:
    """Read a mapping or an .npz file. The one array of an .npy file is called `UNNAMED`."""
    if isinstance(source, Mapping):
        return {name: as_array(value, name) for name, value in source.items()}
    if not isinstance(source, str | os.PathLike):
        cause = f"the arrays are given as {type(source).__name__}"
        raise TracefoldError(cause, hint="Give a dict from names to arrays, or the path of an .npz file.")
    return _read_file(source, skip_checksums=False)


def load_feeds(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Read a feeds or state file as `numpy.load` would, but faster: straight from the file, without its checksums."""
    return _read_file(path, skip_checksums=True)


def _read_file(path: PathLike, skip_checksums: bool) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                arrays = {UNNAMED: np.lib.format.read_array(file)}
            else:
                arrays = _read_archive(file, path, skip_checksums)
    except OSError as error:
        raise unreadable(path, error) from error
    except TracefoldError:
        raise
    except Exception as error:  # zipfile, its codecs and numpy's header parser raise a dozen classes.
        hint = "Save the arrays by name with numpy.savez, without Python objects: text needs astype(str)."
        raise TracefoldError(f"is not an .npz file of arrays ({brief(error)})", file=path, hint=hint) from error
    return {name: _in_native_order(array) for name, array in arrays.items()}


def _read_archive(file: io.BufferedReader, path: PathLike, skip_checksums: bool) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        _check_version(archive.comment, path)
        for entry in archive.infolist():
            if entry.is_dir():
                continue
            name = entry.filename.removesuffix(".npy")
            if skip_checksums and entry.compress_type == zipfile.ZIP_STORED:
                _seek_to_data(file, entry)  # From a real file numpy reads straight into the array.
                arrays[name] = np.lib.format.read_array(file)
            else:
                with archive.open(entry) as member:
                    arrays[name] = np.lib.format.read_array(member)
    return arrays


def _seek_to_data(file: io.BufferedReader, entry: zipfile.ZipInfo) -> None:
    file.seek(entry.header_offset)
    name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    file.seek(name_length + extra_length, os.SEEK_CUR)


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
    """Return the names in an .npz file that tracefold wrote, and None for any other file."""
    if not os.path.isfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if not archive.comment.startswith(b"tracefold "):
                return None
            return {name.removesuffix(".npy") for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError, FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        raise unreadable(path, error) from error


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
                    _write_weight(member, array)
                elif array.dtype == object:
                    np.lib.format.write_array(member, array.astype(str), allow_pickle=False)
                else:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _write_weight(member: IO[bytes], weight: Weight) -> None:
    """Write an .npy file a chunk at a time, so that the weight is never whole in memory."""
    header = io.BytesIO()
    layout = {"descr": weight.dtype.numpy().str, "fortran_order": False, "shape": weight.dims}
    np.lib.format.write_array_header_1_0(header, layout)
    member.write(header.getvalue())
    member.writelines(spans.chunks(weight.raw()))
