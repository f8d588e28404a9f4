"""Computes lazy values. A trace that has run before finds its session without becoming a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracefold.api.cache import TraceCache, session_cache_of
from tracefold.cache.sessions import CachedSession
from tracefold.ir.numbering import Numbering
from tracefold.lazy.graph import LazyValue
from tracefold.lazy.trace import Trace
from tracefold.report.dump.trace import trace as trace_lines
from tracefold.report.dump.view import View
from tracefold.weights.blocks import Array

cache = TraceCache()
"""The cache that every lazy tensor runs in."""

_sessions = session_cache_of(cache)
_promoting = ContextVar("promoting", default=True)


@contextmanager
def no_promotion() -> Iterator[None]:
    """Keep constants baked in for a block of code, in this thread or task. `as_input` still holds."""
    token = _promoting.set(False)
    try:
        yield
    finally:
        _promoting.reset(token)


class Run(NamedTuple):
    """The trace that computed some values, and the constants of it that were promoted."""

    trace: Trace
    promoted: dict[int, str]


class _Shortcut(NamedTuple):
    """The session of a trace, and what it does with each of the trace's arrays, by index."""

    session: CachedSession
    label: str
    inputs: dict[int, str]
    baked: dict[int, Array]

    def suits(self, arrays: Sequence[Array]) -> bool:
        """Return whether these arrays equal those that are baked into the session."""
        for index, baked in self.baked.items():
            if arrays[index] is not baked and arrays[index].tobytes() != baked.tobytes():
                return False
        return True


def compute_values(values: Sequence[LazyValue]) -> Run:
    trace, promoting = Trace(values), _promoting.get()
    key = (trace.key(), promoting)
    shortcut: _Shortcut | None = _sessions.shortcut(key)
    if shortcut is None or not shortcut.suits(trace.arrays) or not _sessions.count_hit(shortcut.session):
        shortcut = _find_session(trace, promoting)
        _sessions.keep_shortcut(key, shortcut)
    feed = {name: trace.arrays[index] for index, name in shortcut.inputs.items()}
    results = shortcut.session.run(feed, shortcut.label)
    for value, array in zip(trace.outputs, results.values(), strict=True):
        value.set_result(array)
    return Run(trace, shortcut.session.promoted)


def _find_session(trace: Trace, promoting: bool) -> _Shortcut:
    model = trace.model()
    bound, _ = _sessions.bind(model, promoting)
    constants = bound.variant.outline.constants
    input_names = {info.name: info.name for info in model.graph.input}
    input_names |= {constants[slot].name: name for slot, name in bound.session.promoted.items()}
    shortcut = _Shortcut(bound.session, bound.variant.label, {}, {})
    for index, name in enumerate(trace.array_names()):
        if name in input_names:
            shortcut.inputs[index] = input_names[name]
        else:
            shortcut.baked[index] = trace.arrays[index]
    return shortcut


def array_of(value: LazyValue) -> Array:
    """Return the value's own array, which must not be changed."""
    if value.array is None:
        compute_values([value])
    return np.asarray(value.array)


def shape_of(value: LazyValue) -> tuple[int, ...]:
    """Return a value's shape. If that depends on its contents, the value is computed."""
    sizes = [size for size in value.shape or () if size is not None]
    if value.shape is None or len(sizes) < len(value.shape):
        return array_of(value).shape
    return tuple(sizes)


def trace_text(trace: Trace, promoted: dict[int, str] | None) -> str:
    """Return a trace as text.

    With `promoted=None` the cache decides what is promoted, and records the trace as seen.
    """
    compiler = _sessions.compilers[True]
    variant = compiler.read(trace.model())
    variant = _sessions.decide(variant, _promoting.get()) if promoted is None else replace(variant, promoted=promoted)
    model = compiler.optimize([variant]).model
    view = View(model, Numbering(model, inputs_first=False))
    model.graph.set_inputs(sorted(model.graph.inputs, key=view.numbering.value))
    return "".join(f"{line}\n" for line in trace_lines(view))
