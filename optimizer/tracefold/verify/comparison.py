"""Judges whether two results agree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tracefold.weights.blocks import Array

_DEFAULT_RTOL = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4}
_DEFAULT_RTOL |= {"float16": 1e-2, "bfloat16": 1e-2}


@dataclass(frozen=True)
class Tolerance:
    """An error may be `atol` plus `rtol` times the largest finite magnitude in the expected output."""

    rtol: float | None = None
    atol: float = 0.0


def difference(want: Any, got: Any, tolerance: Tolerance, values: bool = True) -> str | None:
    """Say how `got` differs from `want`. Without `values`, only types and ranks count."""
    if isinstance(want, dict) and isinstance(got, dict):
        if want.keys() != got.keys():
            return "has other keys"
        want, got = (np.array([side[key] for key in want]) for side in (want, got))
        if want.dtype.kind == "f":  # Maps hold float32.
            want, got = want.astype(np.float32), got.astype(np.float32)
    if type(want) is not type(got):
        return f"is {type(got).__name__}, expected {type(want).__name__}"
    if isinstance(want, list):
        if values and len(want) != len(got):
            return f"has {len(got)} items, expected {len(want)}"
        return next(filter(None, (difference(a, b, tolerance, values) for a, b in zip(want, got, strict=False))), None)
    if not isinstance(want, np.ndarray):
        return None if want is got or want == got else "differs"
    if want.dtype != got.dtype or want.ndim != got.ndim or (values and want.shape != got.shape):
        return f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if not values or (want.dtype != object and want.tobytes() == got.tobytes()):
        return None
    if want.dtype.name in _DEFAULT_RTOL:
        return _float_difference(want, got, tolerance)
    wrong = np.flatnonzero((want != got) & ((want == want) | (got == got)))
    return _example(want, got, wrong) if wrong.size else None


def _example(want: Array, got: Array, wrong: Array) -> str:
    at = wrong[0]
    return f"differs in {wrong.size:,} of {want.size:,} elements, such as {got.flat[at]!s} for {want.flat[at]!s}"


def _float_difference(want: Array, got: Array, tolerance: Tolerance) -> str | None:
    rtol = _DEFAULT_RTOL[want.dtype.name] if tolerance.rtol is None else tolerance.rtol
    wide = want.dtype if want.dtype.itemsize >= 4 else np.float32
    a, b = want.astype(wide, copy=False).ravel(), got.astype(wide, copy=False).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    wrong = np.flatnonzero(~finite & (a != b) & ~(np.isnan(a) & np.isnan(b)))
    if wrong.size:
        return _example(want, got, wrong)
    with np.errstate(all="ignore"):
        error = float(np.abs(a - b).max(where=finite, initial=0))
    allowed = tolerance.atol + rtol * float(np.abs(a).max(where=finite, initial=0))
    return f"has an error of {error:.3g}, where {allowed:.3g} is allowed" if error > allowed else None
