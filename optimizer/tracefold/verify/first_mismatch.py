"""Finds the first intermediate value on which two models disagree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.limits import MIB
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Setup
from tracefold.runtime.tolerance import Tolerance, compare
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.verify.harness import Harness

_MOST_BYTES = 8 * MIB  # of one value that is compared


def first_mismatch(
    original: ModelFile, result: ModelFile, feed: Feed, feeds: Feed, tolerance: Tolerance, setup: Setup
) -> str | None:
    """Return a phrase that names the first value that differs from its namesake, in the original's order."""
    first, second = decode(original.lazy), decode(result.lazy)
    ours, theirs = _computed_values(first), _computed_values(second)
    shared = [name for name in ours if name in theirs]
    makers = {name: node.op_type for name in shared if (node := ours[name].producer)}
    try:
        expected = _values(first, {name: ours[name] for name in shared}, feed, setup)
        actual = _values(second, {name: theirs[name] for name in shared}, feeds | feed, setup)
    except RunError:
        return None
    for name in shared:
        want, got = expected[name], actual[name]
        if want is not None and got is not None and compare(want, got, tolerance).problem:
            return f"they first differ at {name!r}, the result of {makers[name]} in the original"
    return None


def _computed_values(model: Model) -> dict[str, Value]:
    return {value.name: value for node in model.graph for value in node.outputs if value.name}


def _values(model: Model, values: Mapping[str, Value], feed: Feed, setup: Setup) -> dict[str, Any]:
    harness = Harness(model, values.values())
    with harness.opened(setup) as session:
        results = session.run(feed, most_bytes=_MOST_BYTES)
    return {name: results[harness.names[value]] for name, value in values.items()}
