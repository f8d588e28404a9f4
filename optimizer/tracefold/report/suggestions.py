"""Names the options that would have served the models of a call better."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tracefold.compiler.compiled import Build
from tracefold.errors import counted
from tracefold.events import Suggestion
from tracefold.limits import KIB
from tracefold.options.chosen import Options
from tracefold.options.training import StepOptions
from tracefold.shapes.fallback import read_type
from tracefold.storage.annotations import annotation_bytes
from tracefold.variants.base.low_rank import BaseMatrix, can_be_factored
from tracefold.weights.weight import Weight

_MOST_MATRICES_TRIED, _NODES_SAMPLED = 3, 200


class UseBase(Suggestion):
    matrix: str
    option = "base"
    template = "--base BASE.onnx would keep the weights baked in and feed far less: `{matrix}` varies by a low rank"


class BakeDefaults(Suggestion):
    weights: int
    option = "bake_defaults"

    def __str__(self) -> str:
        weights = counted(self.weights, "weight")
        return f"{weights} listed as inputs could not be folded; --bake-defaults makes constants"


class StripMetadata(Suggestion):
    size: int
    option = "strip_metadata"
    template = "--strip-metadata would save {size:,} bytes of notes on nodes and values"


class PromoteShapes(Suggestion):
    compiles: int
    option = "promote_shapes"

    def __str__(self) -> str:
        return f"--promote-shapes would save {counted(self.compiles, 'compile')}"


def suggestions(builds: Sequence[Build], options: Options) -> list[Suggestion]:
    """Return the suggestions whose options could be added to the call as it is."""
    found = {str(each): each for each in _candidates(builds, options)}
    return [each for each in found.values() if options.would_take(each.option)]


def _candidates(builds: Sequence[Build], options: Options) -> Iterator[Suggestion]:
    for build in builds:
        yield from build.events(Suggestion)
    if options.would_take("base") and not options[StepOptions].train and (name := _low_rank_difference(builds)):
        yield UseBase(name)
    if count := _weights_as_inputs(builds[0]):
        yield BakeDefaults(count)
    if size := _many_annotation_bytes(builds[0]):
        yield StripMetadata(size)
    if len(builds) > 1 and (count := _compiles_for_sizes(builds)):
        yield PromoteShapes(count)


def _weights_as_inputs(build: Build) -> int:
    """Count the weights that are listed as inputs. Before IR version 4 all were, and a scalar is rather a setting."""
    proto, fed = build.compiled.snapshot.file.lazy.proto, build.compiled.snapshot.bindings
    if proto.ir_version < 4:
        return 0
    weights = {tensor.name for tensor in proto.graph.initializer if math.prod(tensor.dims) > 1}
    return sum(info.name in weights and info.name not in fed for info in proto.graph.input)


def _many_annotation_bytes(build: Build) -> int:
    """Return the size of the notes, if it matters. Exporters annotate most nodes or none, so a few are sampled."""
    proto = build.compiled.snapshot.file.lazy.proto
    if not any(node.doc_string or node.metadata_props for node in proto.graph.node[:_NODES_SAMPLED]):
        return 0
    size = annotation_bytes(proto)
    return size if size >= min(max(build.staged.size // 10, KIB), 100 * KIB) else 0


def _compiles_for_sizes(builds: Sequence[Build]) -> int:
    """Count the structures that differ from an earlier one in the sizes of their inputs, and not in their ops."""
    sizes_by_graph: dict[object, set[object]] = {}
    for variant in {build.variant.structure: build.variant for build in builds}.values():
        inputs = [read_type(info.type) for info in variant.snapshot.file.lazy.proto.graph.input]
        ranks = tuple((each.dtype, len(each.shape or ())) for each in inputs)
        ops = tuple((node.op, *node.attributes.items()) for node in variant.outline.nodes)
        sizes_by_graph.setdefault((variant.outline.io_names_hash, ranks, ops), set()).add(tuple(inputs))
    return sum(len(sizes) - 1 for sizes in sizes_by_graph.values())


def _low_rank_difference(builds: Sequence[Build]) -> str | None:
    """Return a fed matrix in which the first and the last model of a program differ by a low rank."""
    last = builds[-1]
    first = next(build for build in builds if build.compiled.digest() == last.compiled.digest())
    ours, theirs = first.feeds, last.feeds
    matrices = [name for name, weight in ours.items() if _are_different_matrices(weight, theirs[name])]
    matrices.sort(key=lambda name: -ours[name].size)
    for name in matrices[:_MOST_MATRICES_TRIED]:
        if BaseMatrix(ours[name].numpy()).factors_of(theirs[name].numpy()):
            return name
    return None


def _are_different_matrices(first: Weight, second: Weight) -> bool:
    is_comparable = first.dims == second.dims and can_be_factored(first.dtype.numpy(), first.dims)
    return is_comparable and first.digest() != second.digest()
