"""Computes an op in wider types, where the target opset lacks the op for the node's own."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.ir.semantics import standard_signature
from tracefold.passes.opset.translator import Results, Translator
from tracefold.shapes.facts import Op, known
from tracefold.weights.datatypes import DataType

# Type -> those that hold each of its values, the best first.
_WIDER = {
    **dict.fromkeys([DataType.FLOAT16, DataType.BFLOAT16], (DataType.FLOAT,)),
    **dict.fromkeys([DataType.BOOL, DataType.INT8, DataType.UINT8], (DataType.INT32, DataType.FLOAT)),
    **dict.fromkeys([DataType.INT16, DataType.UINT16], (DataType.INT32, DataType.FLOAT)),
    **dict.fromkeys([DataType.INT32, DataType.UINT32], (DataType.INT64, DataType.DOUBLE)),
    DataType.FLOAT: (DataType.DOUBLE,),
}
# Their results depend on the types themselves.
_TYPE_BOUND = traits.QUANTIZATION | traits.names("BitCast BitShift Cast CastLike")
_CHOOSING = traits.names("Clip Max Min Relu")  # Integers are better compared than converted.


def in_wider_types(op: Op, b: Translator) -> Results:
    """Cast the inputs that a node's opset does not take, and cast the results back."""
    values = [*op.inputs, *(value for value in op.node.outputs if value.name)]
    if op.type in _TYPE_BOUND or op.node.subgraphs or not all(op.facts_of(value).dtype for value in values):
        return None
    if op.type in _CHOOSING and op.dtype().is_integer():
        return None
    signature = known(standard_signature(op.type, "", op.opset))
    formals = signature.schema.inputs
    sharing: dict[str, list[Value]] = {}  # the inputs of each type parameter
    for index, value in enumerate(op.node.inputs):
        if value is not None:
            sharing.setdefault(formals[min(index, len(formals) - 1)].type_str, []).append(value)
    wider: dict[Value | None, Value] = {}
    for parameter, inputs in sharing.items():
        choices = [(op.dtype(value), *_WIDER.get(op.dtype(value), ())) for value in inputs]
        allowed = [each for each in choices[0] if f"tensor({each.name.lower()})" in signature.constraints[parameter]]
        common = next((dtype for dtype in allowed if all(dtype in each for each in choices)), None)
        if common is None:
            return None
        wider |= {value: b.Cast(value, to=common.value) for value in inputs if op.dtype(value) != common}
    if not wider:
        return None
    results = b.revised(op, *(wider.get(value, value) for value in op.node.inputs))
    return [_narrowed(b, new, old) if old.name else None for old, new in zip(op.node.outputs, results, strict=True)]


def _narrowed(b: Translator, value: Value, like: Value) -> Value:
    if b.dtype(like) == DataType.BOOL != b.dtype(value):
        return b.Greater(value, 0)  # The maximum of nothing is negative, and stands for false.
    return b.cast(value, like)
