"""The recorded graph behind lazy tensors, and its form as a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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
class Cell:
    """A value: an array, or an output of a call that has not run yet."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    array: Array | None = None
    kind: str = CONSTANT
    name: str | None = None
    call: Call | None = None

    def settle(self, array: Array) -> None:
        self.array, self.shape, self.kind, self.call = array, array.shape, COMPUTED, None

    def type(self) -> onnx.TypeProto:
        return onnx.helper.make_tensor_type_proto(DataType.from_numpy(self.dtype), self.shape)


@dataclass(eq=False)
class Call:
    node: onnx.NodeProto  # without the names of its inputs and outputs
    inputs: Sequence[Cell | None]
    outputs: list[Cell] = field(default_factory=list)


def schema_of(op_type: str) -> onnx.defs.OpSchema:
    found = signature(op_type, "", OPSET)
    if found is None:
        known = (schema.name for schema in onnx.defs.get_all_schemas() if signature(schema.name, "", OPSET))
        raise TracefoldError(f"{op_type!r} is not an ONNX op of opset {OPSET}", hint=suggest(op_type, known))
    return found.schema


def record(op_type: str, inputs: Sequence[Cell | None], attributes: Mapping[str, Any], outputs: int) -> list[Cell]:
    """Return the outputs of a new call. Types and shapes are checked now, where the mistake was made."""
    schema, node = schema_of(op_type), onnx.NodeProto(op_type=op_type)
    given = {f"i{index}": cell for index, cell in enumerate(inputs) if cell is not None}
    try:
        for name, value in attributes.items():
            kind = int(schema.attributes[name].type) if name in schema.attributes else None  # type: ignore[call-overload]
            node.attribute.append(onnx.helper.make_attribute(name, _attribute(value, kind), attr_type=kind))
        named = onnx.NodeProto(op_type=op_type, attribute=node.attribute, output=[f"o{i}" for i in range(outputs)])
        named.input.extend("" if cell is None else f"i{index}" for index, cell in enumerate(inputs))
        small = {
            n: c.array
            for n, c in given.items()
            if c.kind == CONSTANT and c.array is not None and c.array.size <= MOST_VALUES
        }
        data = {name: Weight.from_array(array).to_proto() for name, array in small.items()}
        types = {name: cell.type() for name, cell in given.items()}
        inferred = onnx.shape_inference.infer_node_outputs(schema, named, types, data)
    except Exception as error:  # C++ exceptions of many classes
        operands = ", ".join(f"{cell.dtype}{list(cell.shape or ())}" for cell in given.values())
        raise TracefoldError(f"{op_type} cannot take {operands or 'that'}: {brief(error)}") from error
    call = Call(node, inputs)
    for name in named.output:
        dtype, shape, _ = read_type(inferred.get(name, onnx.TypeProto()))
        if dtype == DataType.UNDEFINED:
            raise TracefoldError(f"{op_type} does not give a tensor of a known type")
        sizes = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        call.outputs.append(Cell(dtype.numpy(), sizes, call=call))
    return call.outputs


def _attribute(value: Any, kind: int | None) -> Any:
    if kind == onnx.AttributeProto.TENSOR and not isinstance(value, onnx.TensorProto):
        return Weight.from_array(value).to_proto()
    if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        return np.asarray(value, float).tolist()
    if kind == onnx.AttributeProto.INT and isinstance(value, type | np.dtype):
        return DataType.from_numpy(np.dtype(value)).value
    return value


@dataclass
class Trace:
    """What has to run for some cells. Random results are outputs too, so that each is drawn only once."""

    model: onnx.ModelProto
    feed: dict[str, Array]
    computed: set[str]  # the inputs that are results of earlier traces
    outputs: list[Cell]

    @staticmethod
    def of(cells: Sequence[Cell]) -> Trace:
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid("", OPSET)])
        model.graph.name = "lazy"
        trace = Trace(model, {}, set(), list(cells))
        calls = depth_first(cells, lambda cell: cell.call, lambda call: filter(None, call.inputs))
        trace.outputs += [
            c for call in calls if call.node.op_type in RANDOM | {"Dropout"} for c in call.outputs if c.call
        ]
        trace.outputs = list(dict.fromkeys(trace.outputs))
        names = {cell: f"output{index or ''}" for index, cell in enumerate(trace.outputs) if cell.call is not None}
        for call in calls:
            node = model.graph.node.add()
            node.CopyFrom(call.node)
            node.input.extend("" if cell is None else trace._name(cell, names) for cell in call.inputs)
            for index, cell in enumerate(call.outputs):  # One that has its value already keeps it.
                name = f"value{len(model.graph.node)}.{index}"
                node.output.append(name if cell.call is None else names.setdefault(cell, name))
        for cell in trace.outputs:
            model.graph.output.add(name=trace._name(cell, names), type=cell.type())
        return trace

    def _name(self, cell: Cell, names: dict[Cell, str]) -> str:
        if cell not in names:
            assert cell.array is not None
            graph = self.model.graph
            if cell.kind == CONSTANT:
                names[cell] = f"constant{len(graph.initializer)}"
                store_array(graph, names[cell], cell.array)
            else:
                names[cell] = name = cell.name or f"input{len(graph.input)}"
                if name in self.feed:
                    raise TracefoldError(f"two inputs are called {name!r}", hint="Give `as_input` distinct names.")
                graph.input.add(name=name, type=cell.type())
                self.feed[name] = cell.array
                self.computed |= {name} if cell.kind == COMPUTED else set()
        return names[cell]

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
