"""A compiled session, and that session with one model's feeds."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from tracefold.backends import Executable
from tracefold.errors import TracefoldError
from tracefold.program.variant import Variant
from tracefold.runtime.feeds import Feed, conform_to
from tracefold.weights.weight import Weight


class Origin(Enum):
    """Where a model's session came from."""

    COMPILED = "compiled"
    FOLDER = "loaded from the cache"
    MEMORY = "reused a session"


@dataclass(eq=False)
class CachedSession:
    """A program's entry in the cache. It has no executable until it is compiled or loaded."""

    key: tuple[object, ...]
    reason: str  # why it would have to be compiled
    lock: threading.Lock = field(default_factory=threading.Lock)
    executable: Executable | None = None
    promoted: dict[int, str] = field(default_factory=dict)  # slot -> input name, of constants that are fed as they are
    compile_seconds: float = 0.0

    def upload(self, feed: Feed, label: str) -> Feed:
        assert self.executable is not None
        try:
            return {name: self.executable.upload(name, value) for name, value in feed.items()}
        except TracefoldError as error:
            error.file = label
            raise

    def run(self, inputs: Feed, label: str, hint: str = "") -> Feed:
        assert self.executable is not None
        try:
            return self.executable.run(inputs)
        except TracefoldError as error:
            error.file, error.hint = label, hint
            raise


class BoundSession:
    """A session, with the feeds that make it one particular model. They are uploaded once."""

    def __init__(self, variant: Variant, session: CachedSession, feeds: Mapping[str, Weight]) -> None:
        self.variant, self.session, self._label = variant, session, variant.label
        self.feeds = session.upload({name: weight.numpy() for name, weight in feeds.items()}, self._label)
        self._graph = variant.source.lazy.proto.graph
        self._outputs = [info.name for info in self._graph.output]
        self._fitting: list[object] | None = None  # the layout of the latest inputs that needed no conversion

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        layout = [
            (name, value.dtype, value.shape) if type(value) is np.ndarray else None for name, value in given.items()
        ]
        if layout == self._fitting:
            inputs = {**self.feeds, **given}
        else:
            feed = conform_to(self._graph, given, self._label)
            inputs = self.with_feeds(feed)
            if None not in layout and all(_is_passed_as_it_is(feed.get(name), given[name]) for name in given):
                self._fitting = list(layout)
        results = self.run_unchecked(inputs)
        return [results[name] for name in self._outputs]

    def with_feeds(self, feed: Feed) -> Feed:
        """Return all that the session takes, from inputs that are conformed already."""
        return self.feeds | self.session.upload(feed, self._label)

    def run_unchecked(self, inputs: Feed) -> Feed:
        has_inputs = len(inputs) > len(self.feeds)
        return self.session.run(inputs, self._label, "Check the inputs." if has_inputs else "")


def _is_passed_as_it_is(passed: object, given: np.ndarray[Any, Any]) -> bool:
    return passed is given and given.dtype.kind in "biuf" and given.dtype.isbuiltin == 1
