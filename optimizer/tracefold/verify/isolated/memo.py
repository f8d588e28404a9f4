"""Remembers what checks have worked out, so that equal layers and later variants of a program cost little."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracefold.ir.graph import Value
from tracefold.runtime.sandbox import RunError
from tracefold.shapes.facts import PLAIN
from tracefold.verify.isolated import UnprovedError
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight


@dataclass(eq=False)
class Tensor:
    """A type and a shape, with the `content` unless that is to be made up. Equal tensors are one object."""

    dtype: DataType
    shape: tuple[int, ...]
    content: Weight | None = None
    blank: Tensor = field(init=False)  # the same without content

    def array(self) -> Any:
        assert self.content is not None
        return self.content.numpy()


Tensors = Mapping[Value | None, Tensor]


class Memo:
    """What has been worked out so far. Its keys are contents, so it holds for any model."""

    def __init__(self) -> None:
        self.outputs: dict[Hashable, Sequence[Tensor] | RunError] = {}  # by a step's kind and inputs
        self.errors: dict[Hashable, float] = {}  # of the regions that agreed, by their structure and border
        self.magnitudes: dict[Tensor, Any] = {}
        self._tensors: dict[Hashable, Tensor] = {}

    def tensor(self, dtype: DataType, shape: tuple[int, ...], content: Weight | None = None) -> Tensor:
        key = dtype, shape, content and content.digest()
        if key not in self._tensors:
            if dtype not in PLAIN:
                raise UnprovedError(f"it has values of type {dtype.name.lower()}")
            tensor = self._tensors[key] = Tensor(dtype, shape, content)
            tensor.blank = self.tensor(dtype, shape) if content else tensor
        return self._tensors[key]

    def holding(self, content: Any) -> Tensor:
        if not isinstance(content, Weight | np.ndarray):
            raise UnprovedError("it has values that are not tensors")
        weight = content if isinstance(content, Weight) else Weight.from_array(content)
        return self.tensor(weight.dtype, weight.dims, weight)
