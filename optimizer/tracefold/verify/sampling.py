"""Runs a model on generated inputs, to find out what inference cannot."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Session, Setup, opened
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile
from tracefold.verify.harness import Harness
from tracefold.verify.probes.axes import InputAxis
from tracefold.verify.probes.ladder import generate
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.verdict import Run

_TRACED_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 16, 32, 64)


def first_run(session: Session, feeds: Iterable[Feed]) -> Run | None:
    """Return the first of some feeds that a model takes, with its outputs."""
    for feed in feeds:
        with suppress(RunError):
            return feed, session.run(feed)
    return None


def resized(feed: Feed, axes: Iterable[InputAxis], size: int) -> Feed:
    """Return a feed whose rows along some axes are cut or repeated to a size."""
    return feed | {name: feed[name].take(np.arange(size), axis, mode="wrap") for name, axis in axes}


def measure_ranks(lazy: LazyProto, names: Collection[str]) -> dict[str, int]:
    """Return the ranks that some values of the main graph have in one run, or nothing if the model does not run."""
    model = decode(lazy)
    values = [value for node in model.graph for value in node.outputs if value.name in names]
    harness = Harness(model, values)
    run = None
    with suppress(RunError, CannotGuessError), harness.opened(Setup()) as session:
        run = first_run(session, generate(lazy))
    return {value.name: run[1][harness.names[value]].ndim for value in values} if run else {}


def only_size_taken(file: ModelFile, axes: Sequence[InputAxis]) -> int | None:
    """Return the one size at which a model runs along some dynamic axes, or None if it takes several or none."""
    with suppress(RunError, CannotGuessError), opened(file) as session:
        for size in _TRACED_SIZES:
            if run := first_run(session, generate(file.lazy, fixed=dict.fromkeys(axes, size))):
                others = (resized(run[0], axes, other) for other in (size + 1, 2 * size))
                return None if first_run(session, others) else size
    return None
