"""`TraceCache`: promotion inside a process, with one onnxruntime session for each program."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracefold.graph.numbering import Numbering
from tracefold.graph.query import name_of
from tracefold.options import check_range
from tracefold.passes.promote import promote
from tracefold.programs import reasons
from tracefold.programs.memory import Memory, variant
from tracefold.programs.outline import Outline
from tracefold.programs.signature import Signature
from tracefold.runtime.inputs import conform_to
from tracefold.runtime.sandbox import pack, unpack
from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.runtime.worker import Runner
from tracefold.storage.arrays import ArraysLike, read_arrays
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelLike, Stored, read_model
from tracefold.storage.weights import Weight

_STRUCTURES_PER_SESSION = 16
_SETTLED_NS = 2 * 10**9  # A file changed more recently than this could change again without its time showing it.


@dataclass
class Seen:
    """What is needed of a model to find its program and its feeds."""

    stored: Stored
    outline: Outline
    weights: list[Weight]

    @staticmethod
    def read(model: ModelLike) -> Seen:
        stored = read_model(model)
        signature = Signature(decode(stored.skeleton, stored.label))
        return Seen(stored, signature.outline(Numbering(signature.model)), signature.weights)

    def stamp(self) -> list[tuple[int, int, int]] | None:
        try:
            statuses = [file.stat() for file in self.stored.files]
        except OSError:
            return None
        return [(max(status.st_mtime_ns, status.st_ctime_ns), status.st_ino, status.st_size) for status in statuses]


@dataclass(eq=False)
class Compiled:
    reason: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    session: Runner | None = None
    inputs: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass
class Bound:
    """A session, with the feeds that make it one particular model."""

    seen: Seen
    compiled: Compiled
    is_new: bool
    feeds: dict[str, Any]

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        graph = self.seen.stored.skeleton.proto.graph
        results = self.run_packed(self.packed(conform_to(graph, given, self.seen.stored.label)))
        return [unpack(results[info.name]) for info in graph.output]

    def packed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return all that the session takes, from inputs that are conformed already."""
        return {name: pack(value) for name, value in {**self.feeds, **feed}.items()}

    def run_packed(self, packed: dict[str, Any]) -> dict[str, Any]:
        assert self.compiled.session is not None
        has_inputs = len(packed) > len(self.feeds)
        with translated(self.seen.stored.label, "run it", "Check the inputs." if has_inputs else ""):
            return self.compiled.session.run(packed)


class Programs:
    """The machinery behind `TraceCache`, which `tracefold run` and lazy tensors use too."""

    def __init__(self, capacity: int, providers: str | Sequence[str] | None) -> None:
        check_range("max_sessions", capacity, 1)
        self._capacity = capacity
        self._providers = resolve_providers(providers)
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.compiles = self.hits = 0
            self.sessions: OrderedDict[tuple[object, ...], Compiled] = OrderedDict()
            self._files: OrderedDict[str, tuple[Seen, object]] = OrderedDict()
            # Models that run without promotion teach it nothing.
            self._memories = {on: Memory(self._capacity * _STRUCTURES_PER_SESSION) for on in (False, True)}

    def _see(self, model: ModelLike) -> Seen:
        """Read a model, unless it is a file that has not changed since it was last read."""
        if not isinstance(model, str | os.PathLike):
            return Seen.read(model)
        path, start = os.path.abspath(model), time.time_ns()
        with self._lock:
            known = self._files.get(path)
        if known is not None and known[0].stamp() == known[1]:
            return known[0]
        seen = Seen.read(model)
        stamp = seen.stamp()
        if stamp and max(stamp)[0] < start - _SETTLED_NS:
            with self._lock:
                self._files[path] = (seen, stamp)
                if len(self._files) > self._capacity:
                    self._files.popitem(last=False)
        return seen

    def decide(self, seen: Seen, promoting: bool) -> tuple[dict[int, str], list[str]]:
        with self._lock:
            record, changes = self._memories[promoting].observe(seen.outline, promoting)
            return dict(record.promoted), changes

    def bind(self, model: ModelLike, promoting: bool) -> Bound:
        seen = self._see(model)
        promoted, changes = self.decide(seen, promoting)
        key = variant(seen.outline, promoted)
        with self._lock:
            reason = reasons.sentence(changes) or "its session was not in the cache"
            compiled = self.sessions.setdefault(key, Compiled(reason))
            self.sessions.move_to_end(key)
        with compiled.lock:  # Other programs go on running, and other users of this one wait for it.
            is_new = compiled.session is None
            try:
                if is_new:
                    self._compile(seen, promoted, compiled)
            finally:
                with self._lock:
                    if compiled.session is None:
                        self.sessions.pop(key, None)
                    else:
                        self.compiles += is_new
                        self.hits += not is_new
                    while len(self.sessions) > self._capacity:
                        self.sessions.popitem(last=False)
        return Bound(
            seen, compiled, is_new, {name: seen.weights[slot].numpy() for slot, name in compiled.inputs.items()}
        )

    def _compile(self, seen: Seen, promoted: dict[int, str], compiled: Compiled) -> None:
        start = time.perf_counter()
        model = decode(seen.stored.skeleton, seen.stored.label)
        compiled.inputs = {slot: name_of(value) for slot, value in promote(Signature(model), promoted).items()}
        compiled.session = Runner(create_session(encode(model), seen.stored.label, self._providers))
        compiled.seconds = time.perf_counter() - start


class TraceCache:
    """Runs models in onnxruntime, and makes inputs of the constants that it sees change. Threads may share one.

    At most `max_sessions` sessions are kept; the one used least recently goes first.
    """

    def __init__(self, max_sessions: int = 32, *, promote: bool = True, providers: str | Sequence[str] | None = None):
        self._promote = promote
        self._programs = Programs(max_sessions, providers)

    def run(self, model: ModelLike, inputs: ArraysLike | None = None) -> list[Any]:
        """Return the outputs of a path, a `ModelProto` or an onnx-ir model, in the model's order."""
        if inputs is None:
            inputs = {}
        elif not isinstance(inputs, Mapping):
            inputs = read_arrays(inputs)
        return self._programs.bind(model, self._promote).run(inputs)

    @property
    def compiles(self) -> int:
        """How many sessions were created."""
        return self._programs.compiles

    @property
    def hits(self) -> int:
        """How many runs found their session."""
        return self._programs.hits

    @property
    def sessions(self) -> int:
        """How many sessions are held now."""
        return len(self._programs.sessions)

    def clear(self) -> None:
        """Drop the sessions, forget what was seen, and set the counts to zero."""
        self._programs.clear()
