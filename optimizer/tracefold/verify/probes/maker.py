"""Turns a choice of free sizes and a style into a probe."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tracefold.ir.graph import Value
from tracefold.runtime.feeds import Feed
from tracefold.shapes.dims import Atom
from tracefold.shapes.facts import FLOATS, PLAIN
from tracefold.verify.probes.axes import AxisSystem, InputAxis, Role, Ties, dynamic_axes
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.cost import CostModel
from tracefold.verify.probes.values import InputSizes, Style, ValueMaker


@dataclass(frozen=True)
class ProbeSizes:
    """The sizes of a probe, by the roles of its free axes."""

    system: AxisSystem
    batch: int
    length: int
    step: int = 0  # Each further length is larger by this. Distinct sizes show axes that were mixed up.
    past: int = 3
    exceptions: Mapping[Atom, int] = field(default_factory=dict)
    given: Feed = field(default_factory=dict)

    def free_sizes(self) -> dict[Atom, int]:
        sizes = dict.fromkeys(self.system.free(Role.PAST), self.past)
        for index, atom in enumerate(self.system.free(Role.BATCH)):
            sizes[atom] = self.batch + (index if self.step else 0)
        for index, atom in enumerate(self.system.free(Role.LENGTH)):
            sizes[atom] = self.length + index * self.step
        return sizes | {**self.exceptions}


@dataclass(frozen=True)
class Probe:
    """One set of inputs, and how it was made."""

    number: int
    feed: Feed
    sizes: dict[str, int]  # by the label of each dynamic axis
    style: Style
    cost: int
    is_given: bool  # whether it has values of the user's
    is_asked_for: bool = False  # whether the user gave its values or its sizes
    is_switched: bool = False  # whether it is sent down a branch that it would not take


class ProbeMaker:
    """Makes the probes of one model, each with a seed of its own."""

    def __init__(self, clues: Clues, left_out: Collection[str] = (), fewest_ties: Ties = Ties.DECLARED) -> None:
        self.clues, self.fewest_ties = clues, fewest_ties
        inputs = [value for value in clues.shapes.root.inputs if value.name not in left_out]
        self.required = [value for value in inputs if not value.is_initializer]
        self.defaults = [value for value in inputs if value.weight is not None and value.weight.dtype in PLAIN]
        self.axes = dynamic_axes(clues, self.required)
        self.costs = CostModel(clues.shapes)
        self._made = 0

    def system(self, fixed: Mapping[InputAxis, int], ties: Ties = Ties.ALL) -> AxisSystem:
        return AxisSystem(self.clues, self.axes, fixed, ties)

    def has_waveform(self) -> bool:
        """Return whether an input is like float[batch, samples], perhaps with one or two channels between."""
        return any(map(self._is_waveform, self.required))

    def _is_waveform(self, value: Value) -> bool:
        dtype, shape, _ = self.clues.shapes.declared(value)
        if dtype not in FLOATS or shape is None or len(shape) < 2:
            return False
        return not isinstance(shape[-1], int) and set(shape[1:-1]) <= {1, 2}

    def has_optionals(self) -> bool:
        declared = self.clues.shapes.model.declared
        return bool(self.defaults) or any(declared[value].type.HasField("optional_type") for value in self.required)

    def cost(self, choice: ProbeSizes) -> int:
        free = choice.free_sizes()
        return self.costs.of_run(
            lambda size: choice.system.size(size, free, choice.length), choice.batch, choice.length
        )

    def make(self, choice: ProbeSizes, style: Style) -> Probe | None:
        """Return None if an axis that follows from the others would be negative."""
        by_axis = choice.system.sizes(choice.free_sizes())
        if min(by_axis.values(), default=0) < 0:
            return None
        lengths = [size for (_, index), size in by_axis.items() if index == 1]
        sizes = InputSizes(by_axis, choice.batch, min(lengths, default=choice.length))
        maker = ValueMaker(self.clues, sizes, style, seed=self._made)
        self._made += 1
        declared, feed = self.clues.shapes.model.declared, dict(choice.given)
        for value in self.required:
            if value.name not in feed:
                feed[value.name] = maker.make(value.name, declared[value].type)
        for value in self.defaults:
            if style.optionals and value.weight is not None:
                feed.setdefault(value.name, maker.override(value.name, value.weight.numpy()))
        labelled = {label: by_axis[axis.value.name, axis.index] for label, axis in choice.system.shown_axes().items()}
        return Probe(self._made, feed, labelled, style, self.cost(choice), is_given=bool(choice.given))
