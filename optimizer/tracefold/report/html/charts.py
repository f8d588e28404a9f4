"""Scales the curves of a training run for the template that draws them in SVG."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from tracefold.report.records import TrainReport

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 540, 10, 230  # of the plot, in the template's picture
_MOST_POINTS, _TICKS = 240, 5
_Point = tuple[float, float]


class Curve(NamedTuple):
    kind: str  # its class in the style sheet
    name: str
    points: list[_Point]


class Chart(NamedTuple):
    """Curves and ticks, in the picture's coordinates."""

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def charts_of(report: TrainReport) -> list[Chart]:
    first = report.steps - len(report.losses) + 1
    size = max(1, math.ceil(len(report.losses) / _MOST_POINTS))
    starts = range(0, len(report.losses), size)
    by_step = [(first + start, fmean(report.losses[start : start + size])) for start in starts]
    epochs = report.epochs
    losses = [
        Curve("steps", "each step" if size == 1 else f"mean of {size:,} steps", _finite(by_step)),
        Curve("epochs", "mean of an epoch", _finite((epoch.steps, epoch.loss) for epoch in epochs)),
        Curve("validation", "validation", _finite((epoch.steps, epoch.validation_loss) for epoch in epochs)),
    ]
    accuracy = Curve("validation", "validation", _finite((epoch.steps, epoch.validation_accuracy) for epoch in epochs))
    wanted = {"Loss": losses, "Accuracy": [accuracy]}
    return [_chart(title, curves) for title, curves in wanted.items() if any(curve.points for curve in curves)]


def _finite(points: Iterable[tuple[int, float | None]]) -> list[_Point]:
    return [(x, y) for x, y in points if y is not None and math.isfinite(y)]


def _chart(title: str, curves: Sequence[Curve]) -> Chart:
    xs, ys = zip(*(point for curve in curves for point in curve.points), strict=True)
    x_ticks, y_ticks = _ticks(0, max(*xs, _TICKS)), _ticks(min(0, *ys), max(ys))

    def across(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1], 1)

    def up(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    scaled = [Curve(kind, name, [(across(x), up(y)) for x, y in points]) for kind, name, points in curves if points]
    return Chart(title, scaled, [(across(x), f"{x:,.0f}") for x in x_ticks], [(up(y), f"{y:.4g}") for y in y_ticks])


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers that enclose a range."""
    high = high if high > low else low + 1
    least = (high - low) / _TICKS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
