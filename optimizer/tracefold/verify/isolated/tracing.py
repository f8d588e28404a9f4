"""Finds the shape of every value for one set of inputs. It asks onnx and onnxruntime, never tracefold's inference."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.graph import Node, Value
from tracefold.limits import MIB
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import Pieces, RunError
from tracefold.shapes.facts import FLOATS
from tracefold.shapes.fallback import read_type
from tracefold.storage.encode import write_attribute
from tracefold.verify.isolated import UnprovedError
from tracefold.verify.isolated.memo import Memo, Tensor, Tensors
from tracefold.verify.isolated.outline import Outline, Step
from tracefold.weights.datatypes import DataType

# onnx's inference checks too little of these, or differs from onnxruntime at the edges. They run on zeros instead.
_RUN_FOR_SHAPE = traits.names("ConvTranspose Resize Slice Squeeze")
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, KeyError)
_MOST_RUNS, _MOST_BYTES = 2000, 64 * MIB  # of the nodes that are really computed for one set of inputs


def runs_for_shape(node: Node) -> bool:
    is_rounded = node.op_type in traits.POOLS and (attr(node, "ceil_mode") or "SAME" in attr(node, "auto_pad", ""))
    return bool(is_rounded) or node.op_type in _RUN_FOR_SHAPE


class Tracer:
    """Follows a set of inputs through the steps of an outline. Equal steps on equal inputs are worked out once."""

    def __init__(self, outline: Outline, pieces: Pieces, memo: Memo) -> None:
        self._outline, self._pieces, self._memo = outline, pieces, memo
        read = [*(step.inputs for step in outline.steps.values()), *outline.pairs, outline.outputs.values()]
        self._constants = {
            value: memo.holding(value.weight) for each in read for value in each if value and value.weight
        }
        self._runs = self._bytes = 0
        self._has_traced = False
        self._models: dict[Hashable, bytes] = {}

    def trace(self, feed: Feed) -> Tensors:
        """Return the tensor of each value. Raise `RunError` if the original does not take the inputs."""
        tensors: dict[Any, Any] = {None: None, **self._constants}
        inputs = self._outline.original.graph.inputs
        tensors |= {value: self._memo.holding(feed[value.name]) for value in inputs if value.name in feed}
        self._runs = self._bytes = 0
        known = self._memo.outputs
        for step in self._outline.steps.values():
            operands = [tensors[value] for value in step.inputs]
            if step.is_skipped and step.node.op_type != "Resize":
                operands = [each.blank if each and each.dtype in FLOATS else each for each in operands]
            key = (step.kind, step.is_skipped, *operands)
            outputs = known.get(key) or known.setdefault(key, self._outputs(step, operands))
            if isinstance(outputs, RunError):
                if step.is_changed:
                    raise UnprovedError(f"a {step.node.op_type} node did not run")
                raise RunError(str(outputs))
            tensors.update(zip(step.node.outputs, outputs, strict=True))
        self._has_traced = True
        return tensors

    def _outputs(self, step: Step, operands: list[Tensor]) -> Sequence[Tensor] | RunError:
        node, opset = step.node, (self._outline.result if step.is_changed else self._outline.original).opset
        if node.op_type == "Shape":
            sizes = operands[0].shape[attr(node, "start", 0) : attr(node, "end", None)]
            return [self._memo.holding(np.array(sizes, np.int64))]
        given = {value: each for value, each in zip(step.inputs, operands, strict=True) if value is not None}
        names: dict[Any, str] = {
            value: f"v{index}" for index, value in enumerate([*given, *node.outputs]) if value.name
        }
        if step.is_skipped and (inferred := self._inferred(step, given, names, opset)):
            return inferred
        wanted = [value for value in node.outputs if value.name]
        form = (step.kind, *map(names.get, step.inputs), *(each.dtype for each in given.values()))
        if form not in self._models:
            self._models[form] = piece([step], given, wanted, names, opset)
        try:
            results = self._pieces.run(self._models[form], feed_of(given, names), only_shapes=step.is_skipped)
        except RunError as error:
            if error.fatal or error.limit:
                raise UnprovedError(f"a {node.op_type} node did not run") from error
            return RunError(str(error))  # without the traceback, which would keep the graphs alive
        if step.is_skipped:
            found = {name: self._memo.tensor(DataType.from_numpy(kind), dims) for name, (kind, dims) in results.items()}
        else:
            found = {name: self._memo.holding(array) for name, array in results.items()}
            self._runs, self._bytes = self._runs + 1, self._bytes + sum(array.nbytes for array in results.values())
        if self._runs > _MOST_RUNS or self._bytes > _MOST_BYTES:
            failure = RunError if self._has_traced else UnprovedError  # If other sizes ran, only these are left out.
            raise failure("too much of it comes before the layers with weights")
        return [found[names[value if value.name else wanted[0]]] for value in node.outputs]

    def _inferred(
        self, step: Step, given: Mapping[Value, Tensor], names: Mapping[Value, str], opset: int
    ) -> list[Tensor] | None:
        """Return the outputs as onnx infers them, or None where only onnxruntime can tell."""
        node = step.node
        if runs_for_shape(node) or any(0 in each.shape for each in given.values()):
            return None
        types = {names[value]: helper.make_tensor_type_proto(each.dtype, each.shape) for value, each in given.items()}
        data = {names[value]: each.content.to_proto() for value, each in given.items() if each.content}
        with suppress(*_REFUSALS):
            schema, imports = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, _proto(step, names), types, data, None, imports)
            declared = [read_type(found[names[value]]) for value in node.outputs]
            shapes: list[Any] = [each.shape for each in declared]
            if all(map(_is_definite, shapes)):
                outputs = [self._memo.tensor(each.dtype, shape) for each, shape in zip(declared, shapes, strict=True)]
                if _is_valid(step, [given[value] for value in step.inputs if value], outputs[0]):
                    return outputs
        return None


def _is_definite(shape: Sequence[object] | None) -> bool:
    return shape is not None and all(isinstance(size, int) and size > 0 for size in shape)


def _is_valid(step: Step, operands: list[Tensor], output: Tensor) -> bool:
    """Return whether a node meets the demands that onnx's inference does not check."""
    shape = operands[0].shape
    if step.node.op_type == "Gather" and operands[1].content:
        rows, indices = shape[attr(step.node, "axis") or 0], operands[1].array()
        return bool(-rows <= indices.min() and indices.max() < rows)
    if step.node.op_type == "Conv":
        return shape[1] == operands[1].shape[1] * (attr(step.node, "group") or 1)
    return step.node.op_type != "Reshape" or math.prod(shape) == math.prod(output.shape)


def _proto(step: Step, names: Mapping[Any, str]) -> onnx.NodeProto:
    inputs, outputs = ([names.get(value, "") for value in side] for side in (step.inputs, step.node.outputs))
    proto = onnx.NodeProto(op_type=step.node.op_type, input=inputs, output=outputs)
    for attribute in step.node.attributes.values():
        write_attribute(attribute, proto.attribute.add(), None)
    return proto


def piece(
    steps: Iterable[Step],
    inputs: Mapping[Value, Tensor],
    outputs: Iterable[Value],
    names: Mapping[Value, str],
    opset: int,
) -> bytes:
    """Return a model of some steps. It declares no shapes, so that one session serves for all sizes."""
    graph = helper.make_graph(
        [_proto(step, names) for step in steps],
        "piece",
        [helper.make_tensor_value_info(names[value], each.dtype, None) for value, each in inputs.items()],
        [onnx.ValueInfoProto(name=names[value]) for value in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10).SerializeToString()


def feed_of(tensors: Mapping[Value, Tensor], names: Mapping[Value, str]) -> dict[str, Any]:
    return {names[value]: each.content or (each.dtype.numpy(), each.shape) for value, each in tensors.items()}
