"""Describes a model in a form that ignores inner names, node order and how its constants are stored.

The text that is hashed here is a stored format. Histories rely on it, so it must never change.
"""

from __future__ import annotations

import hashlib
import json
import struct
from functools import cached_property
from typing import Any

import onnx
from google.protobuf.message import Message

from tracefold.fingerprint import outline
from tracefold.fingerprint.outline import Constant, NodeOutline, Outline
from tracefold.fingerprint.roles import shape_deciders
from tracefold.fingerprint.wiring import Wiring, op_name
from tracefold.ir.graph import Attr, Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.ir.order import canonical_order
from tracefold.shapes.facts import PLAIN
from tracefold.shapes.text import format_attribute, format_tensor, type_text
from tracefold.weights import markers
from tracefold.weights.spans import digest
from tracefold.weights.weight import Weight

ID_LENGTH = 16
_MOST_SHOWN = 8  # items of a shape or an attribute that an outline keeps as text


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:32]


class Fingerprint:
    """A model's constants in canonical order, its structure's fingerprint, and its digest as a program."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.values: list[Value] = []
        self.weights: list[Weight] = []
        self._tokens: dict[Value, int | str] = {}  # what stands for each value in place of its name
        self.nodes: list[Node] = []
        self.attributes: list[list[tuple[str, Any]]] = []  # of each node, in a form that JSON can hold
        self._topology: list[object] = []  # the ops, and the tokens that they read
        self._others: list[object] = []  # functions, sparse tensors and training graphs
        self._sparse: list[str] = []
        self._parts: dict[str, object] = {}  # the same, by the words for them
        self._add_graph(model.graph)
        self._main_graph_constants = len(self.values)  # The later ones are inside functions.
        for identifier in sorted(model.functions):
            function = model.functions[identifier]
            defaults = [
                (name, self._encode_attribute(function.attributes[name])) for name in sorted(function.attributes)
            ]
            self._others.append([identifier, sorted(function.graph.opset_imports.items()), defaults])
            self._parts[f"the opsets or defaults of the function {op_name(identifier)}"] = self._others[-1]
            self._add_graph(function.graph)
        training = [self._message_digest(info) for info in model.header.training_info]
        self._others += training
        self._parts |= {"the training graphs": training, "the sparse tensors": self._sparse}

    def _add_graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._tokens[value] = len(self._tokens)
            if value.weight is not None:
                self._topology.append(["default", self._tokens[value]])
                self.values.append(value)
                self.weights.append(value.weight)
        for node in canonical_order(graph):
            if node.op_type == "Constant" and node.outputs and node.outputs[0].weight is not None:
                continue
            inputs = [None if value is None else self._token(value) for value in node.inputs]
            while inputs and inputs[-1] is None:
                inputs.pop()
            attributes = node.attributes
            encoded = [(name, self._encode_attribute(attributes[name])) for name in sorted(attributes)]
            for value in node.outputs:
                self._tokens[value] = len(self._tokens)
            self.nodes.append(node)
            self.attributes.append(encoded)
            outputs_present = [1 if value.name else 0 for value in node.outputs]
            self._topology.append([*node.op_id, inputs, outputs_present])
        self._topology.append([len(graph.inputs), [self._token(value) for value in graph.outputs]])

    def _token(self, value: Value) -> int | str:
        if value not in self._tokens:
            weight = value.weight
            if weight is not None:
                self._tokens[value] = f"c{len(self.values)}"
                self.values.append(value)
                self.weights.append(weight)
            else:
                self._tokens[value] = len(self._tokens)
                sparse = onnx.SparseTensorProto()
                sparse.CopyFrom(self.model.sparse[value])
                sparse.values.name = sparse.indices.name = ""
                self._sparse.append(self._message_digest(sparse))
                self._others.append(self._sparse[-1])
        return self._tokens[value]

    def _encode_attribute(self, attribute: Attr) -> Any:
        """Return an attribute in a form that JSON can hold. Its subgraphs are added to the wiring."""
        value = attribute.value
        if attribute.ref_attr_name:
            return {"ref": attribute.ref_attr_name}
        if isinstance(value, Weight):
            return {"tensor": [value.dtype.value, value.dims, value.digest()]}
        if isinstance(value, Message):
            return {"message": self._message_digest(value)}
        items = value if isinstance(value, tuple) else (value,)
        if items and isinstance(items[0], float):
            return {"float": struct.pack(f"<{len(items)}f", *items).hex()}
        if items and isinstance(items[0], Graph):
            for graph in items:
                self._add_graph(graph)
            return {"graphs": len(items)}
        return value

    def _message_digest(self, message: Message) -> str:
        data = message.SerializeToString(deterministic=True)
        return digest(markers.substitute(data, self.model.payloads, lambda payload: digest(payload).encode()))

    @cached_property
    def roles(self) -> list[str]:
        """The role of each constant: FREE, or the reason why it cannot be promoted."""
        deciders = shape_deciders(self.model)
        roles = []
        for slot, (value, weight) in enumerate(zip(self.values, self.weights, strict=True)):
            if slot >= self._main_graph_constants:
                roles.append(outline.IN_FUNCTION)
            elif value in deciders:
                roles.append(outline.SHAPE)
            elif weight.dtype not in PLAIN or (value.is_graph_input and value.graph is not self.model.graph):
                roles.append(outline.UNFEEDABLE)
            elif value in self.model.pinned:
                roles.append(outline.PINNED)
            else:
                roles.append(outline.FREE)
        return roles

    @cached_property
    def _interface(self) -> list[list[str]]:
        graph, declared = self.model.graph, self.model.declared
        sides = [("input", graph.inputs), ("output", graph.outputs)]
        return [[side, value.name, type_text(declared[value].type)] for side, values in sides for value in values]

    @cached_property
    def _opsets(self) -> dict[str, int]:
        used = {"", *(node.domain for node in self.nodes)}
        return {domain: version for domain, version in sorted(self.model.opsets.items()) if domain in used}

    def _digest(self, hashes_values: list[bool]) -> str:
        """Hash the model. `hashes_values` says for each constant whether its values count, or only type and shape."""
        constants = []
        for weight, is_hashed in zip(self.weights, hashes_values, strict=True):
            content = weight.digest() if is_hashed else None
            constants.append([weight.dtype.value, weight.dims, content])
        return _hash([self._opsets, self._interface, self._topology, self.attributes, constants, self._others])

    def program_digest(self) -> str:
        """Return a digest of the structure and of every constant."""
        return self._digest([True] * len(self.weights))[:ID_LENGTH]

    @cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.model, self.nodes, self.values)

    def outline(self) -> Outline:
        constants = [
            constant_outline(value.name, weight, role)
            for value, weight, role in zip(self.values, self.weights, self.roles, strict=True)
        ]
        nodes = []
        for node, attributes in zip(self.nodes, self.attributes, strict=True):
            texts = {name: _attribute_text(node.attributes[name].value, encoded) for name, encoded in attributes}
            nodes.append(NodeOutline(self.wiring.numbering.label(node), node.op_type, texts))
        return Outline(
            structure=self._digest([role != outline.FREE for role in self.roles]),
            topology_hash=_hash(self._topology),
            io_names_hash=_hash([[side, name] for side, name, _ in self._interface]),
            opsets=self._opsets,
            interface=self._interface,
            constants=constants,
            nodes=nodes,
            vertices=self.wiring.vertices,
            parts={part: _hash(content) for part, content in self._parts.items()},
        )


def constant_outline(name: str, weight: Weight, role: str) -> Constant:
    preview = ""
    if weight.size == 1 or (role == outline.SHAPE and weight.size <= _MOST_SHOWN):
        preview = format_tensor(weight)
    return Constant(name, weight.dtype.name.lower(), list(weight.dims), role, weight.digest(), preview)


def _attribute_text(value: Any, encoded: Any) -> str:
    """Return a short attribute as text, and any other as `#` and a digest."""
    is_short = isinstance(value, int | float | str) or (isinstance(value, tuple) and len(value) <= _MOST_SHOWN)
    is_numbers_or_text = not isinstance(encoded, dict) or "float" in encoded
    if is_short and is_numbers_or_text:
        return format_attribute(value)
    return "#" + _hash(encoded)
