"""Which nodes are standard, well-formed ops, and which of those always give the same result."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import onnx
from onnx.defs import OpSchema

from tracefold.ir.graph import AttributeType, Graph, Node, OpId
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.query import constant
from tracefold.ir.traits import QUANTIZATION, RANDOM, REDUCTIONS, names
from tracefold.weights.datatypes import DataType

OLDEST_OPSET = 7  # Before it, broadcasting followed other rules. Only ops that it left unchanged are understood.
# An op that changed after these opsets is not understood, whatever the installed onnx package knows. Before raising
# one, compare each changed op with its rules, shape rule, numpy kernel and gradient, and list the misfits below.
NEWEST_REVIEWED = {"": 29, "ai.onnx.ml": 5}
# Op -> the first of its versions that is not understood.
UNHANDLED_SINCE = {"Gemm": 29}  # Its first input may have any rank from then on.
_NEWEST_INSTALLED = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
HARMLESS = frozenset([*NEWEST_REVIEWED, "com.microsoft"])  # the domains whose ops have no side effects
# Ops that count axes from the back only since opset 11.
NEGATIVE_AXES_SINCE_11 = REDUCTIONS | names(
    "ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax Slice Softmax Split Squeeze TopK Unsqueeze"
)
# Attributes that are 0 or 1. onnxruntime reads a 2 as true in some ops and as false in others.
_FLAGS = frozenset(
    ["allowzero", "ceil_mode", "keepdims", "new_axis", "noop_with_empty_axes", "spatial", "training_mode"]
)


class OpSignature(NamedTuple):
    """What an op's schema demands of a node, in a form that is quick to check."""

    schema: OpSchema
    required: tuple[int, ...]  # inputs that may not be left out
    most_inputs: int
    least_outputs: int
    attribute_kinds: dict[str, int]
    required_attributes: frozenset[str]
    # For each output: the index of an input with its element type, or that type, or None.
    output_types: tuple[int | DataType | None, ...]
    input_types: tuple[frozenset[str], ...]  # what each input may be, spelled like "tensor(float)"
    constraints: dict[str, frozenset[str]]  # the same for each type parameter, such as "T"

    def allowed_types(self, index: int) -> frozenset[str]:
        """Return the types that an input may have. The last input may be variadic."""
        return self.input_types[min(index, len(self.input_types) - 1)]

    def accepts(self, index: int, dtype: DataType) -> bool:
        return f"tensor({dtype.name.lower()})" in self.allowed_types(index)

    def output_type(self, index: int) -> int | DataType | None:
        """Return an output's entry in `output_types`. The last output may be variadic."""
        return self.output_types[min(index, len(self.output_types) - 1)]


@lru_cache(maxsize=4096)
def signature(op_type: str, domain: str, version: int) -> OpSignature | None:
    """Return what an op is at an opset, or None if that version of it is not understood."""
    found = standard_signature(op_type, domain, version)
    return found if found is not None and _is_understood(found.schema, version) else None


@lru_cache(maxsize=4096)
def standard_signature(op_type: str, domain: str, version: int) -> OpSignature | None:
    """Return what the standard says of an op at an opset, or None if that has no such op."""
    if version > _NEWEST_INSTALLED.get(domain, 0) or version < 1:
        return None
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    inputs, attributes = schema.inputs, schema.attributes
    optional = OpSchema.FormalParameterOption.Optional
    # `FormalParameter.types` would say the same, but raises in some releases of onnx.
    allowed = {formal.type_str: [formal.type_str] for formal in (*inputs, *schema.outputs)}
    allowed |= {each.type_param_str: list(each.allowed_type_strs) for each in schema.type_constraints}
    return OpSignature(
        schema,
        tuple(index for index, formal in enumerate(inputs[: schema.min_input]) if formal.option != optional),
        schema.max_input,
        schema.min_output,
        {name: int(attribute.type) for name, attribute in attributes.items()},  # type: ignore[call-overload]
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        tuple(_output_type(schema, formal, allowed[formal.type_str]) for formal in schema.outputs),
        tuple(frozenset(allowed[formal.type_str]) for formal in inputs),
        {name: frozenset(types) for name, types in allowed.items()},
    )


def _output_type(schema: OpSchema, output: OpSchema.FormalParameter, allowed: list[str]) -> int | DataType | None:
    """Return an entry of `OpSignature.output_types`."""
    if len(allowed) == 1 and allowed[0].startswith("tensor("):
        return DataType[allowed[0].removeprefix("tensor(").removesuffix(")").upper()]
    input_types = [formal.type_str for formal in schema.inputs]
    if output.is_homogeneous and output.type_str in input_types:
        return input_types.index(output.type_str)
    return None


