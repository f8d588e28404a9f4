"""Gives the fed inputs default values. onnxruntime's adapters need them, and the program then runs without one."""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.errors import TracefoldError
from tracefold.ir.graph import Node, Value
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.weights.weight import Weight

_FIRST_IR_WITH_DEFAULTS = 4


@compiler_pass("FeedDefaultsPass", when=lambda options: options.feeds_format == "adapter")
def give_defaults(context: PassContext) -> list[Changed]:
    """An input that has no value in `context.defaults` gets this model's."""
    model = context.model
    fed = [value for value in model.graph.inputs if value.name in context.feeds]
    for value in fed:
        weight = context.defaults.get(value.name, context.feeds[value.name])
        if not weight.dims:
            _take_as_vector(context, value, weight)
        value.weight = as_adapter_holds(weight)
        model.graph.add_initializer(value)
    if fed:
        model.header.ir_version = max(model.header.ir_version, _FIRST_IR_WITH_DEFAULTS)
    return [Changed("defaults given", len(fed))]


def as_adapter_holds(weight: Weight) -> Weight:
    """An adapter cannot hold a scalar."""
    return weight if weight.dims else weight.reshaped([1])


def _take_as_vector(context: PassContext, value: Value, weight: Weight) -> None:
    model = context.model
    if value.is_graph_output:
        cause = f"an adapter cannot hold {value.name!r}, which is a scalar and an output"
        raise TracefoldError(cause, file=model.label, hint="Pass --feeds-format npz or safetensors.")
    scalar = Value(model.fresh_name(f"{value.name}.scalar"))
    value.redirect_to(scalar)
    model.declare(value, weight.dtype, [1])
    model.graph.insert_before(next(iter(model.graph), None), [Node("Squeeze", [value], [scalar])])
