"""Finds the outputs whose agreement shows little or nothing: those that are always NaN, empty or the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tracefold.errors import some
from tracefold.ir.graph import Graph
from tracefold.ir.model import all_nodes
from tracefold.ir.query import reads
from tracefold.runtime.tolerance import is_float_tensor
from tracefold.verify.probes.maker import Probe
from tracefold.weights.blocks import Array

_EMPTY = "empty"


class OutputLog:
    """A record of the original's outputs over all runs. Outputs that are constant by design are left out."""

    def __init__(self, graph: Graph) -> None:
        names = _outputs_of_inputs(graph)
        self._contents: dict[str, set[Hashable]] = {name: set() for name in names}
        self._any_finite: dict[str, set[bool]] = {name: set() for name in names}  # one answer for each run with floats
        self._any_nan: dict[str, set[bool]] = {name: set() for name in names}
        self._generated_runs = 0

    def add(self, probe: Probe, outputs: Mapping[str, Any]) -> None:
        """Record one run. Inputs of extreme size, such as all zeros, say nothing of whether a model gives numbers."""
        self._generated_runs += not probe.is_given
        for name, seen in self._contents.items():
            if len(seen) < 3:
                seen.add(_content_key(outputs[name]))
            if not probe.style.is_scaled and (arrays := list(_float_arrays(outputs[name]))):
                self._any_finite[name].add(any(np.isfinite(array).any() for array in arrays))
                self._any_nan[name].add(any(np.isnan(array).any() for array in arrays))

    def never_finite(self) -> str | None:
        """Return a sentence on the outputs that never had a finite number, if there are any."""
        names = [name for name, seen in self._any_finite.items() if seen == {False}]
        if not names:
            return None
        advice = "check its weights, or pass --inputs with real data"
        return f"in the original, {_outputs_were(names)} NaN or infinite in every run; {advice}"

    def notes(self) -> list[str]:
        """Return warnings on the outputs that showed little."""
        is_varied = self._generated_runs > 1
        finite = {name: seen for name, seen in self._contents.items() if self._any_finite[name] != {False}}
        kinds = {
            "empty": [name for name, seen in finite.items() if seen == {_EMPTY}],
            "the same": [name for name, seen in finite.items() if is_varied and len(seen - {_EMPTY}) == 1],
            "partly NaN": [name for name in finite if self._any_nan[name] == {True}],
        }
        return [
            f"{_outputs_were(names)} {kind} in every run, which shows little; pass --inputs with real data"
            for kind, names in kinds.items()
            if names
        ]


def _outputs_were(names: Sequence[str]) -> str:
    return f"the output {some(names)} was" if len(names) == 1 else f"the outputs {some(names)} were"


def _float_arrays(value: Any) -> Iterator[Array]:
    """Yield the floats of a tensor, a sequence or a map, as arrays that are not empty."""
    if isinstance(value, dict):
        value = np.array(list(value.values()))
    if isinstance(value, list):
        for item in value:
            yield from _float_arrays(item)
    elif is_float_tensor(value) and value.size:
        yield value


def _outputs_of_inputs(graph: Graph) -> list[str]:
    """Return the outputs that the values of the inputs reach."""
    reached = set(graph.inputs)
    for node in all_nodes(graph):
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return [value.name for value in graph.outputs if value in reached]


def _content_key(value: Any) -> Hashable:
    """Return a key that is equal for equal tensors, and for tensors that are filled with the same number."""
    if not isinstance(value, np.ndarray):
        return _EMPTY if isinstance(value, list) and not value else object()
    if not value.size:
        return _EMPTY
    if value.dtype == object:
        return tuple(dict.fromkeys(value.flat))
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).reshape(value.size, -1)
    if (data[-1] == data[0]).all() and (data == data[0]).all():
        return bytes(data[0])
    return xxhash.xxh3_64_intdigest(data.data)
