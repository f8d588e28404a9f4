"""Reads an array's bytes in C order, a block at a time, so that there is never a second whole copy of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
CHUNK = 1 << 20
LEAST_TILED = 64  # A narrower matrix is transposed as fast without tiles.
_TILE, _LEAST_ROWS, _PADDING = 256, 16, 16


def raw_blocks(array: Array) -> Iterator[memoryview]:
    is_tiled = _is_large_transpose(array)
    rows = _rows_per_block(array, is_tiled)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        if is_tiled:
            block = _tiled_copy(block)
        yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


def _is_large_transpose(array: Array) -> bool:
    is_transpose = array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous
    return is_transpose and min(array.shape) >= LEAST_TILED


def _rows_per_block(array: Array, is_tiled: bool) -> int:
    if array.flags.c_contiguous:  # Nothing has to be copied.
        return len(array)
    rows_per_chunk = max(1, CHUNK * len(array) // array.nbytes)
    if is_tiled:
        return min(max(4 * rows_per_chunk, _LEAST_ROWS), _TILE)
    return rows_per_chunk


def _tiled_copy(block: Array) -> Array:
    """Copy a transposed matrix through a padded tile, as rows a power of two apart would thrash the cache."""
    rows, columns = len(block), _TILE * _TILE // len(block)
    result = np.empty(block.shape, block.dtype)
    tile = np.empty((columns, rows + _PADDING), block.dtype)[:, :rows]
    for start in range(0, block.shape[1], columns):
        part = block[:, start : start + columns].T
        tile[: len(part)] = part
        result[:, start : start + columns] = tile[: len(part)].T
    return result
