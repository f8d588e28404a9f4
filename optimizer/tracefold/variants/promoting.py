"""Makes inputs of chosen constants, and binds their values."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from tracefold.events import Change
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.edit import make_input
from tracefold.ir.graph import Value
from tracefold.program.program import Binding, Program
from tracefold.variants.policy import named_slots


class Promoted(Change):
    number: int
    name: str

    def __str__(self) -> str:
        return f"Operand {f'%{self.number}':>4} ({self.name}) is now an input"


def promote_chosen(program: Program, named: Sequence[str]) -> list[Promoted]:
    """Promote what the policy has chosen. `named` are the user's globs."""
    first = program.variants[0]
    if not first.promoted:
        return []
    values = Fingerprint(program.model).values
    promote_slots(program, values, first.promoted, named_slots(first.outline, named))
    return [Promoted(program.numbering.value(values[slot]), values[slot].name) for slot in sorted(first.promoted)]


def promote_slots(program: Program, values: Sequence[Value], names: Mapping[int, str], named: Container[int]) -> None:
    """Make inputs of constants, by slot. Each gets the name that was decided, unless the interface has it already."""
    graph = program.model.graph
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    for slot, name in sorted(names.items()):
        value = values[slot]
        is_in_interface = value.graph is graph and (value.is_graph_input or value.is_graph_output)
        make_input(program.model, value)
        if not is_in_interface:
            while name in taken:
                name = f"{name}_{slot}"
            taken.add(name)
            value.rename(name)
        weights = [variant.weights[slot] for variant in program.variants]
        program.bindings[value.name] = Binding(weights, is_named=slot in named or is_in_interface, slot=slot)
