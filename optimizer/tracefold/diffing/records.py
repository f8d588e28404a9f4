"""What `tracefold diff` reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tracefold.fingerprint.reasons import Difference
from tracefold.shapes.sketch import Sketch

DiffVerdict = Literal["identical", "constants", "sizes", "structure"]


@dataclass(frozen=True)
class NodeEntry:
    """A node that was added, removed or changed. Its inputs and outputs are given by type and shape."""

    label: str
    op: str
    name: str
    module: str
    attributes: dict[str, str]
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class ValueChange:
    """How far a constant has moved. The distances leave out the places where either value is not finite."""

    size: int
    changed: int  # values
    largest: float  # absolute difference
    relative: float | None  # the norm of the difference over that of the earlier values; None if those are zeros
    rank: int | None  # of the difference, if that is low
    not_finite: tuple[int, int]  # how many values are NaN or infinite, before and after


@dataclass(frozen=True)
class ChangeEntry:
    """A difference, with what the models themselves tell about it."""

    difference: Difference
    old_nodes: list[NodeEntry] = field(default_factory=list)
    new_nodes: list[NodeEntry] = field(default_factory=list)
    values: ValueChange | None = None
    sketches: tuple[Sketch, Sketch] | None = None


@dataclass(frozen=True)
class DiffReport:
    """How the model `b` differs from `a`."""

    a: str
    b: str
    verdict: DiffVerdict
    changes: list[ChangeEntry]
    notes: list[str]  # on what differs but is not run, such as metadata
