"""Runs two whole models in onnxruntime, one after the other, and compares their outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracefold.ir.model import Model
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.runtime.tolerance import Tolerance, compare, is_float_tensor
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.verify.decisions import Decisions
from tracefold.verify.first_mismatch import first_mismatch
from tracefold.verify.probes.maker import Probe
from tracefold.verify.seeding import may_be_random, seed_alike
from tracefold.verify.tally import Fault, Tally, tolerance_for
from tracefold.verify.trial import circumstances

Outputs = dict[str, Any]
Expected = Sequence[tuple[Probe, Outputs]]
_NUDGE = 1e-6  # relative; a few units in the last place of a float32


@dataclass
class Agreement:
    """The outcome of comparing the outputs of two whole models."""

    fault: str | None = None
    max_error: float = 0.0
    random_outputs: set[str] = field(default_factory=set)  # of which only the type and rank were compared
    is_seeded: bool = False
    has_run: bool = True


class ModelPair:
    """An original and its result, with their random nodes seeded alike. `feeds` are the result's extra inputs."""

    def __init__(self, original: ModelFile, result: ModelFile, feeds: Feed, tolerance: Tolerance, setup: Setup) -> None:
        self.original, self.result, self.setup = original, result, setup
        self._feeds, self._tolerance = feeds, tolerance
        self._decisions: Decisions | None = None
        is_random = may_be_random(original.lazy.proto) or may_be_random(result.lazy.proto)
        seeded = seed_alike(original.lazy, result.lazy) if is_random else None
        self.is_seeded = seeded is not None
        if seeded is not None:
            self.original, self.result = ModelFile(seeded[0], original.label), ModelFile(seeded[1], result.label)

    def judge_by(self, decisions: Decisions, original: Model, result: Model) -> None:
        """Compare the scores behind decisions too. It takes over the graphs, which are those of the two models."""
        self._decisions = decisions
        if decisions.has_inner_values:
            decisions.expose(original)
            decisions.impose(result)
            self.original, self.result = (ModelFile(encode(model), model.label) for model in (original, result))

    def run_original(self, probes: Sequence[Probe], seed: int = 1) -> Expected:
        with opened(self.original, replace(self.setup, seed=seed)) as session:
            return [(probe, session.run(probe.feed)) for probe in probes]

    def compare(self, expected: Expected, locate: bool = False) -> Agreement:
        """Run the result and return how it agrees. With `locate`, a fault names the first inner value that differs."""
        actual: list[Outputs] = []
        where = ""
        try:
            with opened(self.result, replace(self.setup, seed=2)) as session:
                for probe, outputs in expected:
                    where = circumstances(probe)
                    scores = self._decisions.feed(outputs) if self._decisions else {}
                    actual.append(session.run(self._feeds | probe.feed | scores))
        except RunError as error:
            return Agreement(f"the result does not run{where}: {error}", has_run=False)
        tally = self._tally(expected, actual)
        random_outputs: set[str] = set()
        if tally.faults:
            random_outputs = self._random_outputs(expected)
            chaotic = self._chaotic_probes(expected, tally.faults)
            tally = self._tally(expected, actual, random_outputs, chaotic)
        if faults := tally.finish():
            return Agreement(self._describe_fault(faults, locate and not self._tolerance.in_float16))
        return Agreement(None, tally.max_error, random_outputs, self.is_seeded)

    def _tally(
        self, expected: Expected, actual: list[Outputs], random: Collection[str] = (), chaotic: Collection[int] = ()
    ) -> Tally:
        tally = Tally(self._tolerance, self._decisions.meanings if self._decisions else None)
        for (probe, outputs), got in zip(expected, actual, strict=True):
            for name, want in outputs.items():
                tally.add(name, want, got[name], probe, values=name not in random and probe.number not in chaotic)
        tally.finish()
        return tally

    def _random_outputs(self, expected: Expected) -> set[str]:
        """Return the outputs on which the original disagrees with itself under another global seed."""
        try:
            again = self.run_original([probe for probe, _ in expected], seed=3)
        except RunError:
            return set()
        return {fault.name for fault in self._tally(expected, [outputs for _, outputs in again]).faults}

    def _chaotic_probes(self, expected: Expected, faults: list[Fault]) -> set[int]:
        """Return the probes of extreme values on which the original is thrown by a change in the last bits."""
        failed = {fault.probe.number for fault in faults if fault.probe.style.is_extreme}
        suspects = [
            (probe, outputs) for probe, outputs in expected if probe.number in failed and not probe.style.filled
        ]
        try:
            nudged = self.run_original([_nudged(probe) for probe, _ in suspects]) if suspects else []
        except RunError:
            return set()
        chaotic = set()
        for (probe, outputs), (_, moved) in zip(suspects, nudged, strict=True):
            if any(compare(want, moved[name], self._tolerance).problem for name, want in outputs.items()):
                chaotic.add(probe.number)
        return chaotic

    def _describe_fault(self, faults: list[Fault], locate: bool) -> str:
        probe = faults[0].probe
        problems = [f"output {fault.name!r} {fault.problem}" for fault in faults if fault.probe is probe]
        text = "; ".join(problems[:3]) + circumstances(probe)
        tolerance = tolerance_for(probe, self._tolerance)
        if locate and (
            where := first_mismatch(self.original, self.result, probe.feed, self._feeds, tolerance, self.setup)
        ):
            return f"{text}; {where}"
        return text


def _nudged(probe: Probe) -> Probe:
    rng, feed = np.random.default_rng(0), dict(probe.feed)
    for name, value in feed.items():
        if is_float_tensor(value):
            feed[name] = np.asarray(value * (1 + _NUDGE * rng.standard_normal(value.shape)), value.dtype)
    return replace(probe, feed=feed)
