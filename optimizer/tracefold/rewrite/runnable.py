"""Checks that onnxruntime can still load a graph after a change.

Folding does not import onnxruntime, which is slow to load. So the types of its CPU kernels are listed here, for the ops
that rules introduce, and the tests compare the list with real runs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tracefold.ir.graph import Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.conformance import has_early_negative_axis, type_name, wrong_types
from tracefold.shapes.facts import MOST_VALUES, PLAIN, TRACKED, Facts, Op
from tracefold.shapes.fallback import infer_with_onnx
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_ORDINARY = PLAIN | {DataType.BFLOAT16, DataType.STRING}
_FLOAT8 = frozenset([DataType.FLOAT8E4M3FN, DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2, DataType.FLOAT8E5M2FNUZ])
_PACKED = frozenset([DataType.INT4, DataType.UINT4])
# Op -> the element types of its first input that onnxruntime runs, at every opset whose schema allows them.
KERNEL_TYPES: dict[str, frozenset[DataType]] = {
    "Add": frozenset([DataType.FLOAT, DataType.DOUBLE, DataType.INT64]),
    "MatMul": frozenset([DataType.FLOAT, DataType.DOUBLE]),
    **dict.fromkeys(["Attention", "Clip", "HardSigmoid", "HardSwish", "RotaryEmbedding"], frozenset([DataType.FLOAT])),
    **dict.fromkeys(["Mul", "Pad", "ReduceMax"], frozenset([DataType.FLOAT])),
    **dict.fromkeys(["Max", "Sub"], frozenset([DataType.INT64])),
    "Cast": _ORDINARY | _FLOAT8 | _PACKED,
    "Concat": _ORDINARY,
    "Expand": _ORDINARY - {DataType.BFLOAT16},
    "Gather": _ORDINARY,
    "Gelu": frozenset([DataType.FLOAT, DataType.FLOAT16]),
    "Gemm": frozenset([DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16]),
    "Identity": _ORDINARY | _FLOAT8,
    "LayerNormalization": frozenset([DataType.FLOAT]),
    "RMSNormalization": frozenset([DataType.FLOAT]),
    "Reshape": _ORDINARY,
    "SequenceConstruct": _ORDINARY - {DataType.BFLOAT16},
    "Shape": _ORDINARY,
    "Slice": frozenset([DataType.FLOAT, DataType.INT32, DataType.INT64]),
    "Split": _ORDINARY,
    "Squeeze": _ORDINARY,
    "Transpose": frozenset([DataType.FLOAT, DataType.FLOAT16]),
    "Unsqueeze": _ORDINARY,
}
# These run every ordinary type that the ops they replace can take.
_FOR_UNKNOWN_TYPES = {op for op, types in KERNEL_TYPES.items() if types >= _ORDINARY} | {"SequenceConstruct"}


def can_run(shapes: ShapeAnalysis, node: Node, replaced: Collection[Node]) -> bool:
    """Return whether a new node is valid at the graph's opset, and runs wherever the `replaced` nodes did."""
    found = shapes.semantics.signature(node)
    if found is None or shapes.op(node) is None:
        return False
    if _breaks_standard(shapes, node) and not any(_breaks_standard(shapes, old) for old in replaced):
        return False
    operand = _first_operand(shapes, node)
    for old in replaced:
        if old.op_id == node.op_id and _first_operand(shapes, old).dtype == operand.dtype:
            return True
    if operand.container is not None:
        return type_name(operand) in found.allowed_types(0)
    if operand.dtype == DataType.UNDEFINED:  # as in a function, which may be called with any type
        return node.op_type in _FOR_UNKNOWN_TYPES
    has_kernel = operand.dtype in KERNEL_TYPES.get(node.op_type, ())
    return has_kernel and found.accepts(0, operand.dtype)


def _breaks_standard(shapes: ShapeAnalysis, node: Node) -> bool:
    """Return whether a node has a type or an axis that its opset does not allow, though onnxruntime may."""
    op, found = shapes.op(node), shapes.semantics.signature(node)
    return op is not None and found is not None and bool(wrong_types(op, found) or has_early_negative_axis(op))


def is_unlisted(node: Node, replaced: Iterable[Node]) -> bool:
    """Return whether a rule brings in an op that `KERNEL_TYPES` lacks. That is a bug, as `can_run` would refuse it."""
    return node.op_type not in KERNEL_TYPES and all(old.op_id != node.op_id for old in replaced)


def _first_operand(shapes: ShapeAnalysis, node: Node) -> Facts:
    if not node.inputs or node.inputs[0] is None:
        return Facts()
    return shapes[node.inputs[0]]


def _is_reshape_with_zero_and_rest(node: Node, target: Weight) -> bool:
    return node.op_type == "Reshape" and {0, -1} <= set(target.numpy().flat)


def fails_as_constant(shapes: ShapeAnalysis, value: Value, weight: Weight) -> bool:
    """Return whether loading would fail on one of a value's readers, once it can see that the value is `weight`.

    Loading infers shapes from constants. That rejects an invalid node in a branch that is never taken, and a Reshape
    of an empty tensor to a target with 0 and -1, which onnxruntime runs.
    """
    if weight.dtype not in TRACKED or weight.size > MOST_VALUES:
        return False

    def constant_of(operand: Value) -> Weight | None:
        if operand is value:
            return weight
        return shapes.constant(operand)

    for reader in value.readers():
        if reader.graph is shapes.root and not _is_reshape_with_zero_and_rest(reader, weight):
            continue
        if reader.domain or reader.subgraphs or shapes.semantics.signature(reader) is None:
            continue
        before = Op(reader, shapes.opset, shapes.__getitem__, shapes.constant)
        after = Op(reader, shapes.opset, shapes.__getitem__, constant_of)
        if not infer_with_onnx(after, shapes.opset) and infer_with_onnx(before, shapes.opset):
            return True
    return False
