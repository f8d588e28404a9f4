"""`tracefold verify`: two model files against each other."""

from __future__ import annotations

from tracefold.errors import TracefoldError
from tracefold.options import PathLike
from tracefold.runtime import sandbox
from tracefold.runtime.feeds import conform, conform_to, required
from tracefold.storage.arrays import read_arrays
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model
from tracefold.verify.comparison import Tolerance
from tracefold.verify.models import verify_models
from tracefold.verify.verdict import Verdict


def compare_files(
    first: PathLike, second: PathLike, given: PathLike | None, feeds: PathLike | None, tolerance: Tolerance
) -> Verdict:
    sandbox.warm_up()
    original, result = read_model(first), read_model(second)
    result.runnable |= result.misplaced  # A mended copy would hide that the file itself does not load.
    for stored in (original, result):
        decode(stored.lazy, stored.label)  # A broken graph is bad input, not a mismatch.
    ours, theirs = original.lazy.proto.graph, result.lazy.proto.graph
    needed = [info.name for info in required(ours)]
    feed = None if given is None else conform_to(ours, read_arrays(given), given)
    added = [info.name for info in required(theirs) if info.name not in needed]
    if added and feeds is None and set(needed) <= {info.name for info in theirs.input}:
        cause = f"needs the input {added[0]!r}, which {first} does not"
        raise TracefoldError(cause, file=second, hint="Pass its .feeds.npz file with --feeds.")
    promoted = {} if feeds is None else conform(read_arrays(feeds), theirs.input, added, feeds)
    return verify_models(original, result, tolerance, feed, promoted)
