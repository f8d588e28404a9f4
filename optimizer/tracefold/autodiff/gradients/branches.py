"""The gradient of If. It is another If on the same condition, whose branches differentiate those of the first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import lowering, node_gradient
from tracefold.autodiff.subgraphs import differentiate_copy
from tracefold.ir.graph import Value
from tracefold.shapes.facts import Op

_BRANCHES = ("then_branch", "else_branch")


@node_gradient("If")
def conditional(
    op: Op, b: GradientBuilder, incoming: Sequence[Value | None], varying: Sequence[Value]
) -> Iterable[tuple[Value, Value]]:
    seeds = {index: g for index, g in enumerate(incoming) if g is not None}
    builders = {name: GradientBuilder(b.shapes) for name in _BRANCHES}
    found = {name: differentiate_copy(b, inner, op.attr(name), [], seeds, varying) for name, inner in builders.items()}
    reached = [value for value in varying if any(value in gradients for gradients in found.values())]
    branches = {
        name: inner.body([], [found[name].get(value) or inner.zeros(value) for value in reached])
        for name, inner in builders.items()
    }
    results = b.multi("If", len(reached), op[0], **branches)
    return [(value, b.reshape_like(g, value)) for value, g in zip(reached, results, strict=True)]


@lowering("If")
def without_unused_outputs(op: Op, b: GradientBuilder) -> list[Value | None] | None:
    """Drop the outputs that the loss does not read, such as a decoder's cache, so that they need no gradient."""
    used = [index for index, value in enumerate(op.node.outputs) if value.use_count]
    if len(used) == len(op.node.outputs):
        return None
    branches = {}
    for name in _BRANCHES:
        inner = GradientBuilder(b.shapes)
        outputs = inner.copy_of(op.attr(name), [])
        branches[name] = inner.body([], [outputs[index] for index in used])
    results = dict(zip(used, b.multi("If", len(used), op[0], **branches), strict=True))
    return [results.get(index) for index in range(len(op.node.outputs))]
