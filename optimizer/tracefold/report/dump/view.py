"""The view of a model that all dumps share: its numbered nodes in forward and, for training, backward order."""

from __future__ import annotations

from functools import cached_property

from tracefold.errors import printable
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.numbering import Numbering
from tracefold.program.program import Program
from tracefold.program.training_view import TrainingView
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Facts
from tracefold.shapes.text import facts_text


class View:
    """A model as the dumps show it, with numbers for its values and nodes, and facts on demand."""

    def __init__(
        self, model: Model, numbering: Numbering, verbose: bool = False, training: TrainingView | None = None
    ) -> None:
        self.model, self.numbering, self.verbose = model, numbering, verbose
        self.backward = None if training is None else training.backward
        training = training or TrainingView()
        self.loss, self.parameters, self.added = training.loss, training.parameters, training.added

    @staticmethod
    def of(program: Program, verbose: bool) -> View:
        return View(program.model, program.numbering, verbose, program.analyses.get(TrainingView))

    @cached_property
    def _shapes(self) -> ShapeAnalysis:
        return ShapeAnalysis(self.model).infer_all()

    def facts(self, value: Value) -> Facts:
        if value in self.added:
            return self.added[value]
        return self._shapes[value]

    @property
    def forward(self) -> list[Node]:
        nodes = list(self.model.graph)
        if self.loss is not None:
            nodes.append(self.loss)
        return nodes

    @property
    def inputs(self) -> list[Value]:
        return [*self.model.graph.inputs, *(value for value in self.added if value.producer is None)]

    @property
    def outputs(self) -> list[Value]:
        if self.loss is not None:
            return list(self.loss.outputs)
        return list(self.model.graph.outputs)

    def is_constant(self, value: Value) -> bool:
        return value.weight is not None or value in self.model.sparse

    def number(self, value: Value | None) -> str:
        if value is None or not value.name:
            return "-"
        return f"%{self.numbering.value(value)}"

    def describe(self, value: Value | None) -> str:
        if value is None or not value.name:
            return "-"
        return printable(f"{value.name}: {facts_text(self.facts(value))}")
