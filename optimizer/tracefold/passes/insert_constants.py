"""The insertion pass: each reader of a shared constant gets a copy of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from tracefold.dump.events import Copied
from tracefold.ir.edit import add_initializer, lift_constant, remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.numbering import Numbering
from tracefold.ir.query import constant, matches, require_matches
from tracefold.options import listed
from tracefold.passes.contract import Copy, PassContext, compiler_pass
from tracefold.shapes import families
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static
from tracefold.shapes.facts import UnknownError, known


@compiler_pass("TieCheckPass", when=lambda options: options.keep_tied, keeps_shapes=True)
def check_ties(context: PassContext) -> list[Copied]:
    """Refuse a --keep-tied that matches nothing, while the constants still have all their names."""
    names = [name for value in _all_constants(context.model) for name in alias_names(value)]
    require_matches("--keep-tied", listed(context.options.keep_tied), names, "constant", context.model.label)
    return []


@compiler_pass(
    "ConstantInsertionPass",
    when=lambda options: options.inserts and not options.train,
    log_tag="ConstInsertPass",
    logged_when_idle=True,
)
def copy_shared_constants(context: PassContext) -> list[Copied]:
    constants, tied = _all_constants(context.model), listed(context.options.keep_tied)
    copies = insert_constants(context.shapes(), context.numbering, constants, tied)
    return copied_events(copies, context.numbering, "infer")


def copied_events(copies: Sequence[Copy], numbering: Numbering, purpose: Literal["train", "infer"]) -> list[Copied]:
    return [
        Copied(numbering.value(copy), copy.name, numbering.value(original), original.name, purpose)
        for copy, original, _ in copies
    ]


def alias_names(value: Value) -> list[str]:
    return [alias.name for alias in aliases(value)]


def aliases(value: Value) -> list[Value]:
    """Return a value and what Identity nodes make of it, which is how PyTorch exports equal weights."""
    found = [value]
    for alias in found:
        found += [node.outputs[0] for node in alias.readers() if _is_identity(node)]
    return found


def _is_identity(node: Node) -> bool:
    return node.op_type == "Identity" and not node.domain and len(node.outputs) == 1


def _readers(value: Value) -> Iterator[Node]:
    """Yield the nodes that use a value's contents."""
    for node, index in value.uses():
        if not _is_identity(node) and (node.domain or index not in families.SHAPE_READS.get(node.op_type, ())):
            yield node


def insert_constants(
    shapes: ShapeAnalysis, numbering: Numbering, constants: Collection[Value], keep_tied: Sequence[str]
) -> list[Copy]:
    """Copy those of `constants` that are shared. The last reader keeps the original."""
    order = {node: index for index, node in enumerate(all_nodes(shapes.root))}
    copies: list[Copy] = []
    for value in sorted(constants, key=numbering.value, reverse=True):
        names = aliases(value)
        if any(matches(alias.name, keep_tied) for alias in names):
            continue
        read = [alias for alias in names if next(_readers(alias), None) is not None]
        # An alias is a weight with a name of its own, so it keeps that name and the original keeps its readers.
        keeper = (
            value if value in read or not read else max(read, key=lambda v: max(map(order.__getitem__, _readers(v))))
        )
        separate = [alias if alias is keeper else _detach(shapes.model, alias, value, copies) for alias in read]
        if keeper is not value:
            known(keeper.producer).replace_input(0, value)  # It may have read an alias that is now a copy.
        for alias in separate:
            readers = sorted(set(_readers(alias)), key=order.__getitem__)
            if len(readers) > 1 and not _are_separate_slices(shapes, alias, readers):
                for node in reversed(readers[:-1]):
                    copy = _copy(shapes.model, value, shapes.model.fresh_name(f"{alias.name}.copy"))
                    for index, operand in enumerate(node.inputs):
                        if operand is alias:
                            node.replace_input(index, copy)
                    copies.append(Copy(copy, value, alias.name))
    for each in copies:
        numbering.value(each.value)
    return copies


def separate_statistics(model: Model, numbering: Numbering, value: Value, spared: Collection[str]) -> None:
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
        if alias is not value and len(uses) == alias.use_count:
            numbering.hand_over(alias, _detach(model, alias, value, []))
        else:
            copy = _copy(model, value, model.fresh_name(f"{alias.name}.statistic"))
            for node, index in uses:
                node.replace_input(index, copy)


def _is_statistic(node: Node, index: int) -> bool:
    return node.op_type == "BatchNormalization" and not node.domain and index in families.STATISTICS


def _copy(model: Model, original: Value, name: str) -> Value:
    lift_constant(model, original)
    assert original.graph is not None
    copy = Value(name, original.weight)
    add_initializer(model, original.graph, copy)
    return copy


def _detach(model: Model, alias: Value, original: Value, copies: list[Copy]) -> Value:
    """Replace an Identity's output with a copy under the same name."""
    node = alias.producer
    assert node is not None
    in_place = not alias.is_graph_output and alias not in model.pinned
    copy = _copy(model, original, model.fresh_name(f"{alias.name}.copy"))
    if in_place:
        alias.redirect_to(copy)
        take_over(model, alias, copy)
        remove_node(node)
    else:
        node.replace_input(0, copy)
    copies.append(Copy(copy, original, "" if in_place else alias.name))
    return copy if in_place else alias


def _are_separate_slices(shapes: ShapeAnalysis, value: Value, readers: list[Node]) -> bool:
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


def _all_constants(model: Model) -> list[Value]:
    """Return the constants that nodes of the main graph and its subgraphs read."""
    operands = (value for node in all_nodes(model.graph) for value in node.inputs if value is not None)
    return [value for value in dict.fromkeys(operands) if constant(model, value) is not None]
