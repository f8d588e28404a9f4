"""numpy's `.npz` and `.npy` files, with any text as a key. The version is the archive's comment, so it adds no key."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from tracefold.errors import TracefoldError, brief
from tracefold.options import PathLike
from tracefold.storage.formats.contract import VERSION, Arrays, check_version
from tracefold.weights import spans
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

SUFFIX = ".npz"
UNNAMED = "arr_0"  # what `numpy.savez` calls an array that was given no name
_LONGEST_MEMBER_NAME = 0xFFFF  # in bytes


def is_start(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06", np.lib.format.MAGIC_PREFIX))


def read(file: io.BufferedReader, path: PathLike) -> dict[str, Array]:
    try:
        if file.peek().startswith(np.lib.format.MAGIC_PREFIX):
            return {UNNAMED: np.lib.format.read_array(file)}
        return _read_archive(file, path)
    except (OSError, TracefoldError):
        raise
    except Exception as error:  # zipfile, its codecs and numpy's header parser raise a dozen classes.
        hint = "Save the arrays by name with numpy.savez, without Python objects: text needs astype(str)."
        raise TracefoldError(f"is not an .npz file of arrays ({brief(error)})", file=path, hint=hint) from error


def _read_archive(file: io.BufferedReader, path: PathLike) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        check_version(_version(archive.comment), path)
        for entry in archive.infolist():
            if entry.is_dir():
                continue
            with archive.open(entry) as member:
                arrays[entry.filename.removesuffix(".npy")] = np.lib.format.read_array(member)
    return arrays


def _version(comment: bytes) -> int:
    """Return 0 for another program's archive."""
    words = comment.split()
    if len(words) == 2 and words[0] == b"tracefold" and words[1].isdigit():
        return int(words[1])
    return 0


def written_names(path: Path) -> set[str] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            if not archive.comment.startswith(b"tracefold "):
                return None
            return {name.removesuffix(".npy") for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None


def refusal(arrays: Arrays) -> str | None:
    for name in arrays:
        if "\0" in name:
            return f"an .npz file cannot hold the name {name!r}, which has a NUL character"
        if len(f"{name}.npy".encode()) > _LONGEST_MEMBER_NAME:
            return f"an .npz file cannot hold a name of {len(name):,} characters"
    return None


def write(path: Path, arrays: Arrays) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = f"tracefold {VERSION}".encode()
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
