"""The pass behind --float16. It runs the model, so it stands above verification and not with the other passes."""

from __future__ import annotations

from tracefold.dump.events import Changed, Event, KeptFloat32
from tracefold.ir.edit import lift_constants
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.passes.float16.choice import Choice
from tracefold.passes.float16.conversion import halve
from tracefold.storage.encode import encode
from tracefold.verify.ranges import largest_magnitudes
from tracefold.verify.request import Requests

_UNMEASURED = "--float16 judged only the weights, as the model was not run, so other values may overflow"


@compiler_pass("Float16Pass", when=lambda options: options.float16)
def convert_to_float16(context: PassContext) -> list[Event]:
    lift_constants(context.model, context.model.graph)
    measured = _measure(context) if context.options.verify is not False else {}
    if not measured:
        context.notes.append(_UNMEASURED)
    choice = Choice(context.shapes(), measured)
    kept = [KeptFloat32(node.name or node.outputs[0].name, node.op_type, why) for node, why in choice.kept.items()]
    halve(context.shapes(), choice)
    return [Changed("nodes halved", len(choice.halved)), *kept]


def _measure(context: PassContext) -> dict[Value, float]:
    model, lazy = context.model, encode(context.model)
    request = Requests(context.options).for_part_of_model(lazy.proto.graph)
    magnitudes = largest_magnitudes(lazy, request, context.feeds)
    values = [value for value in all_values(model.graph) if value.graph is model.graph]
    return {value: magnitudes[value.name] for value in values if value.name in magnitudes}
