"""Batch rules of the ops that read or change a shape."""

from __future__ import annotations

from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import Place, RefusedError
from tracefold.passes.batching.registry import Replaced, Result, batch_rule
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op, known, normal_axes


@batch_rule("Shape")
def shape(op: Op, b: BatchBuilder) -> Result:
    """Return the shape at the fixed batch size. The rules of its readers put the real size in."""
    return Replaced(b.sizes(op.shape()[op.attr("start") : op.attr("end")]), None)


@batch_rule("Size")
def size(op: Op, b: BatchBuilder) -> Result:
    return Replaced(b.Gather(b.sizes([dims.product(op.shape())]), b.const(0, "int64")), None)


@batch_rule("Transpose")
def transpose(op: Op, b: BatchBuilder) -> Result:
    place = b.place_of(op[0])
    return place.at(arguments.permutation(op).index(place.axis))


@batch_rule("Unsqueeze")
def unsqueeze(op: Op, b: BatchBuilder) -> Result:
    place, rank = b.place_of(op[0]), op.rank(op.out)
    added = normal_axes(known(op.ints(1, "axes")), rank)
    return place.at([axis for axis in range(rank) if axis not in added][place.axis])


@batch_rule("Squeeze")
def squeeze(op: Op, b: BatchBuilder) -> Result:
    place = b.place_of(op[0])
    removed = normal_axes(op.ints(1, "axes") or (), op.rank())
    if not removed or place.axis in removed:
        return view(op, b)
    return place.at(place.axis - sum(axis < place.axis for axis in removed))


@batch_rule("Reshape Flatten")
def view(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    result = op.shape(op.out)
    place = _place_in_view(op.shape(), b.place_of(op[0]), result, b.fixed)
    return Replaced(b.reshape(op[0], place.resized(result, b.batch)), place)


def _place_in_view(given: Shape, place: Place, result: Shape, fixed: int) -> Place:
    """Find the axis of the result that spans the batch, in the order of the elements.

    A batch of 1 fits between any two axes. It takes an axis of size 1 if there is one, and else joins the next axis.
    """
    before = dims.product(given[: place.axis]) * place.outer
    fitting = []
    for axis, size in enumerate(result):
        outer = dims.divide(before, dims.product(result[:axis]))
        inner = None if outer is None else dims.divide(size, outer * fixed)
        if outer is not None and inner is not None:
            fitting.append(Place(axis, outer, inner))
    if not fitting:
        raise RefusedError("spreads the batch over several axes" if result else "drops the batch axis")
    whole_axes = [each for each in fitting if each.is_whole_axis]
    if not whole_axes:
        return fitting[-1]
    ones_before = sum(dims.product(given[:axis]) == before for axis in range(place.axis))
    return whole_axes[min(ones_before, len(whole_axes) - 1)]


@batch_rule("Expand")
def expand(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    result = op.shape(op.out)
    place = b.place_in(result, [op[0]])
    target = [1 if axis == place.axis else size for axis, size in enumerate(result)]
    return Replaced(b.Expand(b.broadcastable(op[0], result, place), b.sizes(target)), place)


@batch_rule("Tile")
def tile(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    place = b.place_of(op[0])
    return place._replace(outer=place.outer * known(known(op.vector(1))[place.axis]))
