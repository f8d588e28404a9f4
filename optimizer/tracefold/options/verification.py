"""The options of verification."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tracefold.options.values import ArraysLike, PathLike, check, check_range


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """`inputs`, and each name in `test_shape` and `test_dim`, takes one value or a list of them."""

    inputs: ArraysLike | Sequence[ArraysLike] | None = None
    test_shape: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] = field(default_factory=dict)
    test_dim: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    custom_ops: PathLike | None = None
    rtol: float | None = None
    atol: float = 0.0

    def __post_init__(self) -> None:
        check_range("rtol", self.rtol, 0)
        check_range("atol", self.atol, 0)
        for name, sizes in self.test_dims.items():
            check(bool(sizes), f"--test-dim {name} has no size")
            for size in sizes:
                check_range(f"test_dim {name}", size, 0, 2**62)
        for name, shapes in self.test_shapes.items():
            for size in chain.from_iterable(shapes):
                check(-1 <= size < 2**62, f"--test-shape {name}: {size} is not a size", "Use -1 for any size.")

    @property
    def given_inputs(self) -> list[ArraysLike]:
        if self.inputs is None:
            return []
        if isinstance(self.inputs, Sequence) and not isinstance(self.inputs, str):
            return list(self.inputs)
        return [self.inputs]

    @property
    def test_shapes(self) -> dict[str, list[list[int]]]:
        return {name: _as_shapes(given) for name, given in self.test_shape.items()}

    @property
    def test_dims(self) -> dict[str, list[int]]:
        return {name: list(given) if isinstance(given, Sequence) else [given] for name, given in self.test_dim.items()}


def _as_shapes(given: Sequence[Any]) -> list[list[int]]:
    is_list_of_shapes = len(given) > 0 and isinstance(given[0], Sequence)
    return [list(shape) for shape in given] if is_list_of_shapes else [list(given)]
