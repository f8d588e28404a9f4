"""One call of `verify`: two model files against each other."""

from __future__ import annotations

from tracefold.delivery import PathLike
from tracefold.errors import TracefoldError
from tracefold.runtime import inputs, sandbox
from tracefold.runtime.compare import Tolerance
from tracefold.runtime.verify import Verdict, verify
from tracefold.storage.arrays import read_arrays
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model


def compare_files(
    first: PathLike, second: PathLike, given: PathLike | None, feeds: PathLike | None, tolerance: Tolerance
) -> Verdict:
    sandbox.warm_up()
    original, result = read_model(first), read_model(second)
    result.runnable |= result.misplaced  # A mended copy would hide that the file itself does not load.
    for stored in (original, result):
        decode(stored.skeleton, stored.label)  # A broken graph is bad input, not a mismatch.
    ours, theirs = original.skeleton.proto.graph, result.skeleton.proto.graph
    needed = [info.name for info in inputs.required(ours)]
    feed = None if given is None else inputs.conform_to(ours, read_arrays(given), given)
    added = [info.name for info in inputs.required(theirs) if info.name not in needed]
    if added and feeds is None and set(needed) <= {info.name for info in theirs.input}:
        cause = f"needs the input {added[0]!r}, which {first} does not"
        raise TracefoldError(cause, file=second, hint="Pass its .feeds.npz file with --feeds.")
    promoted = {} if feeds is None else inputs.conform(read_arrays(feeds), theirs.input, added, feeds)
    return verify(original, result, tolerance, feed, promoted)
