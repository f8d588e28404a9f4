"""The three kinds of gradient rule, and the decorators that register them by op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.shapes.contrib import DOMAIN
from tracefold.shapes.facts import Op

# (op, builder, gradient of the output, index of an input) -> gradient of that input, or None where it is zero
Rule = Callable[[Op, GradientBuilder, Value, int], Value | None]
# For all inputs at once: (op, builder, gradient of each output, values that vary) -> their gradients
NodeRule = Callable[[Op, GradientBuilder, Sequence[Value | None], Sequence[Value]], Iterable[tuple[Value, Value]]]
# Rewrites an op as others that have gradients: (op, builder) -> its outputs, or None if it is fine as it is
Lowering = Callable[[Op, GradientBuilder], Sequence[Value | None] | None]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[str, tuple[Rule, Sequence[int]]] = {}  # op -> its rule, and the inputs that the rule covers
NODE_RULES = traits.OpTable[NodeRule]()
LOWERINGS = traits.OpTable[Lowering]()
node_gradient, lowering = NODE_RULES.register, LOWERINGS.register
EVERY_INPUT = range(2**31)


def gradient(ops: str | Iterable[str], inputs: Sequence[int] = (0,)) -> Callable[[_Rule], _Rule]:
    """Register a rule for some inputs of some ops. A gradient that reaches another input is an error."""

    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(traits.names(ops), (rule, inputs)))
        return rule

    return register


def contrib(ops: str) -> list[str]:
    """Return the names under which rules for onnxruntime's own ops are registered."""
    return [f"{DOMAIN}.{name}" for name in ops.split()]


def rule_name(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def has_rule(name: str) -> bool:
    return name in RULES or name in NODE_RULES
