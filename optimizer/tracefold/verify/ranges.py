"""Measures how large each float32 value of a model gets on the inputs that verification makes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tracefold.ir.graph import Value
from tracefold.runtime.sandbox import RunError, Setup
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.verify.harness import Harness
from tracefold.verify.models import WHOLE_MODEL_BUDGET
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.request import Request
from tracefold.verify.trial import Trial
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight


def largest_magnitudes(lazy: LazyProto, request: Request, feeds: Mapping[str, Weight]) -> dict[str, float]:
    """Return them by name, or nothing if the model does not run. Inputs of made-up extreme sizes do not count."""
    trial = Trial(ProbeMaker(Clues(ShapeAnalysis(decode(lazy)).infer_all()), left_out=feeds), request)
    model = decode(lazy)
    b, outputs = Builder(ShapeAnalysis(model).infer_all()), {value.name: value for value in model.graph.outputs}
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs if value.use_count)]
    meters: dict[str, Value] = {}
    for value in values:
        if b.shapes[value].dtype == DataType.FLOAT and not value.weight:
            meters[value.name] = b.ReduceMax(b.Abs(value), keepdims=0)
            if value.producer is None:
                b.move_into(model.graph)
            else:
                b.move_after(value.producer)
    harness = Harness(model, [*outputs.values(), *meters.values()])
    largest: dict[str, float] = {}

    def run(probe: Probe) -> dict[str, Any]:
        results = session.run(probe.feed)
        for name, meter in meters.items() if not probe.style.is_scaled else ():
            largest[name] = float(np.fmax(largest.get(name, 0.0), results[harness.names[meter]]))
        return {name: results[harness.names[value]] for name, value in outputs.items()}

    try:
        with harness.opened(Setup(custom_ops=request.custom_ops, in_order=True)) as session:
            session.hold(feeds)
            trial.explore(WHOLE_MODEL_BUDGET, run)
    except (RunError, CannotGuessError):
        return {}
    return largest
