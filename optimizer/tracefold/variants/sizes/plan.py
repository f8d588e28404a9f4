"""Which axes of some exports become dynamic, and how the program then gets each constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tracefold.ir.model import unused_name
from tracefold.shapes.facts import PLAIN
from tracefold.variants.sizes.choosing import RecipeChooser, Sample
from tracefold.variants.sizes.exports import Axis, Export, Summary
from tracefold.variants.sizes.formulas import Formula, Point, fit
from tracefold.variants.sizes.recipes import Recipe


class NoPlanError(Exception):
    """An error for exports that differ in something that one program cannot take."""


@dataclass
class DynamicAxis:
    """An axis whose size differs between the exports."""

    name: str
    formula: Formula | None  # of an output, None if nothing explains it


@dataclass
class SharedConstant:
    """A group of reads that get the same constant within each export, and the recipe for it."""

    name: str
    reads: list[int]
    recipe: Recipe


@dataclass
class SizePlan:
    """The dynamic axes of a program, the recipe of each constant, and the sizes that it must refuse."""

    symbols: list[int] = field(default_factory=list)  # the input axes that vary freely, by their place in a summary
    inputs: list[DynamicAxis | int] = field(default_factory=list)  # for each axis of a summary
    outputs: list[DynamicAxis | int] = field(default_factory=list)
    constants: list[SharedConstant] = field(default_factory=list)
    pinned: list[int] = field(default_factory=list)  # the symbols that must be as in the export whose feeds are used
    limits: list[tuple[int, int]] = field(default_factory=list)  # symbols, each with its largest size

    def point(self, summary: Summary) -> Point:
        return [summary.input_sizes[place] for place in self.symbols]

    def symbol_name(self, symbol: int) -> str:
        axis = self.inputs[self.symbols[symbol]]
        assert isinstance(axis, DynamicAxis)
        return axis.name

    def misfit(self, export: Export) -> str | None:
        """Return the name of something in an export that this plan does not explain."""
        summary = export.summary
        point = self.point(summary)
        axes = [*export.input_axes.items(), *export.output_axes.items()]
        for ((name, _), size), planned in zip(axes, [*self.inputs, *self.outputs], strict=True):
            formula = Formula.of_number(planned) if isinstance(planned, int) else planned.formula
            if formula is not None and formula.at(point) != size:
                return name
        for constant in self.constants:
            first, weight = summary.constants[constant.reads[0]], export.reads[constant.reads[0]].weight
            is_shared = all(summary.constants[index][:2] == first[:2] for index in constant.reads)
            if not is_shared or not constant.recipe.explains(first, weight, point):
                return constant.name
        return None


def make_plan(exports: Sequence[Export], remembered: Sequence[Summary], may_slice: bool) -> SizePlan:
    """Return the plan for exports of one structure. With `may_slice`, a table of the largest may be baked in."""
    plan, summaries = SizePlan(), [*remembered, *(export.summary for export in exports)]
    _plan_axes(plan, exports[0], summaries)
    points = list(map(plan.point, summaries))
    groups: dict[object, list[int]] = {}
    for index, read in enumerate(exports[0].reads):
        contents = tuple((*each.constants[index].dims, each.constants[index].digest) for each in summaries)
        groups.setdefault((read.weight.dtype, read.holds_coordinates, contents), []).append(index)
    graph = exports[0].model.graph
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    pinned: set[int] = set()
    limited: set[int] = set()
    for indices in groups.values():
        reads = [exports[0].reads[index] for index in indices]
        weights = [*[None] * len(remembered), *(export.reads[indices[0]].weight for export in exports)]
        samples = list(map(Sample, points, (each.constants[indices[0]] for each in summaries), weights))
        name = unused_name(reads[0].value.name, taken)
        taken.add(name)
        if reads[0].weight.dtype not in PLAIN and len({sample.summary.digest for sample in samples}) > 1:
            raise NoPlanError(f"`{name}` differs, and its type cannot be fed")
        choice = RecipeChooser(samples, reads, exports[0].model.opset, may_slice).choose()
        plan.constants.append(SharedConstant(name, indices, choice.recipe))
        pinned |= choice.pinned
        limited |= choice.limited
    plan.pinned = sorted(pinned)
    plan.limits = [(symbol, max(point[symbol] for point in points)) for symbol in sorted(limited - pinned)]
    return plan


def _plan_axes(plan: SizePlan, export: Export, summaries: Sequence[Summary]) -> None:
    """Decide which axes are dynamic. One that earlier axes explain is tied to them, as no constant tells them apart."""
    taken = {dim.dim_param for info in export.model.declared.values() for dim in info.type.tensor_type.shape.dim}
    names: dict[tuple[int, ...], str] = {}

    def dynamic_axis(axis: Axis, sizes: tuple[int, ...]) -> DynamicAxis:
        if sizes not in names:
            names[sizes] = unused_name("batch" if axis[1] == 0 and not names else f"{axis[0]}_{axis[1]}", taken)
        return DynamicAxis(names[sizes], fit(list(map(plan.point, summaries)), sizes))

    for place, axis in enumerate(export.input_axes):
        sizes = tuple(each.input_sizes[place] for each in summaries)
        if len(set(sizes)) > 1 and fit(list(map(plan.point, summaries)), sizes) is None:
            plan.symbols.append(place)
            plan.inputs.append(DynamicAxis(dynamic_axis(axis, sizes).name, Formula([(1, [len(plan.symbols) - 1])])))
        else:
            plan.inputs.append(dynamic_axis(axis, sizes) if len(set(sizes)) > 1 else sizes[0])
    for place, axis in enumerate(export.output_axes):
        sizes = tuple(each.output_sizes[place] for each in summaries)
        plan.outputs.append(dynamic_axis(axis, sizes) if len(set(sizes)) > 1 else sizes[0])
