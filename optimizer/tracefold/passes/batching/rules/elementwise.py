"""Batch rules of the ops that treat each element on its own."""

from __future__ import annotations

from collections.abc import Iterable

from tracefold.ir import traits
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import Place
from tracefold.passes.batching.registry import Result, batch_rule
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op


def broadcast_operands(op: Op, b: BatchBuilder, indices: Iterable[int], result: Shape, place: Place) -> None:
    for index in indices:
        if op.get(index) is not None:
            op.node.replace_input(index, b.broadcastable(op[index], result, place))


@batch_rule(traits.UNARY | {"Identity", "CastLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli"})
def unary(op: Op, b: BatchBuilder) -> Result:
    return b.place_of(op[0])


@batch_rule("Clip Dropout")
def with_scalars(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    return b.place_of(op[0])


@batch_rule(traits.BROADCASTING | {"PRelu"})
def broadcasting(op: Op, b: BatchBuilder) -> Result:
    result = op.shape(op.out)
    place = b.place_in(result, op.inputs)
    broadcast_operands(op, b, range(len(op.inputs)), result, place)
    return place


@batch_rule("QuantizeLinear DequantizeLinear")
def quantization(op: Op, b: BatchBuilder) -> Result:
    b.require_shared(op)
    if op.shape(1) in ((), (1,)):
        return b.place_of(op[0])
    return b.clear_of(op, range(op.rank()) if op.attr("block_size") else [op.axis(1)])
