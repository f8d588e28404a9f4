"""One compiled session for each program."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from tracefold.backends import Backend, Executable, backend_class
from tracefold.backends.onnxruntime import OnnxRuntime
from tracefold.cache.bound import BoundSession, CachedSession, Origin
from tracefold.cache.files import FileCache
from tracefold.cache.folder import CacheFolder
from tracefold.compiler.compiled import Compiled
from tracefold.compiler.compiler import Compiler
from tracefold.errors import CheckError, counted
from tracefold.events import Reason, events_of
from tracefold.fingerprint import reasons
from tracefold.history.database import StoredHistory
from tracefold.history.memory import History
from tracefold.options import check, check_range, parse_size
from tracefold.options.values import expand_home
from tracefold.passes.backend import BackendOptions
from tracefold.pipeline import options_for, pipeline_of
from tracefold.program.variant import Variant
from tracefold.storage.contents import describe
from tracefold.storage.reader import ModelFile, ModelLike
from tracefold.variants import PromotionOptions

_STRUCTURES_PER_SESSION = 16
_PROMOTED = "promoted.json"


class SessionCache:
    """Finds or compiles each model's session. Threads may share one. When it is full, the least recently used goes."""

    def __init__(self, capacity: int, promotes: bool, providers: str | Sequence[str] | None, **given: Any) -> None:
        """`given` are the declared options of `run`. `cache=False` keeps even $TRACEFOLD_CACHE from being used."""
        check_range("max_sessions", capacity, 1)
        options = options_for("run", given, promote=promotes)
        chosen, self.promotion = options[BackendOptions], options[PromotionOptions]
        self.promotes, self.backend_name = promotes, chosen.backend or "onnxruntime"
        is_default = self.backend_name == "onnxruntime"
        check(is_default or not providers, f"execution providers are onnxruntime's, not {self.backend_name}'s")
        self._backend: Backend = OnnxRuntime(providers) if is_default else backend_class(self.backend_name)()
        folds = self.promotion.fold_feeds or not self._backend.folds_constants
        fixed = {"backend": chosen.backend, "fold": folds, "verify": False, "strip_metadata": True}
        self.compilers = {  # by whether they promote
            True: Compiler(pipeline_of(options.fixing(**fixed))),
            False: Compiler(pipeline_of(options_for("run", {}, promote=False, **fixed))),
        }
        path = expand_home(os.environ.get("TRACEFOLD_CACHE", "")) if chosen.cache is None else chosen.cache
        self._folder = CacheFolder(path, parse_size(chosen.cache_size)) if path else None
        self._capacity = capacity
        self._lock = threading.Lock()
        self._deciding = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._deciding, self._lock:
            self.counts = dict.fromkeys(Origin, 0)
            self.sessions: OrderedDict[tuple[object, ...], CachedSession] = OrderedDict()
            self._files = FileCache(self.compilers[True], self._capacity)
            self._shortcuts: dict[Hashable, Any] = {}
            # Models that run without promotion teach it nothing.
            structures = self._capacity * _STRUCTURES_PER_SESSION
            self._histories = {promoting: History(structures) for promoting in (False, True)}

    def decide(self, variants: Sequence[Variant], promoting: bool) -> tuple[Sequence[Variant], History]:
        """Return models as they are to be compiled, and the history that has seen them."""

        def merge(history: History) -> tuple[Sequence[Variant], History]:
            return self.compilers[promoting].merge(variants, history), history

        with self._deciding:
            return self._folder.with_history(merge) if self._folder and promoting else merge(self._histories[promoting])

    def bind(self, model: ModelLike, promoting: bool) -> tuple[BoundSession, Origin]:
        """Return the session for a model, and where that came from."""
        given, is_kept = self._files.read(model)
        bound: BoundSession | None = self.shortcut((given, promoting))
        if bound is not None and self.count_hit(bound.session):
            return bound, Origin.MEMORY
        [(bound, origin)] = self.bind_all([given], promoting)
        if is_kept:
            self.keep_shortcut((given, promoting), bound)
        return bound, origin

    def bind_all(self, variants: Sequence[Variant], promoting: bool) -> Iterator[tuple[BoundSession, Origin]]:
        """Decide for several models together, and yield their sessions. The folder learns only if all compile."""
        merged, history = self.decide(variants, promoting)
        is_news = False
        for variant in merged:
            bound, origin = self._bind(variant, promoting)
            is_news |= origin is not Origin.MEMORY
            yield bound, origin
        if is_news and self._folder and isinstance(history, StoredHistory):
            self._folder.learn(history)

    def _bind(self, variant: Variant, promoting: bool) -> tuple[BoundSession, Origin]:
        compiler, origin = self.compilers[promoting], Origin.MEMORY
        program = cache(lambda: compiler.finish(compiler.optimize([variant])))
        folds_feeds = promoting and self.promotion.fold_feeds  # Only then is a model optimized that needs no compile.
        key = (program().digest(),) if folds_feeds else variant.key(variant.promoted)
        with self._lock:
            reason = reasons.sentence(events_of(Reason, variant.snapshot.records)) or "its session was not in the cache"
            session = self.sessions.setdefault(key, CachedSession(key, reason))
            self.sessions.move_to_end(key)
        with session.lock:  # Other programs go on running, and other users of this one wait for it.
            try:
                if session.executable is None:
                    origin = self._fill(session, program, variant.label)
            finally:
                self._count(session, origin)
        feeds = program().snapshot.values() if folds_feeds else variant.snapshot.values()
        feeds |= {name: variant.weights[slot] for slot, name in session.promoted.items()}
        return BoundSession(variant, session, feeds), origin

    def shortcut(self, key: Hashable) -> Any:
        return self._shortcuts.get(key)

    def keep_shortcut(self, key: Hashable, shortcut: object) -> None:
        """Keep a way to a session that needs no decision. It lasts until the next session, which may change that."""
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
            self.counts[Origin.MEMORY] += 1
            return True

    def _fill(self, session: CachedSession, program: Callable[[], Compiled], label: str) -> Origin:
        """Give a session its executable, from the folder if that has it."""
        start, origin = time.perf_counter(), Origin.FOLDER

        def model_to_compile() -> ModelFile:
            nonlocal origin
            self._check_limit(label, session.reason)
            origin, snapshot = Origin.COMPILED, program().snapshot
            if not self.promotion.fold_feeds:
                session.promoted = {
                    each.slot: name for name, each in snapshot.bindings.items() if each.slot is not None
                }
            return snapshot.file

        def save(folder: Path) -> None:
            self._backend.save(_anonymous(model_to_compile()), folder)
            (folder / _PROMOTED).write_text(json.dumps(list(session.promoted.items())), encoding="ascii")

        def load(folder: Path) -> Executable:
            session.promoted = dict(json.loads((folder / _PROMOTED).read_bytes()))
            return self._backend.load(folder)

        if self._folder and (backend := self._backend.key()):
            session.executable = self._folder.fetch([backend, self.promotion.fold_feeds, session.key], save, load)
        else:
            session.executable = self._backend.compile(model_to_compile())
        session.compile_seconds = time.perf_counter() - start
        return origin

    def _check_limit(self, label: str, reason: str) -> None:
        most, needed = self.promotion.max_compiles, self.counts[Origin.COMPILED] + 1
        if most is not None and needed > most:
            raise CheckError(
                f"{counted(needed, 'compile')} or more, and --max-compiles is {most}:\n  {label}: {reason}"
            )

    def _count(self, session: CachedSession, origin: Origin) -> None:
        with self._lock:
            if session.executable is None:  # It failed to compile.
                self.sessions.pop(session.key, None)
                return
            self.counts[origin] += 1
            if origin is not Origin.MEMORY:
                self._shortcuts.clear()
            while len(self.sessions) > self._capacity:
                self.sessions.popitem(last=False)


def _anonymous(model: ModelFile) -> ModelFile:
    """Return a model without what it says of itself, as other variants will share its saved program."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.lazy.proto)
    describe(proto, [onnx.ModelProto()])
    describe(proto.graph, [onnx.GraphProto(name="main")])
    return ModelFile(replace(model.lazy, proto=proto), model.label)
