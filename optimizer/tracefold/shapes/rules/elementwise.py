"""Shapes of the ops that keep their inputs' shape, broadcast them, or reduce some axes."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.shapes import arguments
from tracefold.shapes.dims import broadcast_shapes
from tracefold.shapes.facts import Op
from tracefold.shapes.rules.table import Sizes, shape_rule


@shape_rule(traits.UNARY)
@shape_rule("BatchNormalization CastLike Clip CumSum Hardmax Identity InstanceNormalization LogSoftmax Softmax")
@shape_rule("LayerNormalization RMSNormalization GroupNormalization Scatter ScatterElements ScatterND Trilu LRN")
def same_as_first(op: Op) -> list[Sizes]:
    if len(op.node.outputs) > 1:
        raise NotImplementedError
    return [op.shape()]


@shape_rule("Dropout")
def dropout(op: Op) -> list[Sizes]:
    return [op.shape(), op.shape()]


@shape_rule(traits.BROADCASTING)
@shape_rule("PRelu")  # onnxruntime lets the slope stretch the input too.
def broadcast(op: Op) -> list[Sizes]:
    return [broadcast_shapes(*map(op.shape, op.inputs))]


@shape_rule(traits.REDUCTIONS)
def reduce(op: Op) -> list[Sizes]:
    axes, keepdims = arguments.reduced_axes(op), op.flag("keepdims", True)
    sizes = []
    for axis, size in enumerate(op.shape()):
        if axis not in axes:
            sizes.append(size)
        elif keepdims:
            sizes.append(1)
    return [sizes]


@shape_rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def classification_loss(op: Op) -> list[Sizes]:
    """Return the shapes of a loss. onnxruntime takes fewer labels than scores, and gives a loss for each label."""
    if op.attr("reduction") == "none":
        return [op.shape(1), op.shape(0)]
    return [(), op.shape(0)]
