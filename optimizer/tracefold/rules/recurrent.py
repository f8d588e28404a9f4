"""Recurrent layers."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.shapes.facts import Op

_INITIAL_STATES = (5, 6)
_MOVERS = traits.MOVES_DATA - {"Concat", "Identity"}


def _is_zeros(b: Rewrite, value: Value) -> bool:
    while (element := b.fill(value)) is None:
        op = b.view(value.producer)
        if op is None or op.type not in _MOVERS:
            return False
        value = op[0]
    return bool(element == 0)


@rule("RNN GRU LSTM")
def zero_state(op: Op, b: Rewrite) -> Result:
    """LSTM(x, ..., zeros) -> LSTM(x, ...), as a first state that is left out is zero; likewise GRU and RNN"""
    zeros = [index for index in _INITIAL_STATES if op.get(index) is not None and _is_zeros(b, op[index])]
    require(zeros)
    inputs = [None if index in zeros else value for index, value in enumerate(op.node.inputs)]
    results = b.multi(op.type, len(op.node.outputs), *inputs, **attrs(op.node))
    return {old: new for old, new in zip(op.node.outputs, results, strict=True) if old.use_count}
