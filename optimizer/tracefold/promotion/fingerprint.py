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

from tracefold.dump.text import format_attribute, format_tensor, type_text
from tracefold.ir.graph import Attr, Graph, Node, Value
from tracefold.ir.model import Model
from tracefold.ir.numbering import Numbering
from tracefold.ir.order import canonical_order
from tracefold.promotion import outline
from tracefold.promotion.outline import Constant, Outline, Step
from tracefold.promotion.roles import shape_deciders
from tracefold.shapes.facts import PLAIN
from tracefold.weights import markers
from tracefold.weights.spans import digest
from tracefold.weights.weight import Weight

ID_LENGTH = 16


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:32]


class Fingerprint:
    """A model's constants in canonical order, its structure's fingerprint, and its digest as a program."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.values: list[Value] = []
        self.weights: list[Weight] = []
        self._tokens: dict[Value, int | str] = {}
        self._nodes: list[Node] = []
        self._settings: list[list[tuple[str, Any]]] = []
        self._wiring: list[object] = []
        self._others: list[object] = []
        self._graph(model.graph)
        self._in_main = len(self.values)
        for identifier in sorted(model.functions):
            function = model.functions[identifier]
            defaults = [(name, self._setting(function.attributes[name])) for name in sorted(function.attributes)]
            self._others.append([identifier, sorted(function.graph.opset_imports.items()), defaults])
            self._graph(function.graph)
        self._others += [self._message(info) for info in model.header.training_info]

    def _graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._tokens[value] = len(self._tokens)
            if (default := value.weight) is not None:
                self._wiring.append(["default", self._tokens[value]])
                self.values.append(value)
                self.weights.append(default)
        for node in canonical_order(graph):
            if node.op_type == "Constant" and node.outputs and node.outputs[0].weight is not None:
                continue
            inputs = [None if value is None else self._token(value) for value in node.inputs]
            while inputs and inputs[-1] is None:
                inputs.pop()
            attributes = node.attributes
            settings = [(name, self._setting(attributes[name])) for name in sorted(attributes)]
            for value in node.outputs:
                self._tokens[value] = len(self._tokens)
            self._nodes.append(node)
            self._settings.append(settings)
            self._wiring.append([*node.op_id, inputs, [int(bool(value.name)) for value in node.outputs]])
        self._wiring.append([len(graph.inputs), [self._token(value) for value in graph.outputs]])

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
                self._others.append(self._message(sparse))
        return self._tokens[value]

    def _setting(self, attribute: Attr) -> Any:
        value = attribute.value
        if attribute.ref_attr_name:
            return {"ref": attribute.ref_attr_name}
        if isinstance(value, Weight):
            return {"tensor": [value.dtype.value, value.dims, value.digest()]}
        if isinstance(value, Message):
            return {"message": self._message(value)}
        items = value if isinstance(value, tuple) else (value,)
        if items and isinstance(items[0], float):
            return {"float": struct.pack(f"<{len(items)}f", *items).hex()}
        if items and isinstance(items[0], Graph):
            for graph in items:
                self._graph(graph)
            return {"graphs": len(items)}
        return value

    def _message(self, message: Message) -> str:
        data = message.SerializeToString(deterministic=True)
        return digest(markers.substitute(data, self.model.payloads, lambda payload: digest(payload).encode()))

    @cached_property
    def roles(self) -> list[str]:
        deciders, roles = shape_deciders(self.model), []
        for slot, (value, weight) in enumerate(zip(self.values, self.weights, strict=True)):
            if slot >= self._in_main:
                roles.append(outline.IN_FUNCTION)
            elif value in deciders:
                roles.append(outline.SHAPE)
            elif weight.dtype not in PLAIN or (value.is_graph_input and value.graph is not self.model.graph):
                roles.append(outline.UNFEEDABLE)
            else:
                roles.append(outline.PINNED if value in self.model.pinned else outline.FREE)
        return roles

    @cached_property
    def _interface(self) -> list[list[str]]:
        graph, declared = self.model.graph, self.model.declared
        sides = [("input", graph.inputs), ("output", graph.outputs)]
        return [[side, v.name, type_text(declared[v].type)] for side, values in sides for v in values]

    @cached_property
    def _opsets(self) -> dict[str, int]:
        used = {"", *(node.domain for node in self._nodes)}
        return {domain: version for domain, version in sorted(self.model.opsets.items()) if domain in used}

    def _digest(self, with_bytes: list[bool]) -> str:
        pairs = zip(self.weights, with_bytes, strict=True)
        constants = [[weight.dtype.value, weight.dims, weight.digest() if whole else None] for weight, whole in pairs]
        return _hash([self._opsets, self._interface, self._wiring, self._settings, constants, self._others])

    def program_digest(self) -> str:
        """Return a digest of the structure and of every constant."""
        return self._digest([True] * len(self.weights))[:ID_LENGTH]

    def outline(self, numbering: Numbering) -> Outline:
        constants = [
            Constant(value.name, w.dtype.name.lower(), list(w.dims), role, w.digest(), _preview(w, role))
            for value, w, role in zip(self.values, self.weights, self.roles, strict=True)
        ]
        nodes = [
            Step(numbering.label(node), node.op_type, {name: _shown(node, name, setting) for name, setting in settings})
            for node, settings in zip(self._nodes, self._settings, strict=True)
        ]
        structure = self._digest([role != outline.FREE for role in self.roles])
        family = _hash([entry[:2] for entry in self._interface])
        return Outline(structure, _hash(self._wiring), family, self._opsets, self._interface, constants, nodes)


def _preview(weight: Weight, role: str) -> str:
    return format_tensor(weight) if weight.size == 1 or (role == outline.SHAPE and weight.size <= 8) else ""


def _shown(node: Node, name: str, setting: Any) -> str:
    """Return a short attribute as text, and any other as `#` and a digest."""
    value = node.attributes[name].value
    short = isinstance(value, int | float | str) or (isinstance(value, tuple) and len(value) <= 8)
    plain = not isinstance(setting, dict) or "float" in setting
    return format_attribute(value) if short and plain else "#" + _hash(setting)
