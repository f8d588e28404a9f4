"""Compares two model files, for `tracefold verify`."""

from __future__ import annotations

from dataclasses import replace

from tracefold.errors import TracefoldError
from tracefold.ir.attributes import attr
from tracefold.ir.model import all_nodes, all_values
from tracefold.options import PathLike
from tracefold.runtime import sandbox
from tracefold.runtime.feeds import conform, required
from tracefold.storage.arrays import read_arrays
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile, read_model
from tracefold.verify.models import verify_models
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Requests, refused_size
from tracefold.verify.verdict import FAILED, Verdict
from tracefold.weights.datatypes import DataType


def compare_files(first: PathLike, second: PathLike, feeds: PathLike | None, options: VerifyOptions) -> Verdict:
    """Return the verdict on whether the second model, given its feeds, computes what the first does."""
    sandbox.warm_up()
    original, result = read_model(first), read_model(second)
    result.runnable |= result.misplaced  # A mended copy would hide that the file itself does not load.
    before, after = map(_float16_numbers, (original, result))  # A broken graph is bad input, not a mismatch.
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
    in_float16 = after > 2 * before  # Two forms of one float16 model must agree as closely as any others.
    request = replace(request, tolerance=replace(request.tolerance, in_float16=in_float16))
    verdict = verify_models(original, result, request, promoted, may_narrow=request.names_sizes)
    if in_float16:
        advice = (
            ", so judge it on real data with --inputs, or allow more with --rtol" if verdict.status == FAILED else ""
        )
        return replace(verdict, detail=f"{verdict.detail}; {second} computes in float16{advice}")
    return verdict


def _float16_numbers(file: ModelFile) -> int:
    """Count the numbers that a model stores in float16, and the Casts to it that something computes with."""
    model = decode(file.lazy, file.label)
    weights = [value.weight for root in model.roots() for value in all_values(root) if value.weight]
    casts = [node for root in model.roots() for node in all_nodes(root) if attr(node, "to") == DataType.FLOAT16]
    used = [node for node in casts if any(reader.op_type != "Cast" for reader in node.successors())]
    return len(used) + sum(weight.size for weight in weights if weight.dtype == DataType.FLOAT16)
