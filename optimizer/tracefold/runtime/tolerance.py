"""Judges whether two results agree. The worker process uses it too, so it needs numpy alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
# What users do with a value: rank its elements, round them to integers, or count how many labels agree.
Meaning = Literal["plain", "probability", "ranked", "rounded", "labels"]
_DEFAULT_RTOL = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "bfloat16": 1e-2,
}
_IN_FLOAT16_RTOL = 3e-2  # for a whole model, whose roundings add up
_OUTLIER_FACTOR, _OUTLIER_RMS = 8, 1 / 4  # of the allowed error: the most for one element, and for all on average
_WRONG_LABELS = 0.01  # as a share of all
FEW_ELEMENTS = 16  # Fewer do not tell how large a tensor's values usually are.
_MEDIANS = 4  # The scale is this many median magnitudes, about the largest of a normal distribution.
_SAMPLED = 4096
_LONG, _LOUD_QUANTILE = 1024, 0.99  # In a normal distribution, that quantile is just below the scale.
_SENTINEL = 1e3  # Magnitudes above this, and this many times above all the others, stand for "never" or "always".
_SMALLEST_CHANNEL = 1 / 30  # A channel of small values is held to its own scale, down to this share of the whole's.
_PROBABILITY_FLOOR = 5e-3  # of rtol. onnxruntime's Sigmoid is off by up to 2e-7, however small its result.


@dataclass(frozen=True)
class Tolerance:
    """How far two results may differ.

    By default an element may be off by its type's rtol times the sum of its own size and the tensor's scale. If `rtol`
    or `atol` is set, it may be off by `atol`, plus `rtol` times the largest finite magnitude expected.
    """

    rtol: float | None = None
    atol: float = 0.0
    slack: float = 1.0  # multiplies the default rtol. Above 1, what the original makes infinite or NaN does not count.
    in_float16: bool = False  # whether wider outputs were computed in float16
    meaning: Meaning = "plain"  # It counts only `in_float16`.
    allows_outliers: bool = False  # likewise; on inputs that are noise, a few elements can be chaotic

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol > 0


class Difference(NamedTuple):
    """How two results differ."""

    problem: str | None = None
    error: float = 0.0  # the largest absolute difference between finite floats


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in _DEFAULT_RTOL


def compare(want: Any, got: Any, tolerance: Tolerance, values: bool = True, least_scale: float = 0.0) -> Difference:
    """Say how `got` differs from `want`. Without `values`, only types and ranks count."""
    if isinstance(want, dict) and isinstance(got, dict):
        if want.keys() != got.keys():
            return Difference("has other keys")
        want, got = _map_values(want, want), _map_values(got, want)
    if type(want) is not type(got):
        return Difference(f"is {type(got).__name__}, expected {type(want).__name__}")
    if isinstance(want, list):
        return _compare_sequences(want, got, tolerance, values)
    if not isinstance(want, np.ndarray):
        return Difference(None if want is got or want == got else "differs")
    if want.dtype != got.dtype or want.ndim != got.ndim or (values and want.shape != got.shape):
        return Difference(f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}")
    if not values or np.array_equal(want, got):
        return Difference()
    if is_float_tensor(want):
        with np.errstate(all="ignore"):
            return _compare_floats(want, got, tolerance, least_scale)
    wrong = (want != got) & ((want == want) | (got == got))  # Narrow floats may both be NaN.
    allowed = _WRONG_LABELS * tolerance.slack * want.size if tolerance.meaning == "labels" else 0
    return Difference(_example(want, got, wrong) if np.count_nonzero(wrong) > allowed else None)


def _map_values(mapping: dict[Any, Any], keys: dict[Any, Any]) -> Array:
    array = np.array([mapping[key] for key in keys])
    return array.astype(np.float32) if array.dtype.kind == "f" else array  # Maps hold float32.


def _compare_sequences(want: list[Any], got: list[Any], tolerance: Tolerance, values: bool) -> Difference:
    if values and len(want) != len(got):
        return Difference(f"has {len(got)} items, expected {len(want)}")
    items = [compare(a, b, tolerance, values) for a, b in zip(want, got, strict=False)]
    problem = next((item.problem for item in items if item.problem), None)
    return Difference(problem, max((item.error for item in items), default=0.0))


def _example(want: Array, got: Array, wrong: Array) -> str:
    at, count = np.argmax(wrong), np.count_nonzero(wrong)
    return f"differs in {count:,} of {want.size:,} elements, such as {got.flat[at]!s} for {want.flat[at]!s}"


def _widened(array: Array) -> Array:
    return np.atleast_1d(array.astype(np.float32) if array.dtype.itemsize < 4 else array)


def _compare_floats(want: Array, got: Array, tolerance: Tolerance, least_scale: float) -> Difference:
    rtol = _IN_FLOAT16_RTOL if tolerance.in_float16 else _DEFAULT_RTOL[want.dtype.name]
    a, b = _widened(want), _widened(got)
    errors = np.abs(a - b)
    largest = float(errors.max())
    if not np.isfinite(largest):
        finite = np.isfinite(a) & np.isfinite(b)
        wrong = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
        if tolerance.slack > 1:
            wrong &= np.isfinite(a)
        if wrong.any():
            return Difference(_example(want, got, wrong))
        a, errors = np.where(finite, a, 0), np.where(finite, errors, 0)
        largest = float(errors.max())
    if tolerance.is_explicit:
        rtol = rtol if tolerance.rtol is None else tolerance.rtol
        allowed = np.asarray(tolerance.atol + rtol * float(np.abs(a).max()))
    else:
        rtol, scale = min(rtol * tolerance.slack, 0.1), max(scale_of(a), least_scale)
        if tolerance.in_float16:
            allowed = _allowed_in_float16(a, rtol, least_scale, tolerance.meaning)
            if tolerance.allows_outliers and tolerance.meaning != "rounded" and _are_outliers(errors / allowed):
                return Difference(None, largest)
        elif largest <= rtol * scale * _SMALLEST_CHANNEL:
            return Difference(None, largest)
        else:
            allowed = rtol * _magnitudes_allowed(a, scale)
    excess = errors - allowed
    at = np.argmax(excess)
    if excess.flat[at] <= 0:
        return Difference(None, largest)
    limit = np.broadcast_to(allowed, errors.shape).flat[at]
    return Difference(f"has an error of {errors.flat[at]:.3g}, where {limit:.3g} is allowed", largest)


def _allowed_in_float16(want: Array, rtol: float, least_scale: float, meaning: Meaning) -> Array:
    """Return each element's allowed error. A whole model's rounding mixes the channels, so that none stays quiet."""
    if meaning == "probability":
        return np.asarray(rtol)
    if meaning == "ranked" and want.size >= FEW_ELEMENTS:  # An offset that all scores share decides nothing.
        want = want - np.median(want)
    allowed = rtol * np.maximum(np.abs(want), _sorted_magnitudes(want).max(initial=least_scale / 2))
    return np.asarray(np.minimum(allowed, 0.5) if meaning == "rounded" else allowed)


def _are_outliers(ratios: Array) -> bool:
    """Return whether errors, as multiples of what is allowed, are small on average and nowhere gross."""
    return bool(ratios.max() <= _OUTLIER_FACTOR and np.sqrt(np.square(ratios).mean()) <= _OUTLIER_RMS)


def _sorted_magnitudes(array: Array) -> Array:
    """Return a sample of a tensor's magnitudes, without zeros and without values such as -1e9 in a mask."""
    magnitudes = _widened(array).ravel()
    if array.size > _SAMPLED:
        sample = magnitudes[np.random.default_rng(0).integers(0, array.size, _SAMPLED)]
        if sample.any():  # Otherwise it has missed the few values that there may be.
            magnitudes = sample
    magnitudes = np.abs(magnitudes).astype(np.float64)
    magnitudes = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    gaps = np.flatnonzero(magnitudes[1:] > _SENTINEL * np.maximum(magnitudes[:-1], 1))
    return magnitudes[: gaps[0] + 1] if gaps.size else magnitudes


