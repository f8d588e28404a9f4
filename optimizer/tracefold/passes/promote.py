"""The promotion pass: chosen constants become inputs, and their values go into feeds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tracefold.graph.edit import make_input
from tracefold.graph.query import matches, name_of, require_matches
from tracefold.programs.outline import FREE, cannot_promote
from tracefold.programs.signature import Signature


def chosen_by_hand(signature: Signature, patterns: Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the slots that globs select, and a note on each selected constant that has to stay."""
    names = [name_of(value) for value in signature.values]
    require_matches("--promote-input", patterns, names, "constant", signature.model.label)
    slots = [slot for slot, name in enumerate(names) if matches(name, patterns)]
    notes = [cannot_promote(names[slot], signature.roles[slot]) for slot in slots if signature.roles[slot] != FREE]
    return [slot for slot in slots if signature.roles[slot] == FREE], notes


def promote(signature: Signature, names: Mapping[int, str]) -> dict[int, ir.Value]:
    """Make an input of each slot, under the name given unless the interface has that name already."""
    model = signature.model
    taken = {name_of(value) for value in (*model.graph.inputs, *model.graph.outputs)}
    inputs = {}
    for slot in sorted(names):
        value = inputs[slot] = signature.values[slot]
        in_interface = value.graph is model.graph and (value.is_graph_input() or value.is_graph_output())
        make_input(model, value)
        if not in_interface:
            name = names[slot]
            while name in taken:
                name = f"{name}_{slot}"
            taken.add(name)
            value.name = name
    return inputs
