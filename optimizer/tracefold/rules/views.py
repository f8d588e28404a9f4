"""Chains of ops that change a tensor's shape and leave the order of its elements alone."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.sizes import constant_target
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Shape, low
from tracefold.shapes.facts import Op, UnknownError, known

_MAY_BE_VIEWS = traits.VIEWS | {"Transpose", "Expand", "Gather"}


def is_view(op: Op) -> bool:
    """Return whether an op keeps the order of elements. A Transpose, Expand or Gather of axes of size 1 does."""
    if op.type == "Transpose":
        moved = [axis for axis in arguments.permutation(op) if op.shape()[axis] != 1]
        return moved == sorted(moved)
    if op.type == "Expand":
        return dims.padded(op.shape(), op.rank(op.out)) == op.shape(op.out)
    if op.type == "Gather":
        return op.shape()[op.axis()] == 1 and op.ints(1) in ((0,), (-1,))
    return True


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """Return the axes of size 1 that `long` has beyond `short`, if that is all that they differ in."""
    added, rest = [], list(short)
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    if rest:
        return None
    return added


def _view_as(op: Op, b: Rewrite, origin: Value) -> Value:
    """Return `origin` with the shape of the op's output, through at most one node."""
    given, shape = op.facts_of(origin).shape, op.shape(op.out)
    if given == shape:
        return origin
    if given is not None and op.type != "Reshape":
        if axes := _added_ones(given, shape):
            return b.with_axes("Unsqueeze", origin, axes)
        if axes := _added_ones(shape, given):
            return b.with_axes("Squeeze", origin, axes)
    try:
        return b.Reshape(origin, constant_target(op, given))
    except UnknownError:
        require(op.type == "Reshape")
    return _reshape_to_same_target(op, b, origin)


def _reshape_to_same_target(op: Op, b: Rewrite, origin: Value) -> Value:
    """Reshape `origin` with a Reshape's own target. A size in it that is 0 when the model runs must still mean 0."""
    given, shape = op.facts_of(origin).shape, op.shape(op.out)
    target = known(op.vector(1))
    if op.attr("allowzero"):
        return b.Reshape(origin, op[1], allowzero=1)
    listed = {axis: known(size) for axis, size in enumerate(target) if size != -1}
    require(all(size != 0 and size == shape[axis] for axis, size in listed.items()))
    if all(low(size) > 0 or _copies_zero(size, given, axis) for axis, size in listed.items()):
        return b.Reshape(origin, op[1], allowzero=op.attr("allowzero"))
    require(b.opset >= 14 and -1 not in target and all(low(size) >= 0 for size in listed.values()))
    return b.Reshape(origin, op[1], allowzero=1)


def _copies_zero(size: dims.Dim, given: Shape | None, axis: int) -> bool:
    """Return whether the input's size, which a 0 in a target copies, is 0 whenever `size` is."""
    return given is not None and axis < len(given) and low(size) >= 0 and dims.vanishes_with(given[axis], size)


@rule(_MAY_BE_VIEWS)
def view_chain(op: Op, b: Rewrite) -> Result:
    """Reshape, Flatten, Squeeze or Unsqueeze of another of these -> one of them, or none"""
    inner = b.source(op[0], _MAY_BE_VIEWS)
    require(is_view(op) and is_view(inner))
    if op.facts_of(inner[0]).shape == op.shape(op.out):
        return inner[0]
    require(b.is_only_reader(op, op[0]))
    return _view_as(op, b, inner[0])


@rule("Squeeze")
def squeeze_unsqueeze(op: Op, b: Rewrite) -> Result:
    """Squeeze(Unsqueeze(x, axes), axes) -> x, whatever the shapes"""
    inner = b.source(op[0], "Unsqueeze")
    require(sorted(known(op.ints(1, "axes"))) == sorted(known(inner.ints(1, "axes"))))
    return inner[0]


@rule(traits.BROADCASTING, must_shrink=True)
def implied_unsqueeze(op: Op, b: Rewrite) -> Result:
    """Add(x, Unsqueeze(y, leading axes)) -> Add(x, y), as broadcasting adds those axes anyway"""
    require(op.opset >= 8)
    for index, value in enumerate(op.inputs):
        inner = b.find(value, traits.VIEWS)
        if inner is None or inner.facts_of(value).values is not None:
            continue
        inputs = [inner[0] if other is value else other for other in op.inputs]
        adds_leading_axes = dims.padded(op.shape(inner[0]), op.rank(index)) == op.shape(index)
        if adds_leading_axes and max(map(op.rank, inputs)) == op.rank(op.out):
            return b.again(op, *inputs)
    raise UnknownError("no operand has leading axes that broadcasting would add")
