"""Finds the weights that an exporter has stored or named twice, and makes each one constant again."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracefold.errors import present
from tracefold.ir.attributes import make_attribute
from tracefold.ir.edit import lift_constant, move_initializer
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.query import before_identities
from tracefold.passes.ties.insertion import aliases, content_readers
from tracefold.training.parameters.names import modules_of

# The names that PyTorch's exporters give to what they compute from a weight, once for each call of its layer.
_FOLDED_NAME = re.compile(r"onnx::\w+|val_\d+")


class Duplicates(NamedTuple):
    """Values that are one weight. Each of `copies` holds what `original` does, or its transpose."""

    original: Value
    copies: list[Value]

    @property
    def values(self) -> list[Value]:
        return [self.original, *self.copies]


def find_duplicates(model: Model, constants: Sequence[Value]) -> Iterator[Duplicates]:
    """Yield the tied embeddings and the layers that were exported twice, among constants and their aliases.

    Merge each set before asking for the next: a weight that has left its branch may turn out to be a tied one.
    """
    for node in [node for node in all_nodes(model.graph) if node.op_id == ("", "If", "")]:
        yield from _twins(node.subgraphs, set(constants))
    stored = [value for value in constants if value.graph is model.graph and not value.is_graph_input]
    for equal in _equal_weights(stored):
        equal.sort(key=lambda value: (not is_table(value), bool(_FOLDED_NAME.fullmatch(value.name))))
        names = [alias for value in equal for alias in aliases(value) if alias.graph is model.graph]
        if len(names) == 1:
            continue
        is_one = _is_tied_embedding(names) or any(_is_transpose(value, equal[0]) for value in equal)
        for original, *copies in [names] if is_one else _calls_of_one_layer(names):
            if copies:
                yield Duplicates(original, copies)


def merge_duplicates(model: Model, duplicates: Duplicates) -> None:
    """Make the readers of the copies read the original, through a Transpose where they need one."""
    original, stored = duplicates.original, before_identities(duplicates.original)
    lift_constant(model, stored)
    if stored.graph is not model.graph:
        move_initializer(model, stored, model.graph)
    if original is not stored:  # Its Identity has to come before the new readers.
        present(original.producer).replace_input(0, stored)
        _put_first(model, present(original.producer))
    flipped = [copy for copy in duplicates.copies if _is_transpose(before_identities(copy), stored)]
    transposed = Value(model.fresh_name(f"{original.name}.transposed"))
    for copy in duplicates.copies:
        copy.redirect_to(transposed if copy in flipped else original)
    if flipped:
        _put_first(model, Node("Transpose", [original], [transposed], [make_attribute("perm", [1, 0])]))


def is_table(value: Value) -> bool:
    """Return whether rows are looked up in a constant."""
    return any(node.op_type == "Gather" for alias in aliases(value) for node in content_readers(alias))


def _put_first(model: Model, node: Node) -> None:
    first = next(iter(model.graph))
    if first is not node:
        model.graph.insert_before(first, [node])


def _twins(branches: Iterable[Graph], constants: set[Value]) -> Iterator[Duplicates]:
    """Yield the equal weights that one layer reads in the two branches of an If, as in a merged decoder."""
    sides = []
    for branch in branches:
        read: dict[object, dict[Value, None]] = defaultdict(dict)
        for node, module in modules_of(all_nodes(branch)).items():
            for index, value in enumerate(node.inputs):
                if value is None or value.is_graph_output or node.op_type == "Identity":
                    continue
                if (stored := before_identities(value)) in constants and not stored.is_graph_input:
                    layer = module or re.sub(r"_\d+$", "", value.name)  # A name that is taken gets a number.
                    read[layer, node.op_type, index, present(stored.weight).sample()][value] = None
        sides.append(read)
    for key, found in sides[0].items():
        pair = [*found, *sides[1][key]]
        if len(found) == 1 and len(set(pair)) == len(pair) == 2 and _is_equal(*map(before_identities, pair)):
            yield Duplicates(pair[0], pair[1:])


def _equal_weights(stored: Sequence[Value]) -> Iterator[list[Value]]:
    """Group the constants that are equal, or each other's transposes. Patterns such as zeros are equal by chance."""
    alike: dict[object, list[Value]] = defaultdict(list)
    for value in stored:
        weight = present(value.weight)
        if len(weight.dims) == 2:
            alike[weight.dtype, *sorted(weight.dims), weight.numpy().diagonal().tobytes()].append(value)
        else:
            alike[weight.sample()].append(value)
    for values in alike.values():
        while values:
            first, *values = values
            if not values or _is_pattern(first):
                yield [first]
                continue
            equal = [value for value in values if _is_equal(value, first) or _is_transpose(value, first)]
            values = [value for value in values if value not in equal]
            yield [first, *equal]


def _is_pattern(value: Value) -> bool:
    array = present(value.weight).numpy()
    return bool(((array == array.min()) | (array == array.max())).all())


def _is_equal(first: Value, second: Value) -> bool:
    return first is second or np.array_equal(present(first.weight).numpy(), present(second.weight).numpy())


def _is_transpose(first: Value, second: Value) -> bool:
    if len(present(first.weight).dims) != 2 or _is_equal(first, second):
        return False
    return np.array_equal(present(first.weight).numpy().T, present(second.weight).numpy())


def _is_tied_embedding(names: Sequence[Value]) -> bool:
    ops = {node.op_type for name in names for node in content_readers(name)}
    return "Gather" in ops and not ops.isdisjoint(["MatMul", "Gemm", "Transpose"]) and not _is_pattern(names[0])


def _calls_of_one_layer(names: Sequence[Value]) -> Iterable[list[Value]]:
    """Group the folded weights that one module reads. Where nodes name no module, an Identity links them."""
    folded = [name for name in names if _FOLDED_NAME.fullmatch(name.name)]
    readers = {name: reader for name in folded for reader in content_readers(name)}
    modules = modules_of(readers.values())
    calls: dict[object, list[Value]] = defaultdict(list)
    for name, reader in readers.items():
        calls[modules[reader] or before_identities(name), reader.op_type, reader.inputs.index(name)].append(name)
    return calls.values()
