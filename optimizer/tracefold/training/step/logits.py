"""Finds the logits of a model that ends in Softmax or Sigmoid, since cross-entropy and bce apply those themselves."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tracefold.errors import TracefoldError, present
from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.edit import remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.query import before_identities
from tracefold.options.training import Loss, TrainingOptions
from tracefold.shapes import arguments
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.dims import product
from tracefold.shapes.facts import Op, UnknownError, normal_axis
from tracefold.training.tuning.layers import sigmoid_of_two_classes
from tracefold.weights.blocks import Array

OutputKind = Literal["logits", "probabilities"]  # Log-probabilities are logits too.
_APPLIED_BY_LOSS = {"cross-entropy": ("Softmax", "LogSoftmax"), "bce": ("Sigmoid",)}
_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
_PASSING = traits.SELECTS_ELEMENTS | {"Cast", "Log"}


def expose_logits(model: Model, loss: Loss, class_axis: int) -> OutputKind:
    """Take the final activation out of a model with one output, as the loss applies it. Return what the output held."""
    if loss not in _APPLIED_BY_LOSS:
        return "logits"
    if loss == "cross-entropy" and _expose_two_classes(model):
        return "probabilities"
    chain = _final_nodes(model.graph.outputs[0])
    if not chain:
        return "logits"
    activation, *after = chain
    logarithms = [node for node in after if node.op_type == "Log"]
    is_applied_by_loss = activation.op_type in _APPLIED_BY_LOSS[loss]
    if loss == "bce":
        expected = "logits, or a Sigmoid"
        fits = is_applied_by_loss and not logarithms
    else:
        expected = "logits, or a Softmax over the last axis or that of --class-axis"
        fits = is_applied_by_loss and _classes_end_on(class_axis, ShapeAnalysis(model).infer_all(), chain)
    if not fits:
        cause = f"--loss {loss} expects {expected}, and the output comes from another {activation.op_type}"
        hint = "Choose another --loss or --class-axis, or give the model a new last layer with --head."
        raise TracefoldError(cause, file=model.label, hint=hint)
    for node in (activation, *logarithms):
        _bypass(model, node)
    if logarithms or activation.op_type == "LogSoftmax":
        return "logits"
    return "probabilities"


def _expose_two_classes(model: Model) -> bool:
    """Replace a final [1 - Sigmoid(z), Sigmoid(z)] by the logits [0, z]. Return whether the model ends so."""
    concat = before_identities(model.graph.outputs[0]).producer
    sigmoid = sigmoid_of_two_classes(concat)
    if concat is None or sigmoid is None:
        return False
    b, z = Builder(ShapeAnalysis(model).infer_all()), present(sigmoid.inputs[0])
    shape = b.shapes[z].shape  # It is unknown after a Scaler. The step's check would then show a wrong loss.
    if (shape is not None and shape[1:] != (1,)) or attr(concat, "axis") not in (1, -1):
        return False
    concat.replace_input(0, b.Mul(z, 0))
    concat.replace_input(1, z)
    b.move_before(concat)
    return True


def holds_probabilities(output: Array, options: TrainingOptions) -> bool:
    """Return whether the values that cross-entropy is to read are probabilities already."""
    if options.loss != "cross-entropy" or output.size < 2:
        return False
    return bool(output.min() >= 0) and np.allclose(output.sum(options.class_axis, np.float64), 1, atol=1e-3)


def _final_nodes(output: Value) -> list[Node]:
    """Return the activation behind an output, and the nodes after it that only move its values or take their log."""
    chain: list[Node] = []
    node = output.producer
    while node is not None and not node.domain and node.inputs and node.inputs[0] is not None:
        chain.insert(0, node)
        if node.op_type in _ACTIVATIONS:
            return chain
        if node.op_type not in _PASSING:
            break
        node = node.inputs[0].producer
    return []


def _classes_end_on(class_axis: int, shapes: ShapeAnalysis, chain: list[Node]) -> bool:
    """Return whether the axis that a Softmax normalizes is the output's `class_axis`, and still whole."""
    ops = [op for op in map(shapes.op, chain) if op is not None]
    if len(ops) < len(chain):
        return False
    try:
        axis = _normalized_axis(ops[0])
        for op in ops[1:]:
            axis = _follow_axis(op, axis)
        return axis == (class_axis if class_axis < 0 else class_axis - ops[-1].rank(ops[-1].out))
    except (UnknownError, ValueError):
        return False


def _normalized_axis(softmax: Op) -> int:
    """Return a Softmax's axis counted from the end, so that the usual case needs no known rank."""
    axis = softmax.attr("axis", -1 if softmax.opset >= 13 else 1)
    if axis == -1:
        return -1
    shape = softmax.shape()
    axis = normal_axis(axis, len(shape)) - len(shape)
    if softmax.opset >= 13:
        return axis
    # Before opset 13 it normalized all axes from there on as one. Unless just one is longer than 1, this raises.
    [only] = [later for later in range(axis, 0) if shape[later] != 1]
    return only


def _follow_axis(op: Op, axis: int) -> int:
    """Return where an axis of the op's input, counted from the end, is in its output."""
    if op.type in ("Identity", "Cast", "Log"):
        return axis
    given, result = op.shape(), op.shape(op.out)
    if op.type == "Transpose":
        return arguments.permutation(op).index(axis + len(given)) - len(given)
    if op.type == "Gather" and op.axis() < axis + len(given):
        return axis
    if op.type == "Slice" and all(cut.axis != axis + len(given) for cut in arguments.cuts(op)):
        return axis
    if op.type in traits.VIEWS:
        inner_size = product(given[axis:][1:])
        for place in range(-len(result), 0):
            if result[place] == given[axis] and product(result[place:][1:]) == inner_size:
                return place
    raise UnknownError


def _bypass(model: Model, node: Node) -> None:
    """Replace a node by an Identity of its first input."""
    assert node.graph is not None
    passed = Value()
    node.graph.insert_before(node, [Node("Identity", node.inputs[:1], [passed])])
    node.outputs[0].redirect_to(passed)
    take_over(model, node.outputs[0], passed)
    remove_node(node)
