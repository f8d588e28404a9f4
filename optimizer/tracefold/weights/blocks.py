"""An array's bytes in C order, a block at a time, so that there is never a second whole copy of it."""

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
    tiled = array.ndim == 2 and not array.flags.c_contiguous and array.flags.f_contiguous
    tiled = tiled and min(array.shape) >= LEAST_TILED
    rows = len(array) if array.flags.c_contiguous else max(1, CHUNK * len(array) // array.nbytes)
    if tiled:
        rows = min(max(4 * rows, _LEAST_ROWS), _TILE)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        yield (_tiled_copy(block) if tiled else np.ascontiguousarray(block)).reshape(-1).view(np.uint8).data


def _tiled_copy(block: Array) -> Array:
    """Copy a transposed matrix through a padded tile, as rows a power of two apart would thrash the cache."""
    rows, columns = len(block), _TILE * _TILE // len(block)
    result, tile = np.empty(block.shape, block.dtype), np.empty((columns, rows + _PADDING), block.dtype)[:, :rows]
    for start in range(0, block.shape[1], columns):
        part = block[:, start : start + columns].T
        tile[: len(part)] = part
        result[:, start : start + columns] = tile[: len(part)].T
    return result
