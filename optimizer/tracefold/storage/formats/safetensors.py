"""Reads and writes `.safetensors` files. The version is the entry `tracefold` of the header's metadata."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tracefold.errors import TracefoldError, brief
from tracefold.options import PathLike
from tracefold.storage.formats.contract import VERSION, Arrays, check_version, in_memory, type_name
from tracefold.weights.blocks import Array

SUFFIX = ".safetensors"
_VERSION_KEY = "tracefold"
_RESERVED_NAME = "__metadata__"
# The types that the library both writes from numpy and reads into it, each with its name in a header.
_TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "bool": "BOOL"}
_TYPES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}
_TYPES |= {f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)}


def is_start(head: bytes) -> bool:
    """Return whether a file starts with a length below 2**32 and a JSON header."""
    return head[4:9] == b"\0\0\0\0{"


def read(file: io.BufferedReader, path: PathLike) -> dict[str, Array]:
    try:
        with safe_open(path, "numpy") as stored:
            check_version(_version(stored), path)
            return {name: _array(stored, name, path) for name in stored.keys()}  # noqa: SIM118 (It is no dict.)
    except (SafetensorError, ValueError) as error:  # numpy refuses an impossible shape.
        cause = f"is damaged, or is not a safetensors file ({brief(error)})"
        raise TracefoldError(cause, file=path, hint="Write or copy it again.") from error


def _array(stored: Any, name: str, path: PathLike) -> Array:
    dtype = stored.get_slice(name).get_dtype()
    if dtype not in _TYPES.values():
        cause = f"{name!r} has the type {dtype}, which tracefold does not read from a safetensors file"
        raise TracefoldError(cause, file=path, hint="Save it in a wider type, such as float32.")
    array: Array = stored.get_tensor(name)
    return array


def _version(stored: Any) -> int:
    """Return 0 for another program's file."""
    text = (stored.metadata() or {}).get(_VERSION_KEY, "")
    if text.isdecimal():
        return int(text)
    return 0


def written_names(path: Path) -> set[str] | None:
    try:
        with safe_open(path, "numpy") as stored:
            if not _version(stored):
                return None
            return set(stored.keys())
    except (SafetensorError, ValueError):
        return None


def refusal(arrays: Arrays) -> str | None:
    if _RESERVED_NAME in arrays:
        return f"a safetensors file cannot hold the name {_RESERVED_NAME!r}, which the format uses itself"
    for name, array in arrays.items():
        if type_name(array) not in _TYPES:
            return f"a safetensors file cannot hold {name!r}, whose type is {type_name(array)}"
    return None


def write(path: Path, arrays: Arrays) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # The library's own file is one that only its owner can read.
    try:
        save_file({name: in_memory(array) for name, array in arrays.items()}, path, {_VERSION_KEY: str(VERSION)})
    except SafetensorError as error:
        raise _as_os_error(error) from error
    path.chmod(usual_mode)


def _as_os_error(error: Exception) -> OSError:
    if found := re.search(r"\(os error (\d+)\)", str(error)):
        number = int(found[1])
        return OSError(number, os.strerror(number))
    return OSError(brief(error))
