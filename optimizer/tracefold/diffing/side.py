"""One of the two models of a diff."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from tracefold.diffing.records import NodeEntry
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.graph import Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.sketch import Sketch, sketch, weight_text
from tracefold.shapes.text import format_attribute
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile


class Side:
    """A model with its outline. Its shapes are inferred only if a node has to be described."""

    def __init__(self, file: ModelFile) -> None:
        self.model = decode(file.lazy, file.label)
        self.fingerprint = Fingerprint(self.model)
        self.outline = self.fingerprint.outline()

    @cached_property
    def shapes(self) -> ShapeAnalysis:
        return ShapeAnalysis(self.model).infer_all()

    def describe(self, index: int) -> NodeEntry:
        node, vertex = self.fingerprint.nodes[index], self.outline.vertices[index]
        attributes = {name: format_attribute(each.value) for name, each in sorted(node.attributes.items())}
        inputs, outputs = ([self._text(value) for value in values] for values in (node.inputs, node.outputs))
        label = self.outline.nodes[index].label
        return NodeEntry(label, vertex.op, vertex.name, vertex.module, attributes, inputs, outputs)

    def _text(self, value: Value | None) -> str:
        if value is None or not value.name:
            return "-"
        if value.weight is not None and not value.is_graph_input:
            return weight_text(value.weight)
        return self.shapes.text(value) or "?"

    def sketch(self, nodes: Sequence[int], ports: Iterable[tuple[int, str]]) -> Sketch:
        """Sketch some nodes, with the ports of the vertices that read them."""
        results = []
        for index, port in ports:
            vertex, operands = self.outline.vertices[index], self.fingerprint.wiring.operands[index]
            if port in operands:
                results.append((operands[port], vertex.name if vertex.op[:1] == "<" else vertex.op))
        return sketch([self.fingerprint.nodes[index] for index in reversed(nodes)], results, self.shapes.text)
