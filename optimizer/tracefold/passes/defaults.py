"""Gives the fed inputs default values. onnxruntime's adapters need them, and the program then runs without one."""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.passes.contract import PassContext, compiler_pass

_FIRST_IR_WITH_DEFAULTS = 4


@compiler_pass("FeedDefaultsPass", when=lambda options: options.feeds_format == "adapter")
def give_defaults(context: PassContext) -> list[Changed]:
    """An input that has no value in `context.defaults` gets this model's."""
    model = context.model
    fed = [value for value in model.graph.inputs if value.name in context.feeds]
    for value in fed:
        value.weight = context.defaults.get(value.name, context.feeds[value.name])
        model.graph.add_initializer(value)
    if fed:
        model.header.ir_version = max(model.header.ir_version, _FIRST_IR_WITH_DEFAULTS)
    return [Changed("defaults given", len(fed))]
