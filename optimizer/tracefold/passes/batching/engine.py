"""Follows the batch through a graph, node by node, and lets a rule adapt each node that it reaches."""

from __future__ import annotations

from collections.abc import Mapping

from tracefold.errors import TracefoldError
from tracefold.ir.edit import remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import describe, reads
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import Place, RefusedError
from tracefold.passes.batching.registry import Replaced
from tracefold.passes.batching.rules import RULES
from tracefold.passes.batching.size_uses import BatchSizeUses
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import InvalidNodeError
from tracefold.shapes.facts import UnknownError


class FixedBatchError(TracefoldError):
    """An error for a model whose batch size cannot be made dynamic."""


def follow_batch(shapes: ShapeAnalysis, axes: Mapping[Value, int], fixed: int) -> dict[Value, Place]:
    """Make the main graph take any size along these axes of its inputs. Return where the examples lie in each value."""
    graph, b = shapes.model.graph, BatchBuilder(shapes, fixed)
    uses = BatchSizeUses(b)
    for value in graph.inputs:
        b.note(value, Place(axes[value]) if value in axes else None)
    for node in list(graph):
        try:
            _visit(node, b, uses)
        except RefusedError as error:
            raise _refusal(node, b, str(error)) from error
        except (UnknownError, InvalidNodeError) as error:
            raise _refusal(node, b, "has shapes or settings that are not known before the model runs") from error
    for value in list(graph.outputs):
        _put_examples_in_order(value, b)
    return b.places


def _refusal(node: Node, b: BatchBuilder, reason: str) -> FixedBatchError:
    hint = "If the batch is on another axis of an input, pass --batch-axis. Otherwise export it with a dynamic batch."
    cause = f"the batch size cannot be made dynamic: {describe(node)} {reason}"
    return FixedBatchError(cause, file=b.model.label, hint=hint)


def _visit(node: Node, b: BatchBuilder, uses: BatchSizeUses) -> None:
    reached = [value for value in reads(node) if value in b.places]
    if not reached or node.op_type in ("Shape", "Size"):
        uses.follow(node)
    if not reached or (node.op_type == "CastLike" and node.inputs[0] not in reached):
        for value in node.outputs:
            b.note(value, None)
        return
    uses.check(node)
    op = b.shapes.op(node)
    if op is None or op.type not in RULES:
        raise RefusedError("is an op for which tracefold has no batch rule")
    result = RULES[op.type](op, b)
    if isinstance(result, Replaced):
        _replace(node, result, b)
        return
    b.move_before(node)
    places = [result] * len(node.outputs) if isinstance(result, Place) else result
    for value, place in zip(node.outputs, places, strict=False):
        if value.use_count:
            b.note(value, place)


def _replace(node: Node, result: Replaced, b: BatchBuilder) -> None:
    """Replace a node with an Identity of its replacement, so that its output keeps its inferred facts."""
    [old] = node.outputs
    b.add(Node("Identity", [result.value], [old], name=node.name))
    b.move_before(node)
    remove_node(node)
    b.note(old, result.place)


def _put_examples_in_order(output: Value, b: BatchBuilder) -> None:
    """Rearrange an output so that the examples follow one another along an axis.

    Where a single example has lost its own axis on the way, that is the first axis of size 1, or else the first.
    """
    place = b.places.get(output)
    if place is None or place.is_whole_axis or (b.fixed > 1 and place.outer == 1):
        return
    if b.fixed > 1:
        assert output.producer is not None
        raise _refusal(output.producer, b, "gives an output in which the examples are interleaved")
    shape = b.shape(output)
    axis = shape.index(1) if 1 in shape else 0
    ordered = b.at_place(output, Place(axis, inner=shape[axis]))
    if ordered is output:
        return
    b.move_into(b.model.graph)
    take_over(b.model, output, ordered)
    output.rename(b.model.fresh_name(f"{ordered.name}.interleaved"))
