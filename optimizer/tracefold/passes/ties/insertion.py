"""The insertion pass: each reader of a shared constant gets a copy of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.edit import add_initializer, lift_constant, remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.numbering import Numbering
from tracefold.ir.query import constant, is_identity, matches, require_matches
from tracefold.passes.ties import Copied
from tracefold.program.program import Program
from tracefold.rewrite.rule import only, require
from tracefold.shapes import arguments
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import InvalidNodeError
from tracefold.shapes.facts import Op, UnknownError, known

Grouping = Callable[[Value, Sequence[Node]], list[list[Node]]]  # a constant and its readers -> those that share a copy


class Copy(NamedTuple):
    """A copy of a shared constant."""

    value: Value
    original: Value
    stands_for: str = ""  # the name that its reader read. It is empty if the copy took that name over.


def check_ties(program: Program, tied: Sequence[str]) -> list[Copied]:
    """Refuse a --keep-tied that matches nothing, while the constants still have all their names."""
    names = [name for value in _all_constants(program.model) for name in alias_names(value)]
    require_matches("--keep-tied", tied, names, "constant", program.model.label)
    return []


def copy_shared_constants(program: Program, tied: Sequence[str]) -> list[Copied]:
    copies = insert_constants(program.shapes(), program.numbering, _all_constants(program.model), tied)
    return copied_events(copies, program.numbering, "infer")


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
        found += [node.outputs[0] for node in alias.readers() if is_identity(node)]
    return found


def content_readers(value: Value) -> Iterator[Node]:
    """Yield the nodes that use a value's contents."""
    for node, index in value.uses():
        if not is_identity(node) and (node.domain or index not in traits.SHAPE_READS.get(node.op_type, ())):
            yield node


def each_alone(value: Value, readers: Sequence[Node]) -> list[list[Node]]:
    """Return a group for each reader."""
    return [[reader] for reader in readers]


def insert_constants(
    shapes: ShapeAnalysis,
    numbering: Numbering,
    constants: Collection[Value],
    keep_tied: Sequence[str],
    grouping: Grouping = each_alone,
) -> list[Copy]:
    """Give each alias of `constants`, and each group of their readers, a copy. The last group keeps the original."""
    order = {node: index for index, node in enumerate(all_nodes(shapes.root))}
    copies: list[Copy] = []
    for value in sorted(constants, key=numbering.value, reverse=True):
        if any(matches(name, keep_tied) for name in alias_names(value)):
            continue
        _bypass_traced_identities(shapes.model, value)
        for alias in _separate_aliases(shapes.model, value, order, copies):
            readers = sorted(set(content_readers(alias)), key=order.__getitem__)
            if len(readers) > 1 and not _are_separate_slices(shapes, alias, readers):
                groups = grouping(alias, readers)[:-1]
                copies += [_copy_for_readers(shapes.model, value, alias, group) for group in reversed(groups)]
    for each in copies:
        numbering.value(each.value)
    return copies


def _bypass_traced_identities(model: Model, value: Value) -> None:
    """Remove the Identities that stand for a call in the model's code, such as a clone.

    They make no weight of their own. PyTorch names such a node `node_clone` or `/module/Identity`, and one
    that stands for an equal weight `Identity_0`.
    """
    for alias in aliases(value)[1:]:
        node = present(alias.producer)
        if node.name.startswith(("node_", "/")) and not (alias.is_graph_output or alias in model.pinned):
            alias.redirect_to(present(node.inputs[0]))
            remove_node(node)


def _separate_aliases(model: Model, value: Value, order: Mapping[Node, int], copies: list[Copy]) -> list[Value]:
    """Give each alias that is read a tensor of its own, and return them. The new tensors are added to `copies`.

    An alias is a weight with a name of its own, so it keeps that name and the original keeps its readers.
    """

    def last_read(alias: Value) -> int:
        return max(order[node] for node in content_readers(alias))

    read = [alias for alias in aliases(value) if any(content_readers(alias))]
    keeper = value
    if read and value not in read:
        keeper = max(read, key=last_read)
    separate = []
    for alias in read:
        if alias is keeper:
            separate.append(alias)
        else:
            separate.append(_detach(model, alias, value, copies))
    if keeper is not value:
        present(keeper.producer).replace_input(0, value)  # It may have read an alias that is now a copy.
    return separate


def _copy_for_readers(model: Model, original: Value, alias: Value, readers: Sequence[Node]) -> Copy:
    copy = _copy(model, original, model.fresh_name(f"{alias.name}.copy"))
    for reader in readers:
        for index, operand in enumerate(reader.inputs):
            if operand is alias:
                reader.replace_input(index, copy)
    return Copy(copy, original, alias.name)


def separate_statistics(model: Model, numbering: Numbering, value: Value, spared: Collection[str]) -> None:
    """Give a copy to the BatchNormalizations that read a parameter as their mean or variance.

    In a new layer those equal the bias and the scale, so exporters store them as one. `spared` names stay as they are.
    """
    names = aliases(value)
    statistics = {alias: [use for use in alias.uses() if _is_statistic(*use)] for alias in names}
    if sum(map(len, statistics.values())) == sum(1 for alias in names for _ in content_readers(alias)):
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
    return node.op_type == "BatchNormalization" and not node.domain and index in traits.STATISTICS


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
    copy = _copy(model, original, model.fresh_name(f"{alias.name}.copy"))
    if alias.is_graph_output or alias in model.pinned:  # The Identity has to stay, so it reads the copy.
        node.replace_input(0, copy)
        copies.append(Copy(copy, original, alias.name))
        return alias
    alias.redirect_to(copy)
    take_over(model, alias, copy)
    remove_node(node)
    copies.append(Copy(copy, original))
    return copy


def _are_separate_slices(shapes: ShapeAnalysis, value: Value, readers: list[Node]) -> bool:
    """Return whether each reader takes a part of the constant that no other takes."""
    try:
        parts = [_part_taken(known(shapes.op(node)), value) for node in readers]
    except (UnknownError, InvalidNodeError):
        return False
    for axis in set(parts[0]).intersection(*parts):  # Usually one axis parts them all, which spares trying each pair.
        indices = [index for part in parts for index in part[axis]]
        if len(set(indices)) == len(indices):
            return True
    return all(_are_disjoint(first, second) for first, second in combinations(parts, 2))


def _part_taken(op: Op, value: Value) -> dict[int, range]:
    """Return the indices that a Slice, or a Gather of one index, takes from each axis that it cuts."""
    require(op[0] is value and op.type in ("Slice", "Gather"))
    sizes = op.dims()
    if op.type == "Slice":
        return {cut.axis: cut.indices(sizes[cut.axis]) for cut in arguments.static_cuts(op)}
    axis = op.axis()
    require(sizes[axis] > 0)
    index = only(known(op.ints(1))) % sizes[axis]
    return {axis: range(index, index + 1)}


def _are_disjoint(first: Mapping[int, range], second: Mapping[int, range]) -> bool:
    return any(set(first[axis]).isdisjoint(second[axis]) for axis in first.keys() & second.keys())


def _all_constants(model: Model) -> list[Value]:
    """Return the constants that nodes of the main graph and its subgraphs read."""
    operands = (value for node in all_nodes(model.graph) for value in node.inputs if value is not None)
    return [value for value in dict.fromkeys(operands) if constant(model, value) is not None]
