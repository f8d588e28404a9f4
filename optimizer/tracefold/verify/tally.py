"""Gathers the comparisons of all probes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tracefold.runtime.tolerance import FEW_ELEMENTS, Meaning, Tolerance, compare, is_float_tensor, scale_of
from tracefold.verify.probes.maker import Probe

EXTREME_SLACK = 30


class Fault(NamedTuple):
    """A value that differed on one probe."""

    name: str  # of the value
    problem: str
    probe: Probe


def tolerance_for(probe: Probe, tolerance: Tolerance) -> Tolerance:
    slack = EXTREME_SLACK if probe.style.is_extreme else tolerance.slack
    return replace(tolerance, slack=slack, allows_outliers=not probe.is_given)


class Tally:
    """The faults and the largest error over all probes.

    A tensor of a few elements may be near 0 by chance. It is judged last, by its scale over all probes.
    """

    def __init__(self, tolerance: Tolerance, meanings: Mapping[str, Meaning] | None = None) -> None:
        self.tolerance = tolerance
        self._meanings = meanings or {}
        self.max_error = 0.0
        self.faults: list[Fault] = []
        self._small: dict[str, list[tuple[Any, Any, Probe]]] = {}

    def add(self, name: str, want: Any, got: Any, probe: Probe, values: bool = True, least_scale: float = 0) -> None:
        if (self.tolerance.is_explicit or self.tolerance.in_float16) and probe.style.is_scaled:
            values = False  # The user's tolerance, like float16's range, is meant for values of the usual size.
        if values and is_float_tensor(want) and want.size < FEW_ELEMENTS:
            self._small.setdefault(name, []).append((want, got, probe))
        else:
            self._judge(name, want, got, probe, values, least_scale)

    def add_error(self, error: float, probe: Probe) -> None:
        if not probe.style.is_extreme:
            self.max_error = max(self.max_error, error)

    def finish(self) -> list[Fault]:
        """Return the faults, those of the earliest probe first."""
        for name, results in self._small.items():
            usual = [want.ravel() for want, _, probe in results if not probe.style.is_extreme]
            scale = scale_of(np.concatenate(usual)) if usual else 0.0
            for want, got, probe in results:
                self._judge(name, want, got, probe, least_scale=scale)
        self._small = {}
        return sorted(self.faults, key=lambda fault: fault.probe.number)

    def _judge(self, name: str, want: Any, got: Any, probe: Probe, values: bool = True, least_scale: float = 0) -> None:
        tolerance = replace(tolerance_for(probe, self.tolerance), meaning=self._meanings.get(name, "plain"))
        problem, error = compare(want, got, tolerance, values, least_scale)
        self.add_error(error, probe)
        if problem is not None:
            self.faults.append(Fault(name, problem, probe))
