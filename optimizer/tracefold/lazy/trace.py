"""The trace of some lazy values, and its form as an ONNX model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import onnx

from tracefold.errors import TracefoldError
from tracefold.ir.order import depth_first
from tracefold.lazy.graph import COMPUTED, CONSTANT, OPSET, LazyNode, LazyValue, Operation, Shape, type_proto
from tracefold.weights.blocks import Array
from tracefold.weights.weight import store_array

_IR_VERSION = 10

# Values are numbered: the outputs of nodes from 0 up, and arrays from -1 down. None is an input that is left out.
Step = tuple[Operation, tuple[int | None, ...]]
Leaf = tuple[str, str | None, np.dtype[Any], Shape]  # an array's kind, name, type and shape
_producer = attrgetter("producer")


def _operands(node: LazyNode) -> Iterable[LazyValue]:
    return filter(None, node.inputs)


class Trace:
    """The ops and arrays that compute some lazy values. Random results are outputs too, so each is drawn only once."""

    def __init__(self, values: Sequence[LazyValue]) -> None:
        self.arrays: list[Array] = []
        self._leaves: list[Leaf] = []
        self._steps: list[Step] = []
        self.outputs = list(dict.fromkeys(values))
        numbers: dict[LazyValue | None, int | None] = {None: None}
        count = 0
        for node in depth_first(values, _producer, _operands):
            for operand in node.inputs:
                if operand not in numbers:
                    numbers[operand] = self._add_array(operand)
            self._steps.append((node.operation, tuple(map(numbers.get, node.inputs))))
            for value in node.outputs:
                if value.producer is not None:  # An output that was computed before keeps that result.
                    numbers[value] = count
                    if node.operation.is_random and value not in self.outputs:
                        self.outputs.append(value)
                count += 1
        for value in self.outputs:
            if value not in numbers:
                numbers[value] = self._add_array(value)
        self._results = tuple(map(numbers.get, self.outputs))

    def _add_array(self, value: LazyValue | None) -> int:
        assert value is not None and value.array is not None
        self.arrays.append(value.array)
        self._leaves.append((value.kind, value.name, value.dtype, value.shape))
        return -len(self.arrays)

    def key(self) -> Hashable:
        """Return a cache key. Traces with equal keys differ only in the contents of their arrays."""
        return (*self._steps, *self._leaves, self._results)

    def array_names(self) -> list[str]:
        names: dict[str, None] = {}
        constants = 0
        for kind, name, _, _ in self._leaves:
            if kind == CONSTANT:
                name = f"constant{constants}"
                constants += 1
            name = name or f"input{len(names) - constants}"
            if name in names:
                raise TracefoldError(f"two inputs are called {name!r}", hint="Give `as_input` distinct names.")
            names[name] = None
        return list(names)

    def model(self, for_export: bool = False) -> onnx.ModelProto:
        """Return the trace as a model. In one `for_export`, the results of earlier traces are constants."""
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid("", OPSET)])
        graph = model.graph
        graph.name = "lazy"
        names = {number: f"output{index or ''}" for index, number in enumerate(self._results)}
        types: dict[int | None, onnx.TypeProto] = {}
        for index, name in enumerate(self.array_names()):
            kind, _, dtype, shape = self._leaves[index]
            names[-1 - index], types[-1 - index] = name, type_proto(dtype, shape)
            if kind == CONSTANT or (for_export and kind == COMPUTED):
                store_array(graph, name, self.arrays[index])
            else:
                graph.input.add(name=name, type=type_proto(dtype, shape))
        count = 0
        for operation, operands in self._steps:
            node = graph.node.add()
            node.CopyFrom(operation.proto)
            node.input.extend("" if number is None else names[number] for number in operands)
            for index, output_type in enumerate(operation.output_types):
                node.output.append(names.setdefault(count, f"value{len(graph.node)}.{index}"))
                types[count] = type_proto(*output_type)
                count += 1
        for number in self._results:
            graph.output.add(name=names[number], type=types[number])
        return model
