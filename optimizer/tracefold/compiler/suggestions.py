"""Names the flags that would have served the models of a call better."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracefold.compiler.compiled import Build
from tracefold.errors import counted
from tracefold.limits import KIB
from tracefold.options import Options
from tracefold.promotion.base.low_rank import BaseMatrix, can_be_factored
from tracefold.storage.annotations import annotation_bytes
from tracefold.weights.weight import Weight

_MOST_MATRICES_TRIED, _NODES_SAMPLED = 3, 200


def suggestions(builds: Sequence[Build], options: Options) -> list[str]:
    found = [text for build in builds for text in build.compiled.suggestions]
    if options.base is None and not options.train and (name := _low_rank_difference(builds)):
        found.append(
            f"--base BASE.onnx would keep the weights baked in and feed far less: `{name}` varies by a low rank"
        )
    if not options.bake_defaults and options.feeds_format != "adapter" and (count := _weights_as_inputs(builds[0])):
        found.append(
            f"{counted(count, 'weight')} listed as inputs could not be folded; --bake-defaults makes constants"
        )
    if size := _many_annotation_bytes(builds[0]):
        found.append(f"--strip-metadata would save {size:,} bytes of notes on nodes and values")
    if not options.promote_shapes and not options.train and (count := _compiles_for_sizes(builds)):
        found.append(f"--promote-shapes would save {counted(count, 'compile')}")
    return list(dict.fromkeys(found))


def _weights_as_inputs(build: Build) -> int:
    """Before IR version 4 all were listed, and counted as constants. A scalar with a default is rather a setting."""
    proto = build.compiled.lazy.proto
    weights = {tensor.name for tensor in proto.graph.initializer if math.prod(tensor.dims) > 1}
    return 0 if proto.ir_version < 4 else sum(info.name in weights for info in proto.graph.input)


def _many_annotation_bytes(build: Build) -> int:
    """Exporters that annotate do so for most nodes, so the first few tell whether counting is worth its time."""
    proto = build.compiled.lazy.proto
    if not any(node.doc_string or node.metadata_props for node in proto.graph.node[:_NODES_SAMPLED]):
        return 0
    size = annotation_bytes(proto)
    return size if size >= min(max(build.size // 10, KIB), 100 * KIB) else 0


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
