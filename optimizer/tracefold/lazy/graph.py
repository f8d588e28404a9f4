"""The recorded graph behind lazy tensors, and its form as a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tracefold.errors import TracefoldError, brief, suggest
from tracefold.ir.order import depth_first
from tracefold.ir.semantics import RANDOM, signature
from tracefold.shapes.facts import MOST_VALUES
from tracefold.shapes.fallback import read_type
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight, store_array

OPSET, _IR_VERSION = 21, 10
CONSTANT, INPUT, COMPUTED = "constant", "input", "computed"


@dataclass(eq=False)
class LazyValue:
    """A value: an array, or an output of a node that has not run yet."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    array: Array | None = None
    kind: str = CONSTANT
    name: str | None = None
    producer: LazyNode | None = None  # until the value is computed

    def set_result(self, array: Array) -> None:
        self.array, self.shape = array, array.shape
        self.kind, self.producer = COMPUTED, None

    def type(self) -> onnx.TypeProto:
        return onnx.helper.make_tensor_type_proto(DataType.from_numpy(self.dtype), self.shape)


@dataclass(eq=False)
class LazyNode:
    proto: onnx.NodeProto  # without the names of its inputs and outputs
    inputs: Sequence[LazyValue | None]
    outputs: list[LazyValue] = field(default_factory=list)


def schema_of(op_type: str) -> onnx.defs.OpSchema:
    found = signature(op_type, "", OPSET)
    if found is None:
        known = (schema.name for schema in onnx.defs.get_all_schemas() if signature(schema.name, "", OPSET))
        raise TracefoldError(f"{op_type!r} is not an ONNX op of opset {OPSET}", hint=suggest(op_type, known))
    return found.schema


def record(
    op_type: str, inputs: Sequence[LazyValue | None], attributes: Mapping[str, Any], outputs: int
) -> list[LazyValue]:
    """Return the outputs of a new node. Types and shapes are checked now, where the mistake was made."""
    schema = schema_of(op_type)
    try:
        proto = onnx.NodeProto(op_type=op_type)
        proto.attribute.extend(_attribute(schema, name, value) for name, value in attributes.items())
        types = _infer_types(schema, proto, inputs, outputs)
    except Exception as error:  # C++ exceptions of many classes
        operands = ", ".join(f"{value.dtype}{list(value.shape or ())}" for value in inputs if value is not None)
        raise TracefoldError(f"{op_type} cannot take {operands or 'that'}: {brief(error)}") from error
    node = LazyNode(proto, inputs)
    node.outputs = [_output_of(node, inferred) for inferred in types]
    return node.outputs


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
        types[name] = value.type()
        if value.kind == CONSTANT and value.array is not None and value.array.size <= MOST_VALUES:
            small_constants[name] = Weight.from_array(value.array).to_proto()
    inferred = onnx.shape_inference.infer_node_outputs(schema, named, types, small_constants)
    return [inferred.get(name, onnx.TypeProto()) for name in named.output]


def _output_of(node: LazyNode, inferred: onnx.TypeProto) -> LazyValue:
    dtype, shape, _ = read_type(inferred)
    if dtype == DataType.UNDEFINED:
        raise TracefoldError(f"{node.proto.op_type} does not give a tensor of a known type")
    sizes = None
    if shape is not None:
        sizes = tuple(size if isinstance(size, int) else None for size in shape)
    return LazyValue(dtype.numpy(), sizes, producer=node)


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


@dataclass
class Trace:
    """What has to run for some values. Random results are outputs too, so that each is drawn only once."""

    model: onnx.ModelProto
    feed: dict[str, Array]
    computed: set[str]  # the inputs that are results of earlier traces
    outputs: list[LazyValue]

    @staticmethod
    def of(values: Sequence[LazyValue]) -> Trace:
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid("", OPSET)])
        model.graph.name = "lazy"
        nodes = depth_first(values, lambda value: value.producer, lambda node: filter(None, node.inputs))
        outputs = list(dict.fromkeys([*values, *_random_results(nodes)]))
        trace = Trace(model, {}, set(), outputs)
        names = {value: _output_name(index) for index, value in enumerate(outputs) if value.producer is not None}
        for node in nodes:
            trace._add_node(node, names)
        for value in outputs:
            model.graph.output.add(name=trace._name(value, names), type=value.type())
        return trace

    def _add_node(self, node: LazyNode, names: dict[LazyValue, str]) -> None:
        proto = self.model.graph.node.add()
        proto.CopyFrom(node.proto)
        proto.input.extend(self._name(value, names) for value in node.inputs)
        for index, value in enumerate(node.outputs):
            name = f"value{len(self.model.graph.node)}.{index}"
            if value.producer is not None:  # An output that was computed before keeps that result.
                name = names.setdefault(value, name)
            proto.output.append(name)

    def _name(self, value: LazyValue | None, names: dict[LazyValue, str]) -> str:
        """Return a value's name in the graph. An array is added to the graph when it is first met."""
        if value is None:
            return ""
        if value not in names:
            names[value] = self._add_array(value)
        return names[value]

    def _add_array(self, value: LazyValue) -> str:
        assert value.array is not None
        graph = self.model.graph
        if value.kind == CONSTANT:
            name = f"constant{len(graph.initializer)}"
            store_array(graph, name, value.array)
            return name
        name = value.name or f"input{len(graph.input)}"
        if name in self.feed:
            raise TracefoldError(f"two inputs are called {name!r}", hint="Give `as_input` distinct names.")
        graph.input.add(name=name, type=value.type())
        self.feed[name] = value.array
        if value.kind == COMPUTED:
            self.computed.add(name)
        return name

    def export(self) -> onnx.ModelProto:
        """Return a copy in which results of earlier traces are constants."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        inputs = [info for info in self.model.graph.input if info.name not in self.computed]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        for name in sorted(self.computed):
            store_array(model.graph, name, self.feed[name])
        return model


def _random_results(nodes: Iterable[LazyNode]) -> Iterator[LazyValue]:
    for node in nodes:
        if node.proto.op_type in RANDOM or node.proto.op_type == "Dropout":
            yield from (value for value in node.outputs if value.producer is not None)


def _output_name(index: int) -> str:
    if index == 0:
        return "output"
    return f"output{index}"
