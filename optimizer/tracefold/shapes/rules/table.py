"""The table of shape rules. A rule returns the sizes of each output, with None for a size that is unknown.

A rule raises `UnknownError` if it cannot even tell a rank, `InvalidNodeError` if the node cannot run, and
`NotImplementedError` to leave the node to the onnx package.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracefold.ir.traits import OpTable
from tracefold.shapes.dims import Dim, InvalidNodeError, MismatchError
from tracefold.shapes.facts import Op, known

Sizes = Sequence[Dim | None]
RULES = OpTable[Callable[[Op], list[Sizes]]]()
shape_rule = RULES.register


def listed_sizes(op: Op, index: int) -> list[Dim | None]:
    """Return the contents of an input that lists sizes."""
    sizes = list(known(op.vector(index)))
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise MismatchError("a size is negative")
    return sizes


def sizes_at_rank(op: Op, index: int, rank: int) -> Sizes:
    """Return the sizes of an input that must have a certain rank, even if nothing is known of it."""
    shape = op.facts_of(op[index]).shape
    if shape is None:
        return [None] * rank
    if len(shape) != rank:
        raise InvalidNodeError(f"an input has rank {len(shape)}, not {rank}")
    return shape
