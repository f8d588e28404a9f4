"""Shapes of the ops that rearrange axes and keep every element."""

from __future__ import annotations

from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Dim, InvalidNodeError, MismatchError, Shape, low, product
from tracefold.shapes.facts import Op, UnknownError, known, normal_axes
from tracefold.shapes.rules.table import Sizes, shape_rule, sizes_at_rank


@shape_rule("Reshape")
def reshape(op: Op) -> list[Sizes]:
    given = op.facts_of(op[0]).shape
    target = known(op.vector(1))
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise InvalidNodeError("the target is not a shape")
    allowzero = op.flag("allowzero")
    sizes = [_target_size(axis, target, given, allowzero) for axis in range(len(target))]
    if given is None or sizes.count(None) > 1:
        return [sizes]
    total, rest = product(given), product(size for size in sizes if size is not None)
    is_static = isinstance(total, int) and isinstance(rest, int)
    if None not in sizes:
        if is_static and total != rest:
            raise MismatchError(f"{total} elements cannot take the shape {sizes}")
    elif -1 in target or low(rest) > 0:
        missing = dims.divide(total, rest)
        if missing is None and is_static and (total != 0 or rest != 0):
            raise MismatchError(f"{total} elements cannot be divided by {rest}")
        sizes[sizes.index(None)] = missing
    return [sizes]


def _target_size(axis: int, target: Sizes, given: Shape | None, allowzero: bool) -> Dim | None:
    """Return the size that one entry of a Reshape's target stands for."""
    size = target[axis]
    if size is None or low(size) < 0:  # It is -1, or it could be.
        return None
    if allowzero:
        return size
    if size == 0:
        if given is None:
            return None
        return given[axis]
    if isinstance(size, dims.Sym) and not _zero_means_zero(axis, target, given):
        return None
    return size


def _zero_means_zero(axis: int, target: Sizes, given: Shape | None) -> bool:
    """Return whether a computed size in a Reshape's target can be taken as it is, although a 0 copies the input's size.

    It can where the copied size is then 0 too, or where the Reshape must fail. This weighs one empty axis at a time:
    two unrelated sizes are taken not to be 0 together.
    """
    size = known(target[axis])
    if low(size) > 0:
        return True
    if given is None:
        return False
    if -1 in target or None in target:
        return axis < len(given) and dims.vanishes_with(given[axis], size)
    if axis >= len(given):  # There is no size to copy, so it fails.
        return True
    return all(
        dims.vanishes_with(given[axis], zero) or _fails_if_zero(zero, target, given) for zero in dims.factors(size)
    )


def _fails_if_zero(zero: Dim, target: Sizes, given: Shape) -> bool:
    """Return whether a size of 0 leaves a Reshape's input empty, and the shape that it asks for not."""
    if not dims.vanishes_with(product(given), zero):
        return False
    for axis, size in enumerate(map(known, target)):
        if axis < len(given) and dims.vanishes_with(size, zero):
            size = given[axis]
        if dims.may_vanish_with(size, zero):
            return False
    return True


@shape_rule("Flatten")
def flatten(op: Op) -> list[Sizes]:
    given, axis = op.shape(), op.attr("axis", 1)
    if abs(axis) > len(given):
        raise InvalidNodeError("the axis is out of range")
    return [[product(given[:axis]), product(given[axis:])]]


@shape_rule("Squeeze")
def squeeze(op: Op) -> list[Sizes]:
    axes = op.ints(1, "axes")
    if axes is None:
        return [[size for size in op.dims() if size != 1]]
    if not axes:
        raise UnknownError  # Runtimes disagree on an empty list.
    given, removed = op.shape(), normal_axes(axes, op.rank())
    if any(isinstance(given[axis], int) and given[axis] != 1 for axis in removed):
        raise MismatchError(f"an axis that is squeezed out of {list(given)} is not 1")
    return [[size for axis, size in enumerate(given) if axis not in removed]]


@shape_rule("Unsqueeze")
def unsqueeze(op: Op) -> list[Sizes]:
    sizes, axes = list(op.shape()), known(op.ints(1, "axes"))
    for axis in sorted(normal_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return [sizes]


@shape_rule("Transpose")
def transpose(op: Op) -> list[Sizes]:
    perm = arguments.permutation(op)
    given = sizes_at_rank(op, 0, len(perm))
    return [[given[axis] for axis in perm]]
