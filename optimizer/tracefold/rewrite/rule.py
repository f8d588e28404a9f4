"""The three kinds of rewrite rule: for one op, for a whole graph and for a whole model."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, TypeVar

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.workspace import ModelRewrite, Workspace
from tracefold.shapes.facts import Op, UnknownError

# The value that replaces the node's only output, or a value for each output to be replaced.
Result = Value | Mapping[Value, Value]
Apply = Callable[[Op, Rewrite], Result]
_T = TypeVar("_T")


@dataclass(frozen=True)
class OpRule:
    """A rule for a pattern around one op. It declines in one way, by `UnknownError`: see `require`."""

    apply: Apply
    ops: frozenset[str]
    exact: bool = True  # false if it changes how results are rounded
    early: bool = False  # true if it goes before the graph rules
    late: bool = False  # true if it looks far from its node: it waits for the other rules, and is retried after them
    must_shrink: bool = False  # true if it counts only where it leaves fewer nodes, or as many with fewer inputs
    only_sizes: bool = False  # true if it is only for small integer tensors whose contents are followed
    any_opset: bool = False  # true if it also holds before opset 7, where broadcasting followed other rules
    on_weights: bool = (
        False  # true if it computes new weights from old ones, and gives the same nodes whatever their values
    )

    @property
    def name(self) -> str:
        return self.apply.__name__


def rule(ops: str | Iterable[str], **flags: bool) -> Callable[[Apply], OpRule]:
    """Make an `OpRule` with these flags of a function. Its name is the rule's, and its docstring is the rewrite."""
    return lambda apply: OpRule(apply, traits.names(ops), **flags)


def require(condition: object) -> None:
    """Decline unless a condition holds. Asking an `Op` for something that is not known declines too."""
    if not condition:
        raise UnknownError


def only(items: Iterable[_T]) -> _T:
    """Return the one item, and decline if there are more or none."""
    found = list(items)
    require(len(found) == 1)
    return found[0]


class GraphRule:
    """A rule for every op, which keeps what it learns about one root graph. It edits through its workspace."""

    name: ClassVar[str]
    needs_shapes: ClassVar[bool] = True  # If not, it sees each node first, even one that other rules must leave.
    on_weights: ClassVar[bool] = False  # as in `OpRule`

    def __init__(self, work: Workspace) -> None:
        self.work = work

    def start(self) -> None:
        """Look at the graph as it came."""

    def visit(self, node: Node) -> bool:
        """Return whether the node was replaced."""
        return False

    def visit_constant(self, value: Value) -> None:
        """Look at a constant that is new."""

    def settle(self) -> bool:
        """Do what had to wait for an empty worklist. Return whether that changed anything."""
        return False


class ModelRule:
    """A rule that edits several graphs. It runs before the others, and again when they have ended."""

    name: ClassVar[str]

    def apply(self, rewrite: ModelRewrite) -> bool:
        """Return whether anything changed."""
        raise NotImplementedError


AnyRule = OpRule | type[GraphRule] | type[ModelRule]


@dataclass(frozen=True)
class RuleSet:
    """Rules in the order in which a node tries them."""

    rules: Sequence[AnyRule]

    @staticmethod
    def of_modules(*modules: ModuleType) -> RuleSet:
        """Gather the rules that some modules define."""
        return RuleSet([item for module in modules for item in vars(module).values() if _is_rule_of(module, item)])

    def __add__(self, other: RuleSet) -> RuleSet:
        return RuleSet([*self.rules, *other.rules])

    def without(self, names: Container[str]) -> RuleSet:
        return RuleSet([each for each in self.rules if each.name not in names])

    def on_weights(self) -> RuleSet:
        candidates: list[OpRule | type[GraphRule]] = [*self.graph_rules(), *self.op_rules()]
        return RuleSet([each for each in candidates if each.on_weights])

    def names(self) -> list[str]:
        return [each.name for each in self.rules]

    def summaries(self) -> dict[str, str]:
        """Return each rule's rewrite in words, which is the first paragraph of its docstring."""
        texts = {each.name: (each.apply if isinstance(each, OpRule) else each).__doc__ or "" for each in self.rules}
        return {name: " ".join(text.partition("\n\n")[0].split()).replace("->", "→") for name, text in texts.items()}

    def inexact_names(self) -> set[str]:
        return {each.name for each in self.op_rules() if not each.exact}

    def op_rules(self) -> list[OpRule]:
        return [each for each in self.rules if isinstance(each, OpRule)]

    def graph_rules(self) -> list[type[GraphRule]]:
        return [each for each in self.rules if isinstance(each, type) and issubclass(each, GraphRule)]

    def model_rules(self) -> list[type[ModelRule]]:
        return [each for each in self.rules if isinstance(each, type) and issubclass(each, ModelRule)]


def _is_rule_of(module: ModuleType, item: object) -> bool:
    if isinstance(item, OpRule):
        return item.apply.__module__ == module.__name__
    return isinstance(item, type) and issubclass(item, GraphRule | ModelRule) and item.__module__ == module.__name__
