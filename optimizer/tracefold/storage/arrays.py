"""Reads and writes `.npz` files, with any text as a key and the same bytes for the same arrays."""

from __future__ import annotations

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

from tracefold.errors import TracefoldError, brief
from tracefold.storage import spans
from tracefold.storage.blocks import Array
from tracefold.storage.weights import Weight

ArraysLike = str | os.PathLike[str] | Mapping[str, npt.ArrayLike]
FORMAT_VERSION = 1
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip member's name and extra field, which follow it


def read_arrays(source: ArraysLike) -> dict[str, Array]:
    if isinstance(source, Mapping):
        return {name: np.asarray(array) for name, array in source.items()}
    hint = "Save the arrays by name with numpy.savez, without Python objects."
    try:
        with zipfile.ZipFile(source) as archive:
            _check_version(archive.comment, source)
            arrays = {}
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    arrays[entry.filename.removesuffix(".npy")] = np.lib.format.read_array(member)
            return arrays
    except OSError as error:
        raise TracefoldError(f"cannot be read: {error.strerror}", file=source, hint="Check the path.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise TracefoldError(f"is not an .npz file of arrays ({brief(error)})", file=source, hint=hint) from error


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
