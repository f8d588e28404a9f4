"""What a batch rule is, and the decorator that registers one by op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import Place
from tracefold.shapes.facts import Op


class Replaced(NamedTuple):
    """A value that replaces a node's only output, and the place of its examples."""

    value: Value
    place: Place | None


# A rule that keeps its node, perhaps with other inputs, returns the place in all its outputs, or that in each.
Result = Place | list[Place] | Replaced
Rule = Callable[[Op, BatchBuilder], Result]
RULES: dict[str, Rule] = {}


def batch_rule(ops: str | Iterable[str]) -> Callable[[Rule], Rule]:
    """Register a rule, which is called for the nodes that examples reach. It refuses with `RefusedError`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(traits.names(ops), rule))
        return rule

    return register
