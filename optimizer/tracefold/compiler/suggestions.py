"""Names the flags that would have served the models of a call better."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.compiler.compiled import Build
from tracefold.errors import counted
from tracefold.options import Options
from tracefold.promotion.base.low_rank import BaseMatrix, can_be_factored
from tracefold.weights.weight import Weight

_MOST_MATRICES_TRIED = 3


def suggestions(builds: Sequence[Build], options: Options) -> list[str]:
    found = [text for build in builds for text in build.compiled.suggestions]
    if options.base is None and not options.train and (name := _low_rank_difference(builds)):
        found.append(
            f"--base BASE.onnx would keep the weights baked in and feed far less: `{name}` varies by a low rank"
        )
    if not options.promote_shapes and not options.train and (count := _compiles_for_sizes(builds)):
        found.append(f"--promote-shapes would save {counted(count, 'compile')}")
    return list(dict.fromkeys(found))


def _compiles_for_sizes(builds: Sequence[Build]) -> int:
    """Count the structures that differ from an earlier one in the sizes of their inputs, and not in their ops."""
    sizes_by_graph: dict[object, set[object]] = {}
    for outline in (build.source.outline for build in builds if build.source.candidate):
        inputs = [text for side, _, text in outline.interface if side == "input"]
        ranks = tuple((text.partition("[")[0], text.count(",")) for text in inputs)
        ops = tuple((node.op, *node.attributes.items()) for node in outline.nodes)
        sizes_by_graph.setdefault((outline.family, ranks, ops), set()).add(tuple(inputs))
    return sum(len(sizes) - 1 for sizes in sizes_by_graph.values())


def _low_rank_difference(builds: Sequence[Build]) -> str | None:
    """Return a fed matrix in which the first and the last model of a program differ by a low rank."""
    last = builds[-1]
    first = next(build for build in builds if build.compiled.digest() == last.compiled.digest())
    ours, theirs = (build.compiled.feeds_of(build.source) for build in (first, last))
    matrices = [name for name, weight in ours.items() if _are_different_matrices(weight, theirs[name])]
    matrices.sort(key=lambda name: -ours[name].size)
    for name in matrices[:_MOST_MATRICES_TRIED]:
        if BaseMatrix(ours[name].numpy()).factors_of(theirs[name].numpy()):
            return name
    return None


def _are_different_matrices(first: Weight, second: Weight) -> bool:
    is_comparable = first.dims == second.dims and can_be_factored(first.dtype.numpy(), first.dims)
    return is_comparable and first.digest() != second.digest()
