"""Lays out a sketch in rows, for the template that draws it in SVG."""

from __future__ import annotations

from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from tracefold.errors import printable
from tracefold.shapes.sketch import Box, Sketch

_CHARACTER, _LINE, _PADDING, _GAP, _ARROW = 6.7, 14, 10, 24, 3  # pixels, for the style sheet's font of 11
_LONGEST = 40  # characters
_SWEEPS = 3


@dataclass(eq=False)
class Cell:
    """A box, or the place where an edge crosses a row. `x` is its centre and `y` its top."""

    box: Box | None = None
    texts: list[str] = field(default_factory=list)
    width: int = 0
    height: int = 0
    x: float = 0
    y: int = 0
    above: list[Cell] = field(default_factory=list)
    below: list[Cell] = field(default_factory=list)


class Drawing(NamedTuple):
    view_box: tuple[int, int, int, int]
    cells: list[Cell]
    paths: list[str]


def lay_out(sketch: Sketch) -> Drawing:
    """Put each box in the lowest row above its readers, and then near its neighbours."""
    cells = list(map(_cell, sketch.boxes))
    readers = {place: [target for source, target in sketch.edges if source == place] for place in range(len(cells))}
    levels: dict[int, int] = {}
    for place in TopologicalSorter(readers).static_order():
        levels[place] = max((levels[reader] + 1 for reader in readers[place]), default=0)
    rows = [[cells[place] for place in readers if levels[place] == level] for level in range(max(levels.values()) + 1)]
    routes = []
    for source, target in sketch.edges:
        crossings = {level: Cell() for level in range(levels[source] - 1, levels[target], -1)}
        for level, crossing in crossings.items():
            rows[level].append(crossing)
        routes.append([cells[source], *crossings.values(), cells[target]])
        for upper, lower in pairwise(routes[-1]):
            upper.below.append(lower)
            lower.above.append(upper)
    for _ in range(_SWEEPS):
        for row in rows:
            _arrange(row, {cell: cell.below for cell in row})
        for row in reversed(rows):
            _arrange(row, {cell: cell.above or cell.below for cell in row})
    bottom = -_GAP
    for row in reversed(rows):
        top, height = bottom + _GAP, max(cell.height for cell in row)
        bottom = top + height
        for cell in row:
            cell.y, cell.height = top, height
    sides = [round(cell.x + side * cell.width / 2) for row in rows for cell in row for side in (-1, 1)]
    return Drawing((min(sides) - 2, -2, max(sides) - min(sides) + 4, bottom + 4), cells, list(map(_path, routes)))


def _cell(box: Box) -> Cell:
    whole = map(printable, (box.title, *box.lines))
    texts = [text if cell_len(text) <= _LONGEST else set_cell_size(text, _LONGEST - 1) + "…" for text in whole]
    return Cell(box, texts, round(_CHARACTER * max(map(cell_len, texts))) + 2 * _PADDING, _LINE * len(texts) + _PADDING)


def _arrange(row: list[Cell], neighbours: dict[Cell, list[Cell]]) -> None:
    """Move each cell to the mean of its neighbours, as far as the others in its row leave room."""
    wanted = {cell: fmean(other.x for other in neighbours[cell] or [cell]) for cell in row}
    row.sort(key=wanted.__getitem__)
    row[0].x = wanted[row[0]]
    for left, cell in pairwise(row):
        cell.x = max(wanted[cell], left.x + (left.width + cell.width) / 2 + _PADDING)
    drift = fmean(cell.x - wanted[cell] for cell in row)
    for cell in row:
        cell.x -= drift


def _path(route: list[Cell]) -> str:
    """Return a curve that bends only between the rows."""
    steps = [f"M{route[0].x:.0f} {route[0].y + route[0].height}"]
    for upper, lower in pairwise(route):
        middle, end = lower.y - _GAP // 2, lower.y - _ARROW
        x = lower.x + max(-1, min(1, (upper.x - lower.x) / 80)) * lower.width / 4  # Arrows arrive side by side.
        steps.append(f"V{lower.y - _GAP}C{upper.x:.0f} {middle} {x:.0f} {middle - _ARROW} {x:.0f} {end}")
    return "".join(steps)
