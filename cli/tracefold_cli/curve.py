"""Draws a loss curve in text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

_CURVE_WIDTH, _CURVE_HEIGHT = 60, 8  # in characters
_BLOCKS = " ▁▂▃▄▅▆▇█"
_LEVELS_PER_ROW = len(_BLOCKS) - 1


def curve(losses: Sequence[float]) -> Iterator[str]:
    """Draw the losses as columns, each the mean of its share of the steps."""
    means = _column_means(losses)
    low, high = min(means), max(means)
    spread = high - low
    if spread == 0:
        spread = 1
    levels = _LEVELS_PER_ROW * _CURVE_HEIGHT
    heights = [1 + round((mean - low) / spread * (levels - 1)) for mean in means]
    labels = {0: f"{low:.4g}", _CURVE_HEIGHT - 1: f"{high:.4g}"}
    for row in reversed(range(_CURVE_HEIGHT)):
        blocks = "".join(_block(height, row) for height in heights)
        yield f"{labels.get(row, ''):>10} │{blocks}"
    yield f"{'loss':>10} └ steps 1 to {len(losses):,}"


def _column_means(losses: Sequence[float]) -> list[float]:
    width = min(_CURVE_WIDTH, len(losses))
    means = []
    for column in range(width):
        share = losses[column * len(losses) // width : (column + 1) * len(losses) // width]
        means.append(sum(share) / len(share))
    return means


def _block(height: int, row: int) -> str:
    """Return the character that a column of this height has in a row, counted from the bottom."""
    filled = height - _LEVELS_PER_ROW * row
    return _BLOCKS[min(max(filled, 0), _LEVELS_PER_ROW)]
