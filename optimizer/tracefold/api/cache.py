"""`TraceCache`: promotion inside a process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tracefold.backends import BackendName
from tracefold.cache.bound import BoundSession, Origin
from tracefold.cache.sessions import SessionCache
from tracefold.options import ArraysLike, PathLike, check
from tracefold.passes.backend import BackendOptions
from tracefold.storage.arrays import read_arrays
from tracefold.storage.reader import ModelLike


class LoadedModel:
    """A model with its session. It stays as it was loaded, whatever happens to its file or to the cache."""

    def __init__(self, bound: BoundSession) -> None:
        self._bound = bound

    def run(self, inputs: ArraysLike | None = None) -> list[Any]:
        """Return the outputs, in the model's order."""
        if inputs is None:
            inputs = {}
        elif not isinstance(inputs, Mapping):
            inputs = read_arrays(inputs)
        return self._bound.run(inputs)


class TraceCache:
    """Runs models on a backend, and makes inputs of the constants that it sees change. Threads may share one.

    At most `max_sessions` sessions are kept; the one used least recently goes first. With `promote_shapes`, input axes
    that it sees change become dynamic. `backend` and the keywords after it are the flags of `tracefold run`.
    `cache=False` keeps nothing on disk, whatever $TRACEFOLD_CACHE says.
    """

    def __init__(
        self,
        max_sessions: int = 32,
        *,
        promote: bool = True,
        promote_shapes: bool = False,
        providers: str | Sequence[str] | None = None,
        backend: BackendName = "onnxruntime",
        cache: PathLike | Literal[False] | None = None,
        cache_size: int | str = BackendOptions().cache_size,
        base: PathLike | None = None,
        fold_feeds: bool = False,
        max_compiles: int | None = None,
    ):
        check(promote or not promote_shapes, "promote_shapes contradicts promote=False")
        self._cache = SessionCache(
            max_sessions,
            promote,
            providers,
            promote_shapes=promote_shapes,
            backend=backend,
            cache=cache,
            cache_size=cache_size,
            base=base,
            fold_feeds=fold_feeds,
            max_compiles=max_compiles,
        )

    def load(self, model: ModelLike) -> LoadedModel:
        """Find or compile the session of a path, a `ModelProto` or an onnx-ir model, for many runs."""
        bound, _ = self._cache.bind(model, self._cache.promotes)
        return LoadedModel(bound)

    def run(self, model: ModelLike, inputs: ArraysLike | None = None) -> list[Any]:
        """Return the outputs of a path, a `ModelProto` or an onnx-ir model, in the model's order."""
        return self.load(model).run(inputs)

    @property
    def compiles(self) -> int:
        """How many programs were compiled."""
        return self._cache.counts[Origin.COMPILED]

    @property
    def cache_hits(self) -> int:
        """How many programs were loaded from the cache folder."""
        return self._cache.counts[Origin.FOLDER]

    @property
    def hits(self) -> int:
        """How many calls of `run` or `load` found their session in memory."""
        return self._cache.counts[Origin.MEMORY]

    @property
    def sessions(self) -> int:
        """How many sessions are held now."""
        return len(self._cache.sessions)

    def clear(self) -> None:
        """Drop the sessions, forget what was seen, and set the counts to zero. The cache folder stays as it is."""
        self._cache.clear()


def session_cache_of(cache: TraceCache) -> SessionCache:
    """For lazy tensors, which choose promotion run by run and show what was promoted. It is not public API."""
    return cache._cache
