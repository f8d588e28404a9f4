"""Batch rules of the layers that have a batch axis of their own."""

from __future__ import annotations

from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import MIXES, Place, RefusedError
from tracefold.passes.batching.registry import Result, batch_rule
from tracefold.passes.batching.rules.elementwise import broadcast_operands
from tracefold.shapes.facts import Op

_SEQUENCE_LENGTHS, _INITIAL_STATES, _PEEPHOLES = 4, (5, 6), 7


def _on_first_axis(op: Op, b: BatchBuilder, index: int = 0) -> Place:
    return b.clear_of(op, range(1, op.rank(index)), index)


@batch_rule(
    "Conv ConvTranspose ConvInteger QLinearConv AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool "
    "GlobalMaxPool BatchNormalization GroupNormalization InstanceNormalization LRN DepthToSpace SpaceToDepth "
    "Col2Im STFT"
)
def batch_first(op: Op, b: BatchBuilder) -> Result:
    if op.attr("training_mode"):
        raise RefusedError(MIXES)
    if any(value.use_count for value in op.node.outputs[1:]):
        raise RefusedError("gives statistics or indices that count over the whole batch")
    b.require_shared(op)
    return _on_first_axis(op, b)


@batch_rule("GridSample")
def grid_sample(op: Op, b: BatchBuilder) -> Result:
    place = _on_first_axis(op, b, 0 if op[0] in b.places else 1)
    b.align(op, (0, 1), place)
    return place


@batch_rule("RNN GRU LSTM")
def recurrent(op: Op, b: BatchBuilder) -> Result:
    if op.attr("layout") or any(op.get(index) in b.places for index in (1, 2, 3, _PEEPHOLES)):
        raise RefusedError("has a layout or weights that tracefold cannot follow")
    place = b.clear_of(op, (0, 2))
    b.align(op, [_SEQUENCE_LENGTHS], place.at(0))
    b.align(op, _INITIAL_STATES, place)
    return [place.at(2), place, place]


@batch_rule("Attention")
def attention(op: Op, b: BatchBuilder) -> Result:
    place = _on_first_axis(op, b, next((index for index in range(3) if op[index] in b.places), 0))
    broadcast_operands(op, b, [3], (op.shape()[0], 1, 1, 1), place)
    b.align(op, (0, 1, 2, 4, 5, 6), place)
    return place


@batch_rule("RotaryEmbedding")
def rotary_embedding(op: Op, b: BatchBuilder) -> Result:
    place = _on_first_axis(op, b)
    b.align(op, (1, 2) if op.get(3) is None else (3,), place)
    return place
