"""What every dump shows: a model's numbered nodes in forward order and, for training, in backward order."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from tracefold.dump.text import facts_text
from tracefold.errors import printable
from tracefold.graph.numbering import Numbering
from tracefold.graph.query import name_of
from tracefold.graph.shapes.facts import Facts
from tracefold.graph.shapes.infer import Shapes
from tracefold.storage.model import Model


@dataclass
class View:
    model: Model
    numbering: Numbering
    verbose: bool = False
    loss: ir.Node | None = None  # It follows the graph's nodes without being one of them.
    backward: list[ir.Node] | None = None
    parameters: list[ir.Value] = field(default_factory=list)
    added: dict[ir.Value, Facts] = field(default_factory=dict)  # the target and the loss

    @cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self.model).infer_all()

    def facts(self, value: ir.Value) -> Facts:
        return self.added.get(value) or self._shapes[value]

    @property
    def forward(self) -> list[ir.Node]:
        return [*self.model.graph, *([] if self.loss is None else [self.loss])]

    @property
    def inputs(self) -> list[ir.Value]:
        return [*self.model.graph.inputs, *(value for value in self.added if value.producer() is None)]

    @property
    def outputs(self) -> list[ir.Value]:
        return list(self.model.graph.outputs if self.loss is None else self.loss.outputs)

    def number(self, value: ir.Value | None) -> str:
        return "-" if value is None or not value.name else f"%{self.numbering.value(value)}"

    def describe(self, value: ir.Value | None) -> str:
        if value is None or not value.name:
            return "-"
        return printable(f"{name_of(value)}: {facts_text(self.facts(value))}")
