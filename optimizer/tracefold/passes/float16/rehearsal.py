"""Runs a model in float32, and then conversions of it, rounded as float16 hardware would round them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_nodes
from tracefold.passes.float16.conversion import Converter, force_rounding
from tracefold.program.program import Program
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.verify.decisions import Decisions
from tracefold.verify.harness import Harness
from tracefold.verify.models import WHOLE_MODEL_BUDGET, flattened
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.ranges import Meters, peak, samples
from tracefold.verify.request import Request
from tracefold.verify.seeding import may_be_random, seed_alike
from tracefold.verify.tally import Tally
from tracefold.verify.trial import Trial
from tracefold.weights.blocks import Array

_BUDGET = Budget(base=1e9, per_byte=30, first_runs=0, first_probe=4e9)  # Precision depends little on sizes.
_WHITE = 255
_PIXEL_WEIGHT = 0.5  # No image is brighter, so what these pixels cause needs less headroom.


def budget_for(model: Model) -> Budget:
    """Return the work to spend on a model's runs. Finding inputs for each branch takes more."""
    has_branches = any(node.op_type == "If" for node in all_nodes(model.graph))
    return replace(_BUDGET, base=WHOLE_MODEL_BUDGET.base) if has_branches else _BUDGET


class Case(NamedTuple):
    """One run of the float32 model."""

    variant: int
    probe: Probe
    outputs: dict[str, Any]


class Rehearsal:
    """The runs of a program's float32 model, with each variant's feeds, to which conversions are held."""

    def __init__(self, program: Program, request: Request) -> None:
        self._snapshot, self._request = program.snapshot(), request
        self._variants = range(len(program.variants) if program.bindings else 1)
        lazy = self._snapshot.file.lazy
        seeded = seed_alike(lazy, lazy) if may_be_random(lazy.proto) else None
        self._file, self._is_seeded = ModelFile(seeded[0] if seeded else lazy, program.model.label), bool(seeded)
        self._shapes = program.shapes()
        self._decisions = Decisions(self._shapes, self._shapes)
        self._setup = Setup(custom_ops=request.custom_ops, in_order=True)
        self._cases: list[Case] = []

    def measure(self, names: Collection[str], images: Collection[str]) -> dict[str, float]:
        """Return the largest magnitude of each named value that ran. `images` also get pixels from 0 to 255."""
        model = self._model(None)
        outputs = {value.name: value for value in model.graph.outputs}
        meters = Meters(ShapeAnalysis(model), names, peak)
        harness = Harness(model, [*outputs.values(), meters.table])
        trial = Trial(ProbeMaker(Clues(self._shapes), left_out=self._snapshot.bindings), self._request)
        peaks: dict[str, float] = {}

        def run(probe: Probe, variant: int = 0, is_case: bool = True) -> dict[str, Any]:
            results = session.run(probe.feed)
            for name, [size] in meters.read(results[harness.names[meters.table]]).items():
                if not probe.style.is_scaled:
                    peaks[name] = float(np.maximum(peaks.get(name, 0.0), size if is_case else size * _PIXEL_WEIGHT))
            named = {name: results[harness.names[value]] for name, value in outputs.items()}
            if is_case:
                self._cases.append(Case(variant, probe, named))
            return named

        with harness.opened(self._setup) as session:
            session.hold(self._snapshot.values(0))
            trial.explore(budget_for(self._shapes.model), run)
            if not trial.probes:
                raise RunError(trial.why_none_ran())
            for variant in self._variants[1:]:
                session.hold(self._snapshot.values(variant))
                for probe in trial.probes:
                    run(probe, variant)
            for variant in self._variants if images else ():
                session.hold(self._snapshot.values(variant))
                run(_with_pixels(trial.probes[0], images), is_case=False)
        if self._is_seeded and trial.errors:  # A run that failed has drawn numbers that no later session will draw.
            again = self._outputs(None)
            self._cases = [case._replace(outputs=each) for case, each in zip(self._cases, again, strict=True)]
        return peaks

    def failures(self, converter: Converter) -> list[Case]:
        """Return the runs on which a conversion is too far off."""
        try:
            results = self._outputs(converter)
        except RunError:
            return self._cases[:1]
        failed = set()
        for variant in self._variants:
            tally = Tally(self._request.tolerance, self._decisions.meanings)
            for case, got in zip(self._cases, results, strict=True):
                for name, want in case.outputs.items() if case.variant == variant else ():
                    tally.add(name, want, got[name], case.probe)
            failed |= {(variant, fault.probe.number) for fault in tally.finish()}
        return [case for case in self._cases if (case.variant, case.probe.number) in failed]

    def loads_by_default(self, converter: Converter) -> bool:
        """Return whether a conversion loads with onnxruntime's own optimizations, some of which fail on Casts."""
        model = flattened(self._file)
        converter.halve(model)
        setup = Setup(custom_ops=self._request.custom_ops, optimized=True)
        with suppress(RunError), opened(ModelFile(encode(model), model.label), setup):
            return True
        return False

    def inner_values(
        self, converter: Converter | None, cases: Sequence[Case], names: Collection[str]
    ) -> list[dict[str, Array]]:
        """Return a sample of each named value in some runs of a conversion, or of the float32 model."""
        model = self._model(converter)
        meters = Meters(ShapeAnalysis(model), names, samples)
        runs = self._run(model, {"table": meters.table}, cases, is_converted=converter is not None)
        return [meters.read(run["table"]) for run in runs]

    def _outputs(self, converter: Converter | None) -> list[dict[str, Any]]:
        model = self._model(converter)
        outputs = {value.name: value for value in model.graph.outputs}
        return self._run(model, outputs, self._cases, is_converted=converter is not None)

    def _run(
        self, model: Model, outputs: dict[str, Value], cases: Sequence[Case], is_converted: bool
    ) -> list[dict[str, Any]]:
        harness, results = Harness(model, outputs.values()), []
        with harness.opened(self._setup) as session:
            for variant, group in groupby(cases, lambda case: case.variant):
                session.hold(self._snapshot.values(variant))
                for case in group:
                    run = session.run(case.probe.feed | (self._decisions.feed(case.outputs) if is_converted else {}))
                    results.append({name: run[harness.names[value]] for name, value in outputs.items()})
        return results

    def _model(self, converter: Converter | None) -> Model:
        """Return a copy of the model, converted or not, with all that is compared among its outputs."""
        model = flattened(self._file)
        if converter is None:
            self._decisions.expose(model)
        else:
            force_rounding(model, converter.halve(model))
            self._decisions.impose(model)
        return model


def _with_pixels(probe: Probe, images: Collection[str]) -> Probe:
    """Return a probe whose images are white in one half, and black and white noise in the other."""
    feed = dict(probe.feed)
    for name in images:
        is_white = np.random.default_rng(0).random(feed[name].shape) < 0.5
        is_white[:, :, : is_white.shape[2] // 2] = True
        feed[name] = is_white.astype(feed[name].dtype) * _WHITE
    return replace(probe, feed=feed)
