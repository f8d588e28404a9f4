"""Rewrites an export as a plan says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tracefold.events import Changed
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_graphs, all_values, unused_name
from tracefold.program.program import Binding, Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.variants.sizes.builder import SizeBuilder
from tracefold.variants.sizes.exports import Axis, Export
from tracefold.variants.sizes.plan import DynamicAxis, SizePlan
from tracefold.variants.sizes.recipes import Table
from tracefold.weights.weight import Weight


def apply_plan(program: Program, plan: SizePlan, evaluated: bool, keeps_weights: bool) -> list[Changed]:
    """Make the sizes dynamic. If it `keeps_weights`, those whose shape never changes are not fed."""
    export = Export(program.model, evaluated)
    model, axes = export.model, list(export.input_axes)
    weights = [read.weight for read in export.reads]
    _free_names(model, {constant.name for constant in plan.constants})
    b = SizeBuilder(ShapeAnalysis(model), [axes[place] for place in plan.symbols])
    for constant in plan.constants:
        weight, recipe = weights[constant.reads[0]], constant.recipe
        if keeps_weights and _is_weight(recipe):
            recipe = Table([None] * len(weight.dims), [None] * len(weight.dims), "baked")
        value = recipe.build(b, constant.name, weight)
        for index in constant.reads:
            export.reads[index].node.replace_input(export.reads[index].place, value)
    _require_sizes(b, export, plan)
    if first := next(iter(model.graph), None):
        b.move_before(first)
    _declare(model, model.graph.inputs, export.input_axes, plan.inputs)
    _declare(model, model.graph.outputs, export.output_axes, plan.outputs)
    _forget_inner_shapes(model)
    b.guard_outputs()
    b.move_into(model.graph)
    remove_dead(model, b.shapes.semantics, model.graph)
    program.bindings |= {name: Binding([weight]) for name, weight in b.feeds.items()}
    return [Changed("axes made dynamic", sum(isinstance(axis, DynamicAxis) for axis in plan.inputs))]


def _is_weight(recipe: object) -> bool:
    if not isinstance(recipe, Table) or recipe.source != "fed":
        return False
    return all(size is not None and not size.symbols for size in recipe.sizes)


def _free_names(model: Model, wanted: set[str]) -> None:
    for value in list(all_values(model.graph)):
        if value.name in wanted and not value.is_graph_input:
            value.rename(model.fresh_name(value.name))


def _require_sizes(b: SizeBuilder, export: Export, plan: SizePlan) -> None:
    """Add the guard's conditions: tied axes agree, and no size is past its limit or differs from its pinned value.

    As with any dynamic export, nothing checks that the inputs agree on their first axis.
    """
    for place, (axis, planned) in enumerate(zip(export.input_axes, plan.inputs, strict=True)):
        if isinstance(planned, int) or place in plan.symbols:
            continue
        if axis[1] != 0 or planned.name != plan.symbol_name(0):
            assert planned.formula is not None
            b.require_equal(b.size(axis), b.formula(planned.formula))
    for symbol, largest in plan.limits:
        b.require_at_most(b.symbol(symbol), largest)
    if plan.pinned:
        point = [list(export.input_axes.values())[place] for place in plan.symbols]
        name = unused_name("tracefold.sizes", {value.name for value in b.model.graph.inputs})
        sizes = np.array([point[symbol] for symbol in plan.pinned], np.int64)
        fed = b.feed(name, Weight.from_array(sizes), sizes.shape)
        b.require_equal(b.Concat(*map(b.symbol, plan.pinned), axis=0), fed)


def _declare(
    model: Model, values: Sequence[Value], axes: Mapping[Axis, int], planned: Sequence[DynamicAxis | int]
) -> None:
    by_name = {value.name: value for value in values}
    for (name, index), axis in zip(axes, planned, strict=True):
        if isinstance(axis, DynamicAxis):
            model.edit_declaration(by_name[name]).type.tensor_type.shape.dim[index].dim_param = axis.name


def _forget_inner_shapes(model: Model) -> None:
    interface = {*model.graph.inputs, *model.graph.outputs}
    borders = {value for graph in all_graphs(model.graph) for value in (*graph.inputs, *graph.outputs)}
    for value in model.declared.keys() - interface:
        if value not in borders:
            del model.declared[value]
        elif model.declared[value].type.HasField("tensor_type"):
            for dim in model.edit_declaration(value).type.tensor_type.shape.dim:
                dim.Clear()
