"""The numpy functions that are recorded. Any other computes the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tracefold.lazy import elementwise, layout, reductions
from tracefold.lazy.dtypes import Operand, as_value, cast
from tracefold.lazy.graph import LazyValue
from tracefold.lazy.running import shape_of


def dot(a: Operand, b: Operand) -> Any:
    ranks = [len(shape_of(as_value(operand))) for operand in (a, b)]
    if 0 in ranks:
        return elementwise.multiply(a, b)
    if ranks[1] > 2:
        return NotImplemented
    return elementwise.matmul(a, b)


def astype(x: LazyValue, dtype: np.dtype[Any], /, *, copy: bool = True) -> LazyValue:
    return cast(x, dtype)


FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: elementwise.where,
    np.clip: elementwise.clip,
    np.dot: dot,
    np.astype: astype,
    np.shape: shape_of,
    np.reshape: layout.reshape,
    np.ravel: layout.ravel,
    np.squeeze: layout.squeeze,
    np.expand_dims: layout.expand_dims,
    np.broadcast_to: layout.broadcast_to,
    np.transpose: layout.transpose,
    np.swapaxes: layout.swapaxes,
    np.concatenate: layout.concatenate,
    np.stack: layout.stack,
    np.sum: reductions.sum,
    np.prod: reductions.prod,
    np.mean: reductions.mean,
    np.var: reductions.var,
    np.std: reductions.std,
    np.any: reductions.any,
    np.all: reductions.all,
    np.max: reductions.max,
    np.amax: reductions.max,
    np.min: reductions.min,
    np.amin: reductions.min,
    np.argmax: reductions.argmax,
    np.argmin: reductions.argmin,
    np.cumsum: reductions.cumsum,
}
