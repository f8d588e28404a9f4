"""One onnxruntime session for each program, for `TraceCache`, `tracefold run` and lazy tensors."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracefold.compiler.compiler import Compiler
from tracefold.compiler.source import SourceModel
from tracefold.options import Options, check_range
from tracefold.promotion import reasons
from tracefold.promotion.policy import Decision, PromotionPolicy
from tracefold.runtime.feeds import Feed, conform_to
from tracefold.runtime.sandbox import pack, unpack
from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.runtime.worker import Runner
from tracefold.storage.reader import ModelLike

_STRUCTURES_PER_SESSION = 16
_SETTLED_NS = 2 * 10**9  # A file changed more recently than this could change again without its time showing it.


class _FileStamp(NamedTuple):
    changed_ns: int
    inode: int
    size: int


def _stamps(source: SourceModel) -> list[_FileStamp] | None:
    try:
        statuses = [file.stat() for file in source.file.files]
    except OSError:
        return None
    return [_FileStamp(max(each.st_mtime_ns, each.st_ctime_ns), each.st_ino, each.st_size) for each in statuses]


@dataclass(eq=False)
class CachedSession:
    reason: str  # why it had to be compiled
    lock: threading.Lock = field(default_factory=threading.Lock)
    runner: Runner | None = None
    promoted: dict[int, str] = field(default_factory=dict)
    compile_seconds: float = 0.0


@dataclass
class BoundSession:
    """A session, with the feeds that make it one particular model."""

    source: SourceModel
    session: CachedSession
    is_new: bool
    feeds: Feed

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        graph = self.source.file.lazy.proto.graph
        results = self.run_packed(self.packed(conform_to(graph, given, self.source.label)))
        return [unpack(results[info.name]) for info in graph.output]

    def packed(self, feed: Feed) -> Feed:
        """Return all that the session takes, from inputs that are conformed already."""
        return {name: pack(value) for name, value in (self.feeds | feed).items()}

    def run_packed(self, packed: Feed) -> Feed:
        assert self.session.runner is not None
        has_inputs = len(packed) > len(self.feeds)
        with translated(self.source.label, "run it", "Check the inputs." if has_inputs else ""):
            return self.session.runner.run(packed)


class SessionCache:
    """Threads may share one. When it is full, the session used least recently goes."""

    def __init__(self, capacity: int, providers: str | Sequence[str] | None) -> None:
        check_range("max_sessions", capacity, 1)
        self.compiler = Compiler(Options(promote=True, fold=False))  # onnxruntime folds as it loads.
        self._capacity = capacity
        self._providers = resolve_providers(providers)
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.compiles = self.hits = 0
            self.sessions: OrderedDict[tuple[object, ...], CachedSession] = OrderedDict()
            self._files: OrderedDict[str, tuple[SourceModel, list[_FileStamp]]] = OrderedDict()
            # Models that run without promotion teach it nothing.
            structures = self._capacity * _STRUCTURES_PER_SESSION
            self._policies = {promoting: PromotionPolicy(structures) for promoting in (False, True)}

    def decide(self, source: SourceModel, promoting: bool) -> Decision:
        with self._lock:
            return self._policies[promoting].decide(source.candidate, promoting)

    def bind(self, model: ModelLike, promoting: bool) -> BoundSession:
        """Return the session for a model, compiling one if there is none."""
        source = self._read(model)
        decision = self.decide(source, promoting)
        key = source.variant_key(decision.promoted)
        with self._lock:
            reason = reasons.sentence(decision.changes) or "its session was not in the cache"
            session = self.sessions.setdefault(key, CachedSession(reason))
            self.sessions.move_to_end(key)
        with session.lock:  # Other programs go on running, and other users of this one wait for it.
            is_new = session.runner is None
            try:
                if is_new:
                    self._compile(source, decision, session)
            finally:
                self._count(key, session, is_new)
        feeds = {name: source.weights[slot].numpy() for slot, name in session.promoted.items()}
        return BoundSession(source, session, is_new, feeds)

    def _read(self, model: ModelLike) -> SourceModel:
        """Read a model, unless it is a file that has not changed since it was last read."""
        if not isinstance(model, str | os.PathLike):
            return self.compiler.read(model)
        path, start = os.path.abspath(model), time.time_ns()
        with self._lock:
            known = self._files.get(path)
        if known is not None and _stamps(known[0]) == known[1]:
            return known[0]
        source = self.compiler.read(model)
        source.drop_graph()
        stamps = _stamps(source)
        if stamps and max(stamp.changed_ns for stamp in stamps) < start - _SETTLED_NS:
            with self._lock:
                self._files[path] = (source, stamps)
                if len(self._files) > self._capacity:
                    self._files.popitem(last=False)
        return source

    def _compile(self, source: SourceModel, decision: Decision, session: CachedSession) -> None:
        start = time.perf_counter()
        compiled = self.compiler.compile(source, decision.promoted)
        session.promoted = compiled.promoted
        session.runner = Runner(create_session(compiled.lazy, source.label, self._providers))
        session.compile_seconds = time.perf_counter() - start

    def _count(self, key: tuple[object, ...], session: CachedSession, is_new: bool) -> None:
        with self._lock:
            if session.runner is None:  # It failed to compile.
                self.sessions.pop(key, None)
            elif is_new:
                self.compiles += 1
            else:
                self.hits += 1
            while len(self.sessions) > self._capacity:
                self.sessions.popitem(last=False)
