"""The element types of a standard op's outputs."""

from __future__ import annotations

from tracefold.ir.semantics import OpSignature
from tracefold.shapes.facts import Op
from tracefold.weights.datatypes import DataType


def output_dtype(op: Op, signature: OpSignature, index: int) -> DataType:
    if op.type == "Cast":
        if not 0 <= op.attr("to") <= max(DataType):
            return DataType.UNDEFINED
        return DataType(op.attr("to"))
    if op.type == "ConstantOfShape":
        if op.attr("value") is None:
            return DataType.FLOAT
        return DataType(op.attr("value").dtype)
    source = signature.output_types[min(index, len(signature.output_types) - 1)]  # The last may be variadic.
    if isinstance(source, DataType):
        return source
    if source is not None:
        value = op.get(source)
        if value is not None:
            return op.facts_of(value).dtype
    return DataType.UNDEFINED
