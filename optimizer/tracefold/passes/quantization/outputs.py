"""Measures how far a quantized model's outputs are from the original's, as users judge that."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tracefold.passes.quantization.matrices import find_matrices
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.runtime.tolerance import FEW_ELEMENTS, is_float_tensor
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.reader import ModelFile
from tracefold.verify.decisions import Decisions
from tracefold.verify.models import flattened
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.request import Request
from tracefold.verify.trial import Trial
from tracefold.verify.whole import ModelPair
from tracefold.weights.blocks import Array

AIMS = {8: 0.045, 4: 0.32}  # by bits. Such errors leave cosines of 0.999 and 0.95.
# The errors of many layers add up as those of a random walk do, so a deep model may exceed the aim, up to a point.
_PER_LAYER, _MOST = {8: 0.012, 4: 0.06}, {8: 0.2, 4: 0.5}
_BUDGET = Budget(base=2e9, per_byte=60, first_runs=3)  # The graph's shapes have not changed, so few sizes will do.
_MASKED = 1e4  # An element above this that has not changed says nothing of how large the others are.


class OutputError(NamedTuple):
    """The error of one output over all runs."""

    name: str
    error: float
    limit: float
    largest: float  # of one element

    @property
    def share(self) -> float:
        """The error as a share of the limit."""
        return self.error / max(self.limit, sys.float_info.min)


class OutputComparison:
    """The outputs of an original on some inputs. It raises `RunError` or `CannotGuessError` if there are none."""

    def __init__(self, original: ModelFile, result: ModelFile, feeds: Feed, request: Request) -> None:
        self._feeds, self._tolerance = feeds, request.tolerance
        ours, theirs = (ShapeAnalysis(flattened(file)).infer_all() for file in (original, result))
        self.trial = Trial(ProbeMaker(Clues(ours), left_out=feeds), request)
        matrices = list(find_matrices(ours.model))
        self._layers, reads_tokens = len(matrices), any(matrix.is_table for matrix in matrices)
        # A last axis of any length, as speech has, holds no features of one position.
        self._by_position = {
            value.name for value in ours.root.outputs if reads_tokens and _has_fixed_width(ours[value].shape)
        }
        self._decisions = Decisions(ours, theirs)
        pair = self._pair = ModelPair(original, result, feeds, request.tolerance, Setup(custom_ops=request.custom_ops))
        pair.judge_by(self._decisions, flattened(pair.original), flattened(pair.result))
        expected: list[tuple[Probe, dict[str, Any]]] = []

        def run(probe: Probe) -> dict[str, Any]:
            outputs = session.run(probe.feed)
            if not probe.style.is_extreme:
                expected.append((probe, outputs))
            return outputs

        with opened(pair.original, pair.setup) as session:
            self.trial.explore(_BUDGET, run)
        if not expected:
            raise RunError(self.trial.why_none_ran())
        self.probes = [probe for probe, _ in expected]
        self._expected = pair.run_original(self.probes) if pair.is_seeded else expected

    def errors(self, bits: int, in_default_session: bool) -> list[OutputError]:
        """Run the result, and return the error of each output. Raise `RunError` if it does not run."""
        pairs: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        with opened(self._pair.result, replace(self._pair.setup, optimized=in_default_session)) as session:
            for probe, outputs in self._expected:
                got = session.run(self._feeds | probe.feed | self._decisions.feed(outputs))
                for name, want in outputs.items():
                    pairs[name] += _tensors(want, got[name])
        limit = float(np.clip(_PER_LAYER[bits] * math.sqrt(self._layers), AIMS[bits], _MOST[bits]))
        with np.errstate(all="ignore"):
            return [self._error(name, tensors, limit) for name, tensors in pairs.items()]

    def _error(self, name: str, pairs: Sequence[tuple[Array, Array]], limit: float) -> OutputError:
        if any(want.shape != got.shape or want.dtype != got.dtype for want, got in pairs):
            return OutputError(name, math.inf, limit, math.inf)
        pairs = [(want, got) for want, got in pairs if want.size]
        if not pairs:
            return OutputError(name, 0.0, limit, 0.0)
        if not is_float_tensor(pairs[0][0]):
            wrong = np.concatenate([(want != got).ravel() for want, got in pairs])
            return OutputError(name, float(wrong.mean()), limit, 0.0)
        values, changes = zip(*(_values_and_changes(want, got) for want, got in pairs), strict=True)
        largest = max(float(np.abs(change).max()) for change in changes)
        if not math.isfinite(largest):
            return OutputError(name, math.inf, limit, math.inf)
        if self._tolerance.is_explicit:
            peak = max(float(np.abs(value).max()) for value in values)
            return OutputError(name, largest, self._tolerance.atol + (self._tolerance.rtol or 0) * peak, largest)
        if self._decisions.meanings.get(name) == "probability":  # The absolute error of each row's worst class counts.
            worst = np.concatenate([np.abs(change).max(-1).ravel() for change in changes])
            return OutputError(name, float(np.sqrt(np.square(worst).mean())), limit, largest)
        if min(value.shape[-1] for value in values) < FEW_ELEMENTS:
            return OutputError(name, _relative_norm(changes, values), limit, largest)
        measure = _median_row if name in self._by_position else _relative_norm
        # An offset that all logits share must not hide their error.
        error = max(measure(changes, values), measure(list(map(_centered, changes)), list(map(_centered, values))))
        return OutputError(name, error, limit, largest)


def _has_fixed_width(shape: Sequence[object] | None) -> bool:
    return shape is not None and len(shape) > 1 and isinstance(shape[-1], int)


def _tensors(want: Any, got: Any) -> Iterator[tuple[Array, Array]]:
    """Pair the tensors in two outputs, which may be sequences or maps."""
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        for items in zip(want, got, strict=True):
            yield from _tensors(*items)
    elif isinstance(want, dict) and isinstance(got, dict):
        yield np.array(list(want.values())), np.array([got.get(key, np.nan) for key in want])
    elif isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
        yield np.atleast_1d(want), np.atleast_1d(got)
    elif want is not None or got is not None:
        yield np.empty(0), np.empty(1)


def _values_and_changes(want: Array, got: Array) -> tuple[Array, Array]:
    """Return the expected values and their changes, both zero where the original has a mask's value or no number."""
    want, got = want.astype(np.float32), got.astype(np.float32)
    is_left_out = ~np.isfinite(want) | ((want == got) & (np.abs(want) >= _MASKED))
    return np.where(is_left_out, 0, want), np.where(is_left_out, 0, np.nan_to_num(got, nan=np.inf) - want)


def _centered(array: Array) -> Array:
    return np.asarray(array - array.mean(-1, keepdims=True))


def _relative_norm(changes: Sequence[Array], values: Sequence[Array]) -> float:
    lost, total = (sum(np.square(each, dtype=np.float64).sum() for each in arrays) for arrays in (changes, values))
    return float(np.sqrt(lost / total)) if lost else 0.0


def _median_row(changes: Sequence[Array], values: Sequence[Array]) -> float:
    """Return the relative error of a typical position. Padding and made-up text throw a language model at others."""
    lost, total = (
        np.concatenate([np.square(each, dtype=np.float64).sum(-1).ravel() for each in arrays])
        for arrays in (changes, values)
    )
    return float(np.sqrt(np.median(lost[lost > 0] / total[lost > 0]))) if lost.any() else 0.0
