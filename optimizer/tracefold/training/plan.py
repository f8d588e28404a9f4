"""What the passes of training have decided about a program."""

from __future__ import annotations

from dataclasses import dataclass, field

from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.passes.ties.insertion import Copy


@dataclass
class TrainingPlan:
    """The output that the loss reads, and the constants that are trained, with their names."""

    output_index: int = 0
    parameters: list[Value] = field(default_factory=list)
    own_names: dict[Value, list[str]] = field(default_factory=dict)  # of each parameter before it was copied
    merged: dict[Value, list[str]] = field(default_factory=dict)  # the names of the duplicates that each stands for
    copies: list[Copy] = field(default_factory=list)
    statistics: list[Value] = field(default_factory=list)  # that training updates without a gradient
    names: dict[Value, list[str]] = field(default_factory=dict)  # all the names that globs are tried on
    modules: dict[Value, str] = field(default_factory=dict)

    def output(self, model: Model) -> Value:
        """Return the output that the loss reads. Folding may put another value in its place."""
        return model.graph.outputs[self.output_index]
