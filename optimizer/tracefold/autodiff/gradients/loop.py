"""Lowers a counted Loop to a Scan over the numbers of its trips, and the lists around it to tensors."""

from __future__ import annotations

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import lowering
from tracefold.ir.graph import Graph, Value
from tracefold.ir.model import all_nodes
from tracefold.ir.query import before_identities, sole_user
from tracefold.shapes import dims
from tracefold.shapes.facts import Op, known, normal_axis
from tracefold.shapes.text import facts_text


@lowering("Loop")
def counted_loop(op: Op, b: GradientBuilder) -> list[Value | None]:
    """Lower a Loop. Its carried tensors become the Scan's states, and the lists that it appends to become outputs."""
    _require_counted(op, b)
    _look_up_rows(op, b)
    carried = [known(value) for value in op.node.inputs[2:]]
    states = [index for index, value in enumerate(carried) if b.shapes[value].container is None]
    order = [*states, *(index for index in range(len(op.node.outputs)) if index not in states)]
    # onnxruntime's Scan needs at least one step. If the Loop makes no trip, the results of that step are dropped.
    count = b.Reshape(op[0], [])
    numbers = b.arange(b.Max(count, 1))
    body = _scan_body(op, GradientBuilder(b.shapes), numbers, states, order)
    scanned = b.multi("Scan", len(order), *(carried[index] for index in states), numbers, body=body, num_scan_inputs=1)
    results: list[Value | None] = []
    for index, result in sorted(zip(order, scanned, strict=True)):
        if index in states:
            results.append(b.Where(b.Greater(count, 0), result, carried[index]))
        else:
            rows = b.Slice(result, [0], b.Reshape(count, [1]))
            results.append(b.SplitToSequence(rows, keepdims=0) if index < len(carried) else rows)
    return results


def _require_counted(op: Op, b: GradientBuilder) -> None:
    body = op.attr("body")
    conditions = [value for value in (op.get(1), before_identities(body.outputs[0])) if value is not None]
    if op.get(0) is None or any(value is not body.inputs[1] and b.shapes[value].values != (1,) for value in conditions):
        raise NoGradientError("a condition decides when it stops, and only a Loop that counts its trips has one")


def _look_up_rows(loop: Op, b: GradientBuilder) -> None:
    """Make a body read tensors' rows instead of the lists made of them. A list hides the rank, which a Scan needs."""
    for node in list(all_nodes(loop.attr("body"))):
        op = b.shapes.op(node)
        if op is not None and op.type == "SequenceAt" and (row := list_item(op, b)):
            b.substitute(node, row)


def _scan_body(op: Op, inner: GradientBuilder, numbers: Value, states: list[int], order: list[int]) -> Graph:
    """Return a Loop's body as that of a Scan. `states` and `order` hold indexes of the Loop's outputs."""
    body, number = op.attr("body"), inner.body_input(numbers, drop_first_axis=True)
    carried = [inner.body_input(known(value)) for value in op.node.inputs[2:]]
    first = [number, inner.const(np.True_)]
    for index, formal in enumerate(body.inputs[:2]):
        if inner.shapes.declared(formal).shape == (1,):
            first[index] = inner.Reshape(first[index], [1])
    outputs = inner.copy_of(body, [*first, *carried])[1:]
    for index, value in enumerate(carried):
        if index in states:
            _require_same_shape(inner, value, outputs[index])
        else:
            outputs[index] = _appended_item(op[2 + index], value, outputs[index])
    return inner.body([*(carried[index] for index in states), number], [outputs[index] for index in order])


def _require_same_shape(b: GradientBuilder, before: Value, after: Value) -> None:
    """Refuse a carried value that plainly changes shape. Where only a run shows that, the Scan fails."""
    old, new = b.shapes[before].shape, b.shapes[after].shape
    if old is None or new is None:
        return
    pairs = zip(old, new, strict=False)
    if len(old) != len(new) or any(dims.differ(x, y) or (x == 1 and b.shapes.axis_name(y)) for x, y in pairs):
        change = f"from {facts_text(b.shapes[before])} to {facts_text(b.shapes[after])}"
        raise NoGradientError(f"a value that it carries changes {change} in one trip")


def _appended_item(initial: Value, before: Value, after: Value) -> Value:
    """Return the item that each trip appends to a list which starts empty."""
    append = sole_user(before)
    if initial.producer is not None and initial.producer.op_type == "SequenceEmpty" and append is not None:
        is_append = append.op_type == "SequenceInsert" and not any(append.inputs[2:])
        if is_append and before_identities(after).producer is append and not after.use_count:
            return known(append.inputs[1])
    raise NoGradientError("it does more with a sequence than to append one item in each trip")


def _unstacked(b: GradientBuilder, sequence: Value) -> Op | None:
    """Return the node that gives a list, if that takes a tensor apart along an axis and drops the axis."""
    split = b.shapes.op(sequence.producer)
    if split is None or split.type != "SplitToSequence" or split.attr("keepdims", 1):
        return None
    return split if split.get(1) is None or (split.rank(1), split.ints(1)) == (0, (1,)) else None


@lowering("SequenceAt")
def list_item(op: Op, b: GradientBuilder) -> list[Value] | None:
    split = _unstacked(b, op[0])
    return None if split is None else [b.Gather(split[0], b.Reshape(op[1], []), axis=split.axis())]


@lowering("ConcatFromSequence")
def joined_list(op: Op, b: GradientBuilder) -> list[Value] | None:
    split = _unstacked(b, op[0])
    if split is None:
        return None
    others = [axis for axis in range(split.rank()) if axis != split.axis()]
    axis = normal_axis(op.attr("axis"), len(others) + op.flag("new_axis"))
    stacked = b.Transpose(split[0], perm=[*others[:axis], split.axis(), *others[axis:]])
    if op.flag("new_axis"):
        return [stacked]
    return [b.Reshape(stacked, b.Concat(b.Shape(stacked, end=axis), [-1], b.Shape(stacked, start=axis + 2), axis=0))]
