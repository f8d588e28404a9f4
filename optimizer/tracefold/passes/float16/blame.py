"""Takes the nodes that make a conversion inaccurate back to float32."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes, all_values
from tracefold.passes.float16.choice import Choice
from tracefold.passes.float16.conversion import Converter
from tracefold.passes.float16.rehearsal import Rehearsal
from tracefold.runtime.sandbox import RunError
from tracefold.weights.blocks import Array

_ROUNDING = 2.0**-12  # about the relative error of one rounding
_LEAST_GAIN = 4  # A node that multiplies the relative error by more is to blame.
_LEAST_ERROR = 2e-3  # of a value that counts as inaccurate
_GROSS_ERROR = 0.5
_SPARE_SHARE, _SPARE_BYTES = 0.04, 4096  # Weights up to this share of all, or this size, stay float32 at once.


def make_accurate(choice: Choice, converter: Converter, rehearsal: Rehearsal) -> None:
    """Narrow a choice until its conversion agrees with the float32 model. At worst, nothing is left of it."""
    cases = rehearsal.failures(converter)
    if not cases:
        return
    errors: dict[str, float] = {}
    with suppress(RunError):
        values = choice.roles.floats(all_values(choice.shapes.root))
        names = {value.name for value in values if value in choice.roles.data}
        for want, got in zip(*(rehearsal.inner_values(each, cases, names) for each in (None, converter)), strict=True):
            for name in want.keys() & got.keys():
                errors[name] = max(errors.get(name, 0), _relative_error(want[name], got[name]))
    tried = len(choice.halved), len(choice.stored)
    for _ in _retreats(choice, _amplifiers(choice, errors)):
        sizes = len(choice.halved), len(choice.stored)
        if sizes != tried and not rehearsal.failures(converter):
            return
        tried = sizes
    choice.stored.clear()


def _relative_error(want: Array, got: Array) -> float:
    finite = np.isfinite(want)
    want, got = want[finite].astype(np.float64), got[finite]
    error = float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))
    return error if error < 1 else 1.0


def _amplifiers(choice: Choice, errors: Mapping[str, float]) -> list[Node]:
    """Return the nodes whose results are far less accurate than what they read."""
    nodes = []
    ruined: set[Value] = set()  # What follows a gross error is inaccurate through no fault of its own.
    for node in all_nodes(choice.shapes.root):
        if not ruined.isdisjoint(node.inputs):
            ruined.update(node.outputs)
            continue
        before = max([_ROUNDING, *(errors.get(value.name, 0) for value in choice.roles.computed(node))])
        after = max((errors.get(value.name, 0) for value in node.outputs), default=0)
        if after > max(_LEAST_GAIN * before, _LEAST_ERROR) and not node.subgraphs:
            nodes.append(node)
            if after > _GROSS_ERROR:
                ruined.update(node.outputs)
    return nodes


def _retreats(choice: Choice, amplifiers: list[Node]) -> Iterator[None]:
    """Narrow a choice step by step, and yield after each. Speed is given up before size."""
    inputs = [value for node in amplifiers for value in node.inputs]
    blamed = {*amplifiers, *choice.roles.since_last_layers(inputs)}
    choice.keep(blamed, "loses accuracy")
    choice.keep_with_weights(_with_few_weights(choice, blamed), "loses accuracy")
    yield
    choice.keep(list(choice.halved), "loses accuracy")
    yield
    choice.keep_with_weights(blamed, "loses accuracy")
    yield
    choice.keep_with_weights(choice.roles.upstream(inputs, lambda node: True), "loses accuracy")
    yield


def _with_few_weights(choice: Choice, nodes: set[Node]) -> list[Node]:
    """Return those of some nodes whose weights cost next to nothing in float32, the smallest first."""

    def size(values: Iterable[Value | None]) -> int:
        return sum(value.weight.nbytes for value in values if value and value.weight and value in choice.stored)

    ordered = sorted(nodes, key=lambda node: (size(node.inputs), node.outputs[0].name))
    totals = accumulate(size(node.inputs) for node in ordered)
    spare = max(_SPARE_SHARE * size(choice.stored), _SPARE_BYTES)
    return [node for node, total in zip(ordered, totals, strict=True) if total <= spare]
