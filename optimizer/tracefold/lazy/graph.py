"""The values and nodes that lazy tensors record."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

from tracefold.errors import TracefoldError, brief, suggest
from tracefold.ir.semantics import signature
from tracefold.ir.traits import BROADCASTING, RANDOM, UNARY
from tracefold.shapes.facts import MOST_VALUES
from tracefold.shapes.fallback import read_type
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

OPSET = 21
CONSTANT, INPUT, COMPUTED = "constant", "input", "computed"
_SHAPED_BY_SHAPES = BROADCASTING | UNARY | {"MatMul", "Gather", "GatherND", "Clip", "Concat"}
_MOST_REMEMBERED = 4096

Shape = tuple[int | None, ...] | None
Type = tuple[np.dtype[Any], Shape]


@dataclass(eq=False, slots=True)
class LazyValue:
    """A value: an array, or an output of a node that has not run yet."""

    dtype: np.dtype[Any]
    shape: Shape
    array: Array | None = None
    producer: LazyNode | None = None  # until the value is computed
    kind: str = CONSTANT
    name: str | None = None

    def set_result(self, array: Array) -> None:
        self.array, self.shape = array, array.shape
        self.kind, self.producer = COMPUTED, None


@dataclass(eq=False, frozen=True)
class Operation:
    """An op with its attributes, for operands of certain types. Loops record the same ones again and again."""

    proto: onnx.NodeProto  # without the names of its inputs and outputs
    output_types: list[Type]
    is_random: bool


@dataclass(eq=False, slots=True)
class LazyNode:
    """A recorded use of an `Operation`."""

    operation: Operation
    inputs: Sequence[LazyValue | None]
    outputs: list[LazyValue]


def constant(value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> LazyValue:
    """Return a constant that holds a copy of a value. Python floats become float32."""
    array = np.array(value, dtype)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TracefoldError(f"a Tensor holds numbers or booleans, not {array.dtype}")
    return LazyValue(array.dtype, array.shape, array)


def type_proto(dtype: np.dtype[Any], shape: Shape) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(DataType.from_numpy(dtype), shape)


@lru_cache(maxsize=512)
def schema_of(op_type: str) -> onnx.defs.OpSchema:
    found = signature(op_type, "", OPSET)
    if found is None:
        known = (schema.name for schema in onnx.defs.get_all_schemas() if signature(schema.name, "", OPSET))
        raise TracefoldError(f"{op_type!r} is not an ONNX op of opset {OPSET}", hint=suggest(op_type, known))
    return found.schema


def apply(op_type: str, *inputs: LazyValue | None, **attributes: Any) -> LazyValue:
    return record(op_type, inputs, attributes, 1)[0]


_operations: dict[Hashable, Operation] = {}


def record(
    op_type: str, inputs: Sequence[LazyValue | None], attributes: Mapping[str, Any], outputs: int
) -> list[LazyValue]:
    """Return the outputs of a new node. Types and shapes are checked now, where the mistake was made."""
    key: list[Hashable] = [op_type, outputs]
    for value in inputs:
        key.append(value and (value.dtype, value.shape))
    if op_type not in _SHAPED_BY_SHAPES:
        key += [array.tobytes() if array is not None else None for array in map(_small_constant, inputs)]
    if attributes:
        key += [(name, _attribute_key(attribute)) for name, attribute in attributes.items()]
    operation = _operations.get(tuple(key))
    if operation is None:
        if len(_operations) >= _MOST_REMEMBERED:
            _operations.clear()
        operation = _operations[tuple(key)] = _infer(op_type, inputs, attributes, outputs)
    node = LazyNode(operation, inputs, [])
    for dtype, shape in operation.output_types:
        node.outputs.append(LazyValue(dtype, shape, None, node))
    return node.outputs


def _attribute_key(value: Any) -> Hashable:
    """Return a cache key for an attribute. Anything but numbers, text and types gets a key that equals no other."""
    if isinstance(value, list | tuple):
        return tuple(map(_attribute_key, value))
    if isinstance(value, int | float | str | type | np.dtype | np.generic):
        return repr(value)
    return object()


def _small_constant(value: LazyValue | None) -> Array | None:
    if value is None or value.kind != CONSTANT or value.array is None or value.array.size > MOST_VALUES:
        return None
    return value.array


def _infer(op_type: str, inputs: Sequence[LazyValue | None], attributes: Mapping[str, Any], outputs: int) -> Operation:
    schema = schema_of(op_type)
    try:
        proto = onnx.NodeProto(op_type=op_type)
        proto.attribute.extend(_attribute(schema, name, value) for name, value in attributes.items())
        types = _infer_types(schema, proto, inputs, outputs)
    except Exception as error:  # C++ exceptions of many classes
        operands = ", ".join(f"{value.dtype}{list(value.shape or ())}" for value in inputs if value is not None)
        raise TracefoldError(f"{op_type} cannot take {operands or 'that'}: {brief(error)}") from error
    is_random = op_type in RANDOM or op_type == "Dropout"
    return Operation(proto, [_tensor_type(op_type, inferred) for inferred in types], is_random)


def _infer_types(
    schema: onnx.defs.OpSchema, proto: onnx.NodeProto, inputs: Sequence[LazyValue | None], outputs: int
) -> list[onnx.TypeProto]:
    named = onnx.NodeProto(op_type=proto.op_type, attribute=proto.attribute)
    named.output.extend(f"o{index}" for index in range(outputs))
    types, small_constants = {}, {}
    for index, value in enumerate(inputs):
        if value is None:
            named.input.append("")
            continue
        name = f"i{index}"
        named.input.append(name)
        types[name] = type_proto(value.dtype, value.shape)
        if (array := _small_constant(value)) is not None:
            small_constants[name] = Weight.from_array(array).to_proto()
    inferred = onnx.shape_inference.infer_node_outputs(schema, named, types, small_constants)
    return [inferred.get(name, onnx.TypeProto()) for name in named.output]


def _tensor_type(op_type: str, inferred: onnx.TypeProto) -> Type:
    dtype, shape, _ = read_type(inferred)
    if dtype == DataType.UNDEFINED:
        raise TracefoldError(f"{op_type} does not give a tensor of a known type")
    if shape is None:
        return dtype.numpy(), None
    return dtype.numpy(), tuple(size if isinstance(size, int) else None for size in shape)


def _attribute(schema: onnx.defs.OpSchema, name: str, value: Any) -> onnx.AttributeProto:
    kind = None
    if name in schema.attributes:
        kind = int(schema.attributes[name].type)  # type: ignore[call-overload]
    return onnx.helper.make_attribute(name, _attribute_value(value, kind), attr_type=kind)


def _attribute_value(value: Any, kind: int | None) -> Any:
    if kind == onnx.AttributeProto.TENSOR and not isinstance(value, onnx.TensorProto):
        return Weight.from_array(value).to_proto()
    if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        return np.asarray(value, float).tolist()
    if kind == onnx.AttributeProto.INT and isinstance(value, type | np.dtype):
        return DataType.from_numpy(np.dtype(value)).value
    return value
