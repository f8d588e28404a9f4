"""The pass that measures a model's values and converts it to float16, and its check."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracefold.events import Changed, Event, Note
from tracefold.ir.edit import lift_constants
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.passes.float16 import KeptFloat32
from tracefold.passes.float16.choice import Choice
from tracefold.passes.float16.conversion import halve
from tracefold.passes.keep_float32.selection import named_float32
from tracefold.program.program import Program
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import verify_models
from tracefold.verify.options import VerifyOptions
from tracefold.verify.ranges import largest_magnitudes
from tracefold.verify.request import Requests
from tracefold.verify.verdict import PASSED, Verdict


class Unmeasured(Note):
    template = "--float16 judged only the weights, as the model was not run, so other values may overflow"


def convert_to_float16(program: Program, keep: Sequence[str], verification: VerifyOptions) -> Iterator[Event]:
    lift_constants(program.model, program.model.graph)
    measured = _measure(program, verification) if verification.verify is not False else {}
    if not measured:
        yield Unmeasured()
    choice = Choice(program.shapes(), measured)
    choice.halved -= named_float32(program, keep).nodes
    kept = [KeptFloat32(node.name or node.outputs[0].name, node.op_type, why) for node, why in choice.kept.items()]
    halve(program.shapes(), choice)
    yield Changed("nodes halved", len(choice.halved))
    yield from kept


def _measure(program: Program, verification: VerifyOptions) -> dict[Value, float]:
    """Return the largest magnitude that each float32 value takes with any variant's feeds."""
    model, snapshot = program.model, program.snapshot()
    request = Requests(verification).for_part_of_model(snapshot.file.lazy.proto.graph)
    largest: dict[str, float] = {}
    for index in range(len(program.variants) if program.bindings else 1):
        for name, magnitude in largest_magnitudes(snapshot.file.lazy, request, snapshot.values(index)).items():
            largest[name] = max(magnitude, largest.get(name, 0.0))
    values = [value for value in all_values(model.graph) if value.graph is model.graph]
    return {value: largest[value.name] for value in values if value.name in largest}


def check_float16(comparison: Comparison) -> Verdict:
    """Run both models whole, as every node has changed."""
    request = comparison.request
    request = replace(request, tolerance=replace(request.tolerance, in_float16=True))
    verdict = verify_models(comparison.before, comparison.after, request, comparison.arrays(), may_narrow=False)
    if verdict.status == PASSED:
        return Verdict(PASSED, f"in float16, largest error {verdict.max_error:.2g}", max_error=verdict.max_error)
    return replace(verdict, detail=f"in float16, {verdict.detail}")
