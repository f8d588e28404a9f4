"""What training adds to the picture of a graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from tracefold.ir.graph import Node, Value
from tracefold.shapes.facts import Facts


@dataclass
class TrainingView:
    """The loss, the backward order and the parameters that training adds to a dump."""

    loss: Node | None = None  # It follows the graph's nodes without being one of them.
    backward: list[Node] = field(default_factory=list)
    parameters: list[Value] = field(default_factory=list)
    added: dict[Value, Facts] = field(default_factory=dict)  # the target and the loss
