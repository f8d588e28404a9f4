"""`tracefold verify`: two model files against each other."""

from __future__ import annotations

from tracefold.errors import TracefoldError
from tracefold.options import PathLike
from tracefold.runtime import sandbox
from tracefold.runtime.feeds import conform, required
from tracefold.storage.arrays import read_arrays
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model
from tracefold.verify.models import verify_models
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Requests, refused_size
from tracefold.verify.verdict import FAILED, Verdict


def compare_files(first: PathLike, second: PathLike, feeds: PathLike | None, options: VerifyOptions) -> Verdict:
    sandbox.warm_up()
    original, result = read_model(first), read_model(second)
    result.runnable |= result.misplaced  # A mended copy would hide that the file itself does not load.
    for file in (original, result):
        decode(file.lazy, file.label)  # A broken graph is bad input, not a mismatch.
    ours, theirs = original.lazy.proto.graph, result.lazy.proto.graph
    needed = [info.name for info in required(ours)]
    request = Requests(options).for_model(ours, original.label)
    if problem := refused_size(request, ours, theirs):
        return Verdict(FAILED, problem)
    shared = {info.name for info in ours.input}
    added = [info.name for info in required(theirs) if info.name not in shared]
    if added and feeds is None and set(needed) <= {info.name for info in theirs.input}:
        cause = f"needs the input {added[0]!r}, which {first} does not"
        raise TracefoldError(cause, file=second, hint="Pass its feeds file with --feeds.")
    promoted = {} if feeds is None else conform(read_arrays(feeds), theirs.input, added, feeds)
    return verify_models(original, result, request, promoted, may_narrow=request.names_sizes)
