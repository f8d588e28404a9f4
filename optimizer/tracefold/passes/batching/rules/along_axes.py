"""Batch rules of the ops that work along some axes, and leave the others alone."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import MIXES, RefusedError
from tracefold.passes.batching.registry import Replaced, Result, batch_rule
from tracefold.passes.batching.rules.elementwise import broadcast_operands
from tracefold.shapes import arguments
from tracefold.shapes.facts import Op, known, normal_axes, normal_axis


@batch_rule("Softmax LogSoftmax Hardmax")
def softmax(op: Op, b: BatchBuilder) -> Result:
    if op.opset < 13:  # It then takes all axes from `axis` on as one.
        return b.clear_of(op, range(op.axis(1), op.rank()))
    return b.clear_of(op, [op.axis(-1)])


@batch_rule("LayerNormalization RMSNormalization")
def layer_normalization(op: Op, b: BatchBuilder) -> Result:
    place = b.clear_of(op, range(op.axis(-1), op.rank()))
    broadcast_operands(op, b, (1, 2), op.shape(), place)
    return place


@batch_rule("LpNormalization TopK Split")
def along_attribute(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    return b.clear_of(op, [op.axis(0 if op.type == "Split" else -1)])


@batch_rule("CumSum")
def cumulative(op: Op, b: BatchBuilder) -> Result:
    return b.clear_of(op, normal_axes(known(op.ints(1)), op.rank()))


@batch_rule("Trilu")
def triangle(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    return b.clear_of(op, [op.rank() - 2, op.rank() - 1])


@batch_rule(traits.REDUCTIONS | {"ArgMax", "ArgMin"})
def reduction(op: Op, b: BatchBuilder) -> Result:
    axes = arguments.reduced_axes(op) if op.type in traits.REDUCTIONS else [op.axis()]
    place = b.clear_of(op, axes)
    if op.flag("keepdims", default=True):
        return place
    return place.at(place.axis - sum(axis < place.axis for axis in axes))


@batch_rule("Pad")
def pad(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    return b.clear_of(op, [axis for axis, pads in enumerate(arguments.paddings(op)) if pads != (0, 0)])


@batch_rule("Slice")
def slice_(op: Op, b: BatchBuilder) -> Result:
    """Return the place after a Slice. A cut that takes all of the batch axis is dropped."""
    b.require_shared(op)
    place = b.place_of(op[0])
    axes = [cut.axis for cut in arguments.cuts(op)]
    if place.axis not in axes or op.shape()[place.axis] != op.shape(op.out)[place.axis]:
        return b.clear_of(op, axes)
    cuts = arguments.static_cuts(op)
    if any(cut.axis == place.axis and cut.step != 1 for cut in cuts):
        raise RefusedError(MIXES)
    others = [cut for cut in cuts if cut.axis != place.axis]
    return Replaced(b.slice(op[0], others) if others else op[0], place)


@batch_rule("Concat")
def concat(op: Op, b: BatchBuilder) -> Result:
    first = next(index for index, value in enumerate(op.inputs) if value in b.places)
    if len(op.inputs) == 1:
        return b.place_of(op[0])
    place = b.clear_of(op, [op.axis()], first)
    b.align(op, range(len(op.inputs)), place)
    return place


@batch_rule("Resize Upsample")
def resize(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    given, result = op.shape(), op.shape(op.out)
    place = b.clear_of(op, [axis for axis in range(len(given)) if given[axis] != result[axis]])
    axes = normal_axes(op.attr("axes", range(len(given))), len(given))
    if op.get(3) is not None and place.axis in axes:
        if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise RefusedError("scales the batch axis with the others")
        sizes = place.resized(result, b.batch)
        op.node.replace_input(3, b.sizes([sizes[axis] for axis in axes]))
    return place


@batch_rule("OneHot")
def one_hot(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    place = b.place_of(op[0])
    if normal_axis(op.attr("axis", -1), op.rank() + 1) <= place.axis:
        return place.at(place.axis + 1)
    return place