def scale_of(array: Array) -> float:
    """Return how large a tensor's values are. Outliers do not count."""
    magnitudes = _sorted_magnitudes(array)
    return _MEDIANS * float(magnitudes[magnitudes.size // 2]) if magnitudes.size else 0.0


def _loudness(array: Array) -> float:
    """Return the size of a long tensor's large values. Speech is mostly near silence, but its errors are not."""
    magnitudes = _sorted_magnitudes(array)
    return float(np.quantile(magnitudes, _LOUD_QUANTILE)) if magnitudes.size >= _LONG else 0.0


def _magnitudes_allowed(want: Array, scale: float) -> Array:
    """Return, for each element, the number of which rtol may be lost."""
    magnitudes = np.abs(want)
    peaks = np.asarray(np.inf, magnitudes.dtype)  # of the quietest channel that each element is in
    for axis, size in enumerate(want.shape):
        least = 2 if size <= FEW_ELEMENTS else FEW_ELEMENTS  # Among many short channels, some are quiet by chance.
        if size > 1 and want.size >= least * size:
            others = tuple(other for other in range(want.ndim) if other != axis)
            peaks = np.minimum(peaks, magnitudes.max(others, keepdims=True))
    scales = np.maximum(np.minimum(scale, _MEDIANS * peaks), np.minimum(_loudness(want), peaks))
    floor = scale * _SMALLEST_CHANNEL
    if want.dtype.kind == "f" and want.min() >= 0 and want.max() <= 1:
        floor = max(floor, _PROBABILITY_FLOOR)
    return np.asarray(magnitudes + np.maximum(scales, floor))