def _is_understood(schema: OpSchema, opset: int) -> bool:
    if schema.since_version > NEWEST_REVIEWED[schema.domain]:
        return False
    if schema.name in UNHANDLED_SINCE and schema.since_version >= UNHANDLED_SINCE[schema.name]:
        return False
    if not schema.domain and opset < OLDEST_OPSET:
        return onnx.defs.get_schema(schema.name, OLDEST_OPSET).since_version == schema.since_version
    return True


class _FunctionEffects(NamedTuple):
    """Whether all the ops that a call of a function runs are removable, and pure."""

    is_removable: bool
    is_pure: bool


class OpSemantics:
    """Tells which nodes of one root graph are valid, pure or removable. Its opsets may differ from the model's."""

    def __init__(self, model: Model, root: Graph | None = None) -> None:
        self.model = model
        self.opsets = model.opsets if root is None else model.opsets_of(root)
        self.opset = self.opsets.get("", 0)
        self._signatures: dict[Node, OpSignature | None] = {}
        self._function_effects: dict[OpId, _FunctionEffects] = {}

    def signature(self, node: Node) -> OpSignature | None:
        """Return the node's signature if it is a standard op that follows it, and None for any other node."""
        if node not in self._signatures:
            self._signatures[node] = self._check(node)
        return self._signatures[node]

    def _check(self, node: Node) -> OpSignature | None:
        found = signature(node.op_type, node.domain, self.opsets.get(node.domain, 0))
        if found is None or (self.model.functions and node.op_id in self.model.functions):
            return None
        inputs, attributes = node.inputs, node.attributes
        if len(inputs) > found.most_inputs or len(node.outputs) < max(found.least_outputs, 1):
            return None
        for index in found.required:
            if index >= len(inputs) or inputs[index] is None:
                return None
        for name, attribute in attributes.items():
            kind = attribute.type
            if kind == AttributeType.UNDEFINED:  # The rarer kinds are held as their protos.
                kind = attribute.value.type
            if attribute.ref_attr_name or found.attribute_kinds.get(name) != kind:
                return None
            if name in _FLAGS and attribute.value not in (0, 1):
                return None
        if not attributes.keys() >= found.required_attributes:
            return None
        return found

    def is_random(self, node: Node) -> bool:
        if node.domain:
            return False
        if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
            training = constant(self.model, node.inputs[2])
            return training is None or bool(training.numpy().any())
        return node.op_type in RANDOM

    def is_pure(self, node: Node) -> bool:
        """Return whether a node may be computed ahead of time, or merged with a duplicate."""
        if self.model.functions and node.op_id in self.model.functions:
            has_references = any(attribute.ref_attr_name for attribute in node.attributes.values())
            return not has_references and not node.subgraphs and self._effects(node.op_id).is_pure
        if self.signature(node) is None or not self._is_repeatable(node):
            return False
        return all(self.is_pure(inner) for graph in node.subgraphs for inner in graph)

    def _is_repeatable(self, node: Node) -> bool:
        sparse = node.op_type == "Constant" and "sparse_value" in node.attributes
        return not sparse and node.op_type not in QUANTIZATION and not self.is_random(node)

    def is_removable(self, node: Node) -> bool:
        """Return whether a node does nothing but give its outputs. An unknown op might."""
        functions = self.model.functions
        for inner in all_nodes([node]):
            if functions and inner.op_id in functions:
                if not self._effects(inner.op_id).is_removable:
                    return False
            elif inner.domain not in HARMLESS:
                return False
        return True

    def _effects(self, function: OpId) -> _FunctionEffects:
        if function not in self._function_effects:
            nodes = list(called_ops(self.model, function))
            self._function_effects[function] = _FunctionEffects(
                is_removable=all(node.domain in HARMLESS for node in nodes),
                is_pure=all(self._is_known_op(node) and self._is_repeatable(node) for node in nodes),
            )
        return self._function_effects[function]

    def _is_known_op(self, node: Node) -> bool:
        return signature(node.op_type, node.domain, self.model.opsets.get(node.domain, self.opset)) is not None


def called_ops(model: Model, function: OpId) -> Iterator[Node]:
    """Yield the nodes of a function and of those that it calls, each once, without the calls themselves."""
    called = [function]
    for identifier in called:
        for node in all_nodes(model.functions[identifier].graph):
            if node.op_id not in model.functions:
                yield node
            elif node.op_id not in called:
                called.append(node.op_id)
