"""What the user asks of a check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tracefold.runtime.comparison import Tolerance
from tracefold.runtime.feeds import Feed


@dataclass(frozen=True, kw_only=True)
class Request:
    tolerance: Tolerance = field(default_factory=Tolerance)
    given: Sequence[Feed] = ()  # Inputs that one of these lacks are generated.
    test_shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # by input
    test_dims: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by the name of an axis
    custom_ops: Path | None = None  # a library for onnxruntime
    trusts_names: bool = True  # whether inner values of one name are meant to be equal in the two models

    @property
    def names_sizes(self) -> bool:
        return bool(self.given or self.test_shapes or self.test_dims)
