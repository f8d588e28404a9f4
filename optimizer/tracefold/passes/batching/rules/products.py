"""Batch rules of matrix products."""

from __future__ import annotations

from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import MIXES, Place, RefusedError
from tracefold.passes.batching.registry import Replaced, Result, batch_rule
from tracefold.passes.batching.rules.elementwise import broadcast_operands
from tracefold.shapes import dims
from tracefold.shapes.einsum import axis_labels
from tracefold.shapes.facts import Op


@batch_rule("MatMul MatMulInteger QLinearMatMul")
def matmul(op: Op, b: BatchBuilder) -> Result:
    left, right = 0, 3 if op.type == "QLinearMatMul" else 1
    if any(value in b.places for index, value in enumerate(op.node.inputs) if index not in (left, right)):
        raise RefusedError("takes its scales from the examples")
    summed = {left: op.rank(left) - 1, right: max(op.rank(right) - 2, 0)}
    places = {index: b.clear_of(op, [axis], index) for index, axis in summed.items() if op[index] in b.places}
    stack = dims.broadcast_shapes(op.shape(left)[:-2], op.shape(right)[:-2])
    in_matrix = [index for index, place in places.items() if place.axis >= op.rank(index) - 2]
    if not in_matrix:
        place = b.place_in((*stack, 1, 1), [op[left], op[right]])
        for index in (left, right):
            broadcast_operands(op, b, [index], (*stack, *dims.padded(op.shape(index)[-2:], 2)), place)
        return place
    if len(places) == 1:
        return places[left].at(len(stack)) if left in places else places[right].at(op.rank(op.out) - 1)
    if b.fixed > 1 or op.type != "MatMul":
        raise RefusedError(MIXES)
    return _for_each_example(op, b)


def _for_each_example(op: Op, b: BatchBuilder) -> Result:
    result = op.shape(op.out)
    operands = [
        b.reshape(b.stacked(value), (b.batch, *dims.padded(op.shape(value), len(result)))) for value in op.inputs
    ]
    place = Place(0, inner=result[0])
    return Replaced(b.unstacked(b.MatMul(*operands), result, place), place)


@batch_rule("Gemm")
def gemm(op: Op, b: BatchBuilder) -> Result:
    summed = {0: 0 if op.attr("transA") else 1, 1: 1 if op.attr("transB") else 0}
    places = [b.clear_of(op, [axis], index).at(index) for index, axis in summed.items() if op[index] in b.places]
    if len(places) != 1:
        raise RefusedError(MIXES)
    broadcast_operands(op, b, [2], op.shape(op.out), places[0])
    return places[0]


@batch_rule("Einsum")
def einsum(op: Op, b: BatchBuilder) -> Result:
    operands, output = axis_labels(op)
    first = next(index for index, value in enumerate(op.inputs) if value in b.places)
    place = b.clear_of(op, [axis for axis, label in enumerate(operands[first]) if label not in output], first)
    label = operands[first][place.axis]
    for index, labels in enumerate(operands):
        if labels.count(label) > 1 or (label not in labels and op[index] in b.places):
            raise RefusedError(MIXES)
        if label in labels:
            broadcast_operands(op, b, [index], op.shape(index), place.at(labels.index(label)))
    if op.shape(op.out)[output.index(label)] != op.shape(first)[place.axis]:
        raise RefusedError(MIXES)
    return place.at(output.index(label))
