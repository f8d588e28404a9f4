"""Checks a model with a dynamic batch against its original, which takes the batch one slice at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Session, Setup, opened
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type
from tracefold.storage.reader import ModelFile
from tracefold.verify.models import flattened, not_guessable
from tracefold.verify.probes.axes import Axis
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.maker import Probe, ProbeMaker, ProbeSizes
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.request import Request
from tracefold.verify.sampling import resized
from tracefold.verify.trial import Trial
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.verify.whole import Expected, ModelPair, Outputs

_BUDGET = Budget(base=2e9, per_byte=0, first_runs=2)


class _SlicedPair(ModelPair):
    """A model with a fixed batch, and one with a dynamic batch. The batch axes are read from their declarations."""

    def __init__(self, fixed: ModelFile, dynamic: ModelFile, request: Request) -> None:
        super().__init__(fixed, dynamic, {}, request.tolerance, Setup(custom_ops=request.custom_ops))
        self.original, self.result, self.is_seeded = fixed, dynamic, False  # The two draw in different orders.
        self.input_axes: dict[str, int] = {}
        self.axis_name, self.slice_size = "", 0
        for old, new in zip(fixed.lazy.proto.graph.input, dynamic.lazy.proto.graph.input, strict=False):
            for axis, (size, name) in enumerate(zip(_sizes(old), _sizes(new), strict=False)):
                if isinstance(size, int) and isinstance(name, str):
                    self.input_axes[new.name], self.axis_name, self.slice_size = axis, name, size
        self._output_axes = {
            info.name: axis
            for info in dynamic.lazy.proto.graph.output
            for axis, name in enumerate(_sizes(info))
            if re.fullmatch(rf"(.*\*)?{self.axis_name}", str(name))
        }

    def batch_of(self, feed: Feed) -> int:
        name, axis = next(iter(self.input_axes.items()))
        return int(feed[name].shape[axis])

    def run_in_slices(self, session: Session, feed: Feed) -> Outputs:
        """Return the original's outputs for a whole batch. A short last slice is filled up with the first examples."""
        batch = self.batch_of(feed)
        if batch == 0:
            raise RunError("an empty batch has no slices")
        parts = []
        for start in range(0, batch, self.slice_size):
            rows = np.arange(start, start + self.slice_size)
            taken = {name: feed[name].take(rows, axis, mode="wrap") for name, axis in self.input_axes.items()}
            parts.append(session.run(feed | taken))
        outputs = dict(parts[0])
        for name, axis in self._output_axes.items():
            per_example = outputs[name].shape[axis] // self.slice_size
            joined = np.concatenate([part[name] for part in parts], axis)
            outputs[name] = joined.take(np.arange(batch * per_example), axis)
        return outputs

    def run_original(self, probes: Sequence[Probe], seed: int = 1) -> Expected:
        with opened(self.original, replace(self.setup, seed=seed)) as session:
            return [(probe, self.run_in_slices(session, probe.feed)) for probe in probes]


class _BatchProbeMaker(ProbeMaker):
    """Makes probes of any batch size from the fixed model alone, so that a wrong result cannot limit what is tried."""

    def __init__(self, pair: _SlicedPair) -> None:
        super().__init__(Clues(ShapeAnalysis(flattened(pair.original)).infer_all()))
        self._batch, self._slice_size = dims.unknown(pair.axis_name), pair.slice_size
        batched = [value for value in self.required if value.name in pair.input_axes]
        self.axes += [Axis(value, pair.input_axes[value.name], self._batch, pair.axis_name) for value in batched]

    def cost(self, choice: ProbeSizes) -> int:
        slices = math.ceil(choice.system.size(self._batch, choice.free_sizes()) / self._slice_size)
        return slices * super().cost(choice)


def _sizes(info: onnx.ValueInfoProto) -> tuple[int | str | None, ...]:
    return read_type(info.type).shape or ()


def verify_by_slices(fixed: ModelFile, dynamic: ModelFile, request: Request) -> Verdict | None:
    """Return the verdict on a freed batch, or None if no batch was freed."""
    pair = _SlicedPair(fixed, dynamic, request)
    if not pair.input_axes:
        return None
    trial = Trial(_BatchProbeMaker(pair), request)
    expected: list[tuple[Probe, Outputs]] = []

    def run(probe: Probe) -> Outputs:
        expected.append((probe, pair.run_in_slices(session, probe.feed)))
        return expected[-1][1]

    try:
        with opened(fixed, pair.setup) as session:
            trial.explore(_BUDGET, run)
            if all(pair.batch_of(probe.feed) == pair.slice_size for probe in trial.probes):
                for probe in trial.probes[:1]:
                    longer = resized(probe.feed, pair.input_axes.items(), pair.slice_size + 1)
                    run(replace(probe, feed=longer, sizes={}))
    except CannotGuessError as error:
        return not_guessable(error)
    except RunError as error:
        return Verdict(NOT_VERIFIED, f"onnxruntime cannot load the original: {error}")
    if not expected:
        return Verdict(NOT_VERIFIED, trial.why_none_ran())
    agreement = pair.compare(expected)
    if agreement.fault is not None:
        return Verdict(FAILED, f"with a dynamic batch, {agreement.fault}", may_be_rounding=False, may_be_rewrite=False)
    batches = ", ".join(map(str, sorted({pair.batch_of(probe.feed) for probe, _ in expected})))
    return Verdict(PASSED, f"batches of {batches} agree with the original's slices", max_error=agreement.max_error)
