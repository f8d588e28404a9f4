"""Computes lazy values. A trace that has run before finds its session without becoming a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracefold.api.cache import TraceCache, session_cache_of
from tracefold.cache.bound import CachedSession
from tracefold.cache.sessions import SessionCache
from tracefold.ir.numbering import Numbering
from tracefold.lazy.graph import LazyValue
from tracefold.lazy.trace import Trace
from tracefold.options import check
from tracefold.report.dump.trace import trace as trace_lines
from tracefold.report.dump.view import View
from tracefold.runtime.feeds import Feed
from tracefold.weights.blocks import Array

cache = TraceCache(cache=False)
"""The cache that lazy tensors run in, outside of `using`."""

_current = ContextVar("cache", default=cache)
_promoting = ContextVar("promoting", default=True)


@contextmanager
def using(cache: TraceCache) -> Iterator[TraceCache]:
    """Compute with another cache, and so on its backend, for a block of code in this thread or task."""
    check(isinstance(cache, TraceCache), f"using takes a TraceCache, not a {type(cache).__name__}")
    token = _current.set(cache)
    try:
        yield cache
    finally:
        _current.reset(token)


def _chosen() -> tuple[SessionCache, bool]:
    """Return the sessions that are in use, and whether constants are to be promoted."""
    sessions = session_cache_of(_current.get())
    return sessions, sessions.promotes and _promoting.get()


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
    feeds: Feed  # that were made of the baked arrays

    def suits(self, arrays: Sequence[Array]) -> bool:
        """Return whether these arrays equal those that are baked into the session."""
        for index, baked in self.baked.items():
            if arrays[index] is not baked and arrays[index].tobytes() != baked.tobytes():
                return False
        return True


def compute_values(values: Sequence[LazyValue]) -> Run:
    trace, (sessions, promoting) = Trace(values), _chosen()
    key = (trace.key(), promoting)
    shortcut: _Shortcut | None = sessions.shortcut(key)
    if shortcut is None or not shortcut.suits(trace.arrays) or not sessions.count_hit(shortcut.session):
        shortcut = _find_session(sessions, trace, promoting)
        sessions.keep_shortcut(key, shortcut)
    feed = {name: trace.arrays[index] for index, name in shortcut.inputs.items()}
    results = shortcut.session.run(shortcut.feeds | feed, shortcut.label)
    for value, array in zip(trace.outputs, results.values(), strict=True):
        value.set_result(array)
    return Run(trace, shortcut.session.promoted)


def _find_session(sessions: SessionCache, trace: Trace, promoting: bool) -> _Shortcut:
    model = trace.model()
    bound, _ = sessions.bind(model, promoting)
    constants = bound.variant.outline.constants
    input_names = {info.name: info.name for info in model.graph.input}
    if bound.variant.unmerged is None:  # Otherwise its constants are no longer the trace's arrays.
        input_names |= {constants[slot].name: name for slot, name in bound.session.promoted.items()}
    feeds = {name: value for name, value in bound.feeds.items() if name not in input_names.values()}
    shortcut = _Shortcut(bound.session, bound.variant.label, {}, {}, feeds)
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
    sessions, promoting = _chosen()
    compiler = sessions.compilers[True]
    variant = compiler.read(trace.model())
    if promoted is None:
        [variant], _ = sessions.decide([variant], promoting)
    else:
        variant = replace(variant, promoted=promoted)
    model = compiler.optimize([variant]).model
    view = View(model, Numbering(model, inputs_first=False))
    model.graph.set_inputs(sorted(model.graph.inputs, key=view.numbering.value))
    return "".join(f"{line}\n" for line in trace_lines(view))
