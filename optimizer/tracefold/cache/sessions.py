"""One compiled session for each program."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracefold.backends import Backend, Executable
from tracefold.cache.files import FileCache
from tracefold.compiler.compiler import Compiler
from tracefold.errors import TracefoldError
from tracefold.events import Reason, events_of
from tracefold.fingerprint import reasons
from tracefold.history.memory import History
from tracefold.options import check_range
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.variant import Variant
from tracefold.runtime.feeds import Feed, conform_to
from tracefold.runtime.sandbox import pack, unpack
from tracefold.storage.reader import ModelLike

_STRUCTURES_PER_SESSION = 16


@dataclass(eq=False)
class CachedSession:
    """A program's entry in the cache. It has no executable until it is compiled."""

    key: tuple[object, ...]
    reason: str  # why it had to be compiled
    lock: threading.Lock = field(default_factory=threading.Lock)
    executable: Executable | None = None
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name
    compile_seconds: float = 0.0

    def run(self, packed: Feed, label: str, hint: str = "") -> Feed:
        assert self.executable is not None
        try:
            return self.executable.run(packed)
        except TracefoldError as error:
            error.file, error.hint = label, hint
            raise


class BoundSession:
    """A session, with the feeds that make it one particular model."""

    def __init__(self, variant: Variant, session: CachedSession) -> None:
        self.variant, self.session = variant, session
        weights = variant.snapshot.values() | {name: variant.weights[slot] for slot, name in session.promoted.items()}
        self.feeds: Feed = {name: weight.numpy() for name, weight in weights.items()}
        self._graph = variant.source.lazy.proto.graph
        self._outputs = [info.name for info in self._graph.output]
        self._label = variant.label
        self._fitting: list[object] | None = None  # the layout of the latest inputs that needed no conversion

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        layout = [
            (name, value.dtype, value.shape) if type(value) is np.ndarray else None for name, value in given.items()
        ]
        if layout == self._fitting:
            packed = {**self.feeds, **given}
        else:
            packed = self.packed(conform_to(self._graph, given, self._label))
            if None not in layout and all(_is_passed_as_it_is(packed.get(name), given[name]) for name in given):
                self._fitting = list(layout)
        results = self.run_packed(packed)
        return [unpack(results[name]) for name in self._outputs]

    def packed(self, feed: Feed) -> Feed:
        """Return all that the session takes, from inputs that are conformed already."""
        return {name: pack(value) for name, value in (self.feeds | feed).items()}

    def run_packed(self, packed: Feed) -> Feed:
        has_inputs = len(packed) > len(self.feeds)
        return self.session.run(packed, self._label, "Check the inputs." if has_inputs else "")


def _is_passed_as_it_is(passed: object, given: np.ndarray[Any, Any]) -> bool:
    return passed is given and given.dtype.kind in "biuf"


class SessionCache:
    """Finds or compiles each model's session. Threads may share one. When it is full, the least recently used goes."""

    def __init__(self, capacity: int, backend: Backend, promote_shapes: bool = False) -> None:
        check_range("max_sessions", capacity, 1)
        self.compilers = {}  # by whether they promote
        for promoting in (False, True):
            given = {"promote": promoting, "promote_shapes": promote_shapes and promoting, "keep_metadata": True}
            options = options_for("optimize", given, fold=not backend.folds_constants)
            self.compilers[promoting] = Compiler(pipeline_of(options))
        self._capacity, self._backend = capacity, backend
        self._lock = threading.Lock()
        self._deciding = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._deciding, self._lock:
            self.compiles = self.hits = 0
            self.sessions: OrderedDict[tuple[object, ...], CachedSession] = OrderedDict()
            self._files = FileCache(self.compilers[True], self._capacity)
            self._shortcuts: dict[Hashable, Any] = {}
            # Models that run without promotion teach it nothing.
            structures = self._capacity * _STRUCTURES_PER_SESSION
            self._histories = {promoting: History(structures) for promoting in (False, True)}

    def decide(self, variant: Variant, promoting: bool) -> Variant:
        """Return a model as it is to be compiled, and remember it."""
        with self._deciding:
            [merged] = self.compilers[promoting].merge([variant], self._histories[promoting])
            return merged

    def bind(self, model: ModelLike, promoting: bool) -> tuple[BoundSession, bool]:
        """Return the session for a model, and whether it had to be compiled."""
        given, is_kept = self._files.read(model)
        bound: BoundSession | None = self.shortcut((given, promoting))
        if bound is not None and self.count_hit(bound.session):
            return bound, False
        variant = self.decide(given, promoting)
        key = variant.key(variant.promoted)
        with self._lock:
            reason = reasons.sentence(events_of(Reason, variant.snapshot.records)) or "its session was not in the cache"
            session = self.sessions.setdefault(key, CachedSession(key, reason))
            self.sessions.move_to_end(key)
        with session.lock:  # Other programs go on running, and other users of this one wait for it.
            is_new = session.executable is None
            try:
                if is_new:
                    self._compile(variant, promoting, session)
            finally:
                self._count(session, is_new)
        bound = BoundSession(variant, session)
        if is_kept:
            self.keep_shortcut((given, promoting), bound)
        return bound, is_new

    def shortcut(self, key: Hashable) -> Any:
        return self._shortcuts.get(key)

    def keep_shortcut(self, key: Hashable, shortcut: object) -> None:
        """Keep a way to a session that needs no decision. It lasts until the next compile, which may change that."""
        with self._lock:
            self._shortcuts[key] = shortcut
            if len(self._shortcuts) > self._capacity:
                del self._shortcuts[next(iter(self._shortcuts))]

    def count_hit(self, session: CachedSession) -> bool:
        """Count a use of a session that a shortcut led to. Return False if the cache has dropped it."""
        with self._lock:
            if self.sessions.get(session.key) is not session:
                return False
            self.sessions.move_to_end(session.key)
            self.hits += 1
            return True

    def _compile(self, variant: Variant, promoting: bool, session: CachedSession) -> None:
        start, compiler = time.perf_counter(), self.compilers[promoting]
        program = compiler.finish(compiler.optimize([variant])).snapshot
        session.promoted = {each.slot: name for name, each in program.bindings.items() if each.slot is not None}
        session.executable = self._backend.compile(program.file)
        session.compile_seconds = time.perf_counter() - start

    def _count(self, session: CachedSession, is_new: bool) -> None:
        with self._lock:
            if session.executable is None:  # It failed to compile.
                self.sessions.pop(session.key, None)
            elif is_new:
                self.compiles += 1
                self._shortcuts.clear()
            else:
                self.hits += 1
            while len(self.sessions) > self._capacity:
                self.sessions.popitem(last=False)
