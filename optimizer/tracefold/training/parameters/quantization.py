"""Finds the scales of quantized weights. They are floats beside a layer, and one step of Adam would wreck them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value

# Ops that take scales as inputs: the standard's, and onnxruntime's own.
_QUANTIZED_OP = re.compile(r"Quant|Dequant|^Q[A-Z]|Integer|NBits|Bnb4")
_KEEPS_INTEGERS = traits.KEEPS_ELEMENTS | {"Cast", "Gather", "Sub"}


def quantization_scales(nodes: Iterable[Node]) -> set[Value]:
    """Return the operands of quantized ops, and the factors that turn quantized integers back into floats."""
    scales: set[Value] = set()
    integers: set[Value] = set()  # perhaps held as floats, but not yet scaled
    dynamic_scales: set[Value] = set()  # the scales that dynamic quantization finds
    for node in nodes:
        operands = [value for value in node.inputs if value is not None]
        integers.update(filter(_is_quantized_weight, operands))
        if node.op_type == "DynamicQuantizeLinear":
            dynamic_scales.update(node.outputs[1:2])
        elif node.op_type in traits.INTEGER_PRODUCTS:
            integers.update(node.outputs)
        elif _QUANTIZED_OP.search(node.op_type):
            scales.update(operands[1:])
        elif node.op_type in _KEEPS_INTEGERS and operands and operands[0] in integers:
            integers.update(node.outputs)
            scales.update(operands[1:])  # a zero point
        elif node.op_type in ("Mul", "Div"):
            is_quantized = [value in integers or value in dynamic_scales for value in operands]
            if any(is_quantized):
                scales.update(operands)
                if all(is_quantized):  # The weight's own scale is still to come.
                    integers.update(node.outputs)
    return scales


def _is_quantized_weight(value: Value) -> bool:
    weight = value.weight
    return weight is not None and weight.dtype.is_integer() and weight.dtype.bitwidth <= 8 and weight.size > 1
