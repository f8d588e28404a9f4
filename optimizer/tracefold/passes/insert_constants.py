"""The insertion pass: each reader of a shared constant gets a copy of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tracefold.graph import families
from tracefold.graph.edit import add_initializer, lift_constant, redirect, remove_node, take_over
from tracefold.graph.numbering import Numbering
from tracefold.graph.query import constant, matches, name_of, use_count
from tracefold.graph.shapes.dims import static
from tracefold.graph.shapes.facts import UnknownError, known
from tracefold.graph.shapes.infer import Shapes
from tracefold.storage.model import Model, all_nodes, set_weight, weight_of


class Copy(NamedTuple):
    value: ir.Value
    original: ir.Value


def aliases(value: ir.Value) -> list[ir.Value]:
    """Return a value and what Identity nodes make of it, which is how PyTorch exports equal weights."""
    found = [value]
    for alias in found:
        found += [node.outputs[0] for node in alias.consumers() if _is_identity(node)]
    return found


def _is_identity(node: ir.Node) -> bool:
    return node.op_type == "Identity" and not node.domain and len(node.outputs) == 1


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the nodes that use a value's contents."""
    for node, index in value.uses():
        if not _is_identity(node) and (node.domain or index not in families.SHAPE_READS.get(node.op_type, ())):
            yield node


def insert_constants(
    shapes: Shapes, numbering: Numbering, constants: Collection[ir.Value], keep_tied: Sequence[str]
) -> list[Copy]:
    """Copy those of `constants` that are shared. The last reader keeps the original."""
    order = {node: index for index, node in enumerate(all_nodes(shapes.root))}
    copies: list[Copy] = []
    for value in sorted(constants, key=numbering.value, reverse=True):
        names = aliases(value)
        if any(matches(name_of(alias), keep_tied) for alias in names):
            continue
        read = [alias for alias in names if next(_readers(alias), None) is not None]
        # An alias is a weight with a name of its own, so it keeps that name and the original keeps its readers.
        keeper = (
            value if value in read or not read else max(read, key=lambda v: max(map(order.__getitem__, _readers(v))))
        )
        separate = [alias if alias is keeper else _detach(shapes.model, alias, value, copies) for alias in read]
        if keeper is not value:
            known(keeper.producer()).replace_input_with(0, value)  # It may have read an alias that is now a copy.
        for alias in separate:
            readers = sorted(set(_readers(alias)), key=order.__getitem__)
            if len(readers) > 1 and not _are_separate_slices(shapes, alias, readers):
                for node in reversed(readers[:-1]):
                    copy = _copy(shapes.model, value, shapes.model.fresh_name(f"{name_of(alias)}.copy"))
                    for index, operand in enumerate(node.inputs):
                        if operand is alias:
                            node.replace_input_with(index, copy)
                    copies.append(Copy(copy, value))
    for copy, _ in copies:
        numbering.value(copy)
    return copies


def separate_statistics(model: Model, numbering: Numbering, value: ir.Value, spared: Collection[str]) -> None:
    """Give a copy to the BatchNormalizations that read a parameter as their mean or variance.

    In a new layer those equal the bias and the scale, so exporters store them as one. `spared` names stay as they are.
    """
    names = aliases(value)
    statistics = {alias: [use for use in alias.uses() if _is_statistic(*use)] for alias in names}
    if sum(map(len, statistics.values())) == sum(1 for alias in names for _ in _readers(alias)):
        return  # It is nothing but a statistic, so the user chose it.
    for alias, uses in statistics.items():
        if not uses or (alias is not value and alias.name in spared):
            continue
        if alias is not value and len(uses) == use_count(alias):
            numbering.hand_over(alias, _detach(model, alias, value, []))
        else:
            copy = _copy(model, value, model.fresh_name(f"{name_of(alias)}.statistic"))
            for node, index in uses:
                node.replace_input_with(index, copy)


def _is_statistic(node: ir.Node, index: int) -> bool:
    return node.op_type == "BatchNormalization" and not node.domain and index in families.STATISTICS


def _copy(model: Model, original: ir.Value, name: str) -> ir.Value:
    lift_constant(model, original)
    assert original.graph is not None
    copy = set_weight(ir.Value(name=name), weight_of(original))
    add_initializer(model, original.graph, copy)
    return copy


def _detach(model: Model, alias: ir.Value, original: ir.Value, copies: list[Copy]) -> ir.Value:
    """Replace an Identity's output with a copy under the same name."""
    node = alias.producer()
    assert node is not None
    in_place = not alias.is_graph_output() and alias not in model.pinned
    copy = _copy(model, original, model.fresh_name(f"{name_of(alias)}.copy"))
    if in_place:
        redirect(alias, copy)
        take_over(model, alias, copy)
        remove_node(node)
    else:
        node.replace_input_with(0, copy)
    copies.append(Copy(copy, original))
    return copy if in_place else alias


def _are_separate_slices(shapes: Shapes, value: ir.Value, readers: list[ir.Node]) -> bool:
    """Return whether each reader takes a part of the constant that no other takes."""
    parts: list[dict[int, range]] = []
    try:
        for node in readers:
            op = known(shapes.op(node))
            if op[0] is not value or op.type not in ("Slice", "Gather"):
                return False
            sizes = op.dims()
            if op.type == "Gather":
                [index] = known(op.ints(1))
                index %= sizes[op.axis()]
                parts.append({op.axis(): range(index, index + 1)})
            else:
                bounds = [(cut, known(static([cut.start, cut.end]))) for cut in families.cuts(op)]
                parts.append({c.axis: families.clamp(ends[0], ends[1], c.step, sizes[c.axis]) for c, ends in bounds})
    except (UnknownError, ValueError, ZeroDivisionError):
        return False
    for axis in set(parts[0]).intersection(*parts):  # Usually one axis parts them all, which spares trying each pair.
        if len({index for part in parts for index in part[axis]}) == sum(len(part[axis]) for part in parts):
            return True
    return all(
        any(set(a[axis]).isdisjoint(b[axis]) for axis in a.keys() & b.keys())
        for index, a in enumerate(parts)
        for b in parts[:index]
    )


def all_constants(model: Model) -> list[ir.Value]:
    """Return the constants that nodes of the main graph and its subgraphs read."""
    operands = (value for node in all_nodes(model.graph) for value in node.inputs if value is not None)
    return [value for value in dict.fromkeys(operands) if constant(model, value) is not None]
