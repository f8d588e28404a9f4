"""Shapes of Concat and Split."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, MismatchError, Shape, low, static
from tracefold.shapes.facts import Op
from tracefold.shapes.rules.table import Sizes, shape_rule


@shape_rule("Concat")
def concat(op: Op) -> list[Sizes]:
    shapes, axis = list(map(op.shape, op.inputs)), op.axis()
    sizes: list[Dim | None] = []
    for index, column in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            sizes.append(sum(column))
        elif len(set(column)) == 1:
            sizes.append(column[0])
        else:
            sizes.append(_joined_size(shapes, axis, index))
    return [sizes]


def _joined_size(shapes: Sequence[Shape], axis: int, index: int) -> Dim | None:
    """Return a Concat's size on another axis than its own, where the inputs' sizes are not known to be equal."""
    binding = binding_sizes(shapes, axis, index)
    fixed = sorted({size for size in binding if isinstance(size, int)})
    if len(fixed) > 1:
        raise MismatchError(f"the sizes {fixed[0]} and {fixed[1]} differ on axis {index}")
    if fixed:
        return fixed[0]
    if binding:
        return binding[0]
    if low(shapes[0][axis]) > 0:
        return shapes[0][index]
    return None


def binding_sizes(shapes: Sequence[Shape], axis: int, index: int) -> list[Dim]:
    """Return the sizes on axis `index` that the result of a Concat along `axis` is sure to have.

    onnxruntime lets an empty input have any sizes. That does no harm if the input has no length along `axis`, or
    if the result is empty too. Otherwise it leaves a part of the result unwritten, which counts as failing.
    """
    others = (size for shape in shapes for place, size in enumerate(shape) if place not in (axis, index))
    if any(low(size) <= 0 for size in others):
        return []
    return [shape[index] for shape in shapes if low(shape[axis]) > 0]


@shape_rule("Split")
def split(op: Op) -> list[Sizes]:
    given, axis = op.shape(), op.axis()
    whole = given[axis]
    parts = op.vector(1, "split") or _even_parts(op, whole)
    if len(parts) != len(op.node.outputs) or not _may_add_up(parts, whole):
        raise MismatchError(f"the size {whole} cannot be split into {list(parts)}")
    return [[*given[:axis], part, *given[axis + 1 :]] for part in parts]


def _even_parts(op: Op, whole: Dim) -> Sizes:
    count = len(op.node.outputs)
    if not isinstance(whole, int):
        return [dims.divide(whole, count)] * count
    if not op.attr("num_outputs"):
        return [whole // count] * count
    part = (whole + count - 1) // count  # Rounded up, so the last part may be smaller.
    return [part] * (count - 1) + [whole - part * (count - 1)]


def _may_add_up(parts: Sizes, whole: Dim) -> bool:
    fixed = static(parts)
    if fixed is None or not isinstance(whole, int):
        return True
    return min(fixed) >= 0 and sum(fixed) == whole
