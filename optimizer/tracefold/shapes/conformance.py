"""What the standard demands of a node beyond its inputs and attributes being there. onnxruntime is more lenient."""

from __future__ import annotations

import onnx

from tracefold.ir.semantics import NEGATIVE_AXES_SINCE_11, OpSignature
from tracefold.shapes.facts import Facts, Op
from tracefold.weights.datatypes import DataType


def type_name(facts: Facts) -> str:
    """Return a value's type as schemas spell it, such as "seq(tensor(float))", or "" if it is not known."""
    if facts.container is not None:
        return _spelled(onnx.TypeProto.FromString(facts.container))
    return f"tensor({facts.dtype.name.lower()})" if facts.dtype else ""


def _spelled(proto: onnx.TypeProto) -> str:
    if proto.HasField("sequence_type"):
        return f"seq({_spelled(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"optional({_spelled(proto.optional_type.elem_type)})"
    return f"tensor({DataType.of(proto.tensor_type.elem_type).name.lower()})"


def wrong_types(op: Op, signature: OpSignature) -> set[str]:
    """Return the types of a node's values that a schema does not allow, alone or together."""
    wrong: set[str] = set()
    bound: dict[str, str] = {}
    for values, formals in ((op.node.inputs, signature.schema.inputs), (op.node.outputs, signature.schema.outputs)):
        for index, value in enumerate(values):
            if value is None or not (name := type_name(op.facts_of(value))) or "undefined" in name:
                continue
            formal = formals[min(index, len(formals) - 1)]
            if name not in signature.constraints[formal.type_str]:
                wrong.add(name)
            elif formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
                wrong |= {name, bound[formal.type_str]}
    return wrong


def has_early_negative_axis(op: Op) -> bool:
    """Return whether a node counts an axis from the back, at an opset that does not."""
    if op.opset >= 11 or op.type not in NEGATIVE_AXES_SINCE_11:
        return False
    axes = [op.attr("axis", 0), *op.attr("axes", ())]
    if op.type == "Slice" and op.get(3) is not None:
        axes += op.facts_of(op[3]).values or ()
    return any(isinstance(axis, int) and axis < 0 for axis in axes)
