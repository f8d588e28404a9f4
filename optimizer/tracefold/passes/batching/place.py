"""Where the examples of a batch lie in a tensor."""

from __future__ import annotations

from typing import NamedTuple

from tracefold.shapes.dims import Dim, Shape


class Place(NamedTuple):
    """The position of the batch in a tensor: one axis, which is laid out as [outer, batch, inner]."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    @property
    def is_whole_axis(self) -> bool:
        return self.outer == 1 and self.inner == 1

    def at(self, axis: int) -> Place:
        return self._replace(axis=axis)

    def resized(self, shape: Shape, batch: Dim) -> Shape:
        """Return a shape as it is at another batch size."""
        return (*shape[: self.axis], self.outer * batch * self.inner, *shape[self.axis + 1 :])


class RefusedError(Exception):
    """An error for a node that cannot take another batch size. Its text completes "the node ..."."""


MIXES = "mixes the examples of a batch"
