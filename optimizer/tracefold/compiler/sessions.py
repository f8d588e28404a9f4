"""One onnxruntime session for each program, for `TraceCache`, `tracefold run` and lazy tensors."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracefold.compiler.compiler import Compiler
from tracefold.compiler.deciding import decide
from tracefold.compiler.file_cache import FileCache
from tracefold.compiler.source import SourceModel
from tracefold.options import Options, check_range
from tracefold.promotion import reasons
from tracefold.promotion.policy import Decision, PromotionPolicy
from tracefold.runtime.feeds import Feed, conform_to
from tracefold.runtime.sandbox import pack, unpack
from tracefold.runtime.sessions import create_session, resolve_providers, translate
from tracefold.runtime.worker import Runner
from tracefold.storage.reader import ModelLike

_STRUCTURES_PER_SESSION = 16


@dataclass(eq=False)
class CachedSession:
    key: tuple[object, ...]
    reason: str  # why it had to be compiled
    lock: threading.Lock = field(default_factory=threading.Lock)
    runner: Runner | None = None
    promoted: dict[int, str] = field(default_factory=dict)
    compile_seconds: float = 0.0

    def run(self, packed: Feed, label: str, hint: str = "") -> Feed:
        assert self.runner is not None
        try:
            return self.runner.run(packed)
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise translate(error, label, "run it", hint) from error


class BoundSession:
    """A session, with the feeds that make it one particular model."""

    def __init__(self, source: SourceModel, session: CachedSession) -> None:
        self.source, self.session = source, session
        weights = source.feeds | {name: source.weights[slot] for slot, name in session.promoted.items()}
        self.feeds: Feed = {name: weight.numpy() for name, weight in weights.items()}
        self._graph = source.file.lazy.proto.graph
        self._outputs = [info.name for info in self._graph.output]
        self._label = source.label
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
    """Threads may share one. When it is full, the session used least recently goes."""

    def __init__(self, capacity: int, providers: str | Sequence[str] | None, promote_shapes: bool = False) -> None:
        check_range("max_sessions", capacity, 1)
        # onnxruntime folds as it loads.
        self.compiler = Compiler(Options(promote=True, promote_shapes=promote_shapes, fold=False))
        self._capacity = capacity
        self._providers = resolve_providers(providers)
        self._lock = threading.Lock()
        self._deciding = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._deciding, self._lock:
            self.compiles = self.hits = 0
            self.sessions: OrderedDict[tuple[object, ...], CachedSession] = OrderedDict()
            self._files = FileCache(self.compiler, self._capacity)
            self._shortcuts: dict[Hashable, Any] = {}
            # Models that run without promotion teach it nothing.
            structures = self._capacity * _STRUCTURES_PER_SESSION
            self._policies = {promoting: PromotionPolicy(structures) for promoting in (False, True)}

    def decide(self, source: SourceModel, promoting: bool) -> tuple[SourceModel, Decision]:
        """Return the model as it is to be compiled, and what is promoted of that."""
        with self._deciding:
            if not promoting:
                return source, self._policies[False].decide(source.candidate, promote_changes=False)
            [restated], [decision] = decide([source], self._policies[True], self.compiler.options)
            return restated, decision

    def bind(self, model: ModelLike, promoting: bool) -> tuple[BoundSession, bool]:
        """Return the session for a model, and whether it had to be compiled."""
        given, is_kept = self._files.read(model)
        bound: BoundSession | None = self.shortcut((given, promoting))
        if bound is not None and self.count_hit(bound.session):
            return bound, False
        source, decision = self.decide(given, promoting)
        key = source.variant_key(decision.promoted)
        with self._lock:
            reason = reasons.sentence(decision.changes) or "its session was not in the cache"
            session = self.sessions.setdefault(key, CachedSession(key, reason))
            self.sessions.move_to_end(key)
        with session.lock:  # Other programs go on running, and other users of this one wait for it.
            is_new = session.runner is None
            try:
                if is_new:
                    self._compile(source, decision, session)
            finally:
                self._count(session, is_new)
        bound = BoundSession(source, session)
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

    def _compile(self, source: SourceModel, decision: Decision, session: CachedSession) -> None:
        start = time.perf_counter()
        compiled = self.compiler.compile(source, decision.promoted)
        session.promoted = compiled.promoted
        session.runner = Runner(create_session(compiled.lazy, source.label, self._providers))
        session.compile_seconds = time.perf_counter() - start

    def _count(self, session: CachedSession, is_new: bool) -> None:
        with self._lock:
            if session.runner is None:  # It failed to compile.
                self.sessions.pop(session.key, None)
            elif is_new:
                self.compiles += 1
                self._shortcuts.clear()
            else:
                self.hits += 1
            while len(self.sessions) > self._capacity:
                self.sessions.popitem(last=False)
