"""Which constants a program takes as factors, which it takes whole, and the pass that makes it so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracefold.events import Event
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.edit import lift_constant
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values, unused_name
from tracefold.program.program import Binding, Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import known
from tracefold.variants.base.changes import Change, Changes
from tracefold.variants.base.products import add_factors, are_all_transposed, matrix_dims, products, rename_spellings
from tracefold.variants.promoting import promote_slots
from tracefold.weights.weight import Weight


@dataclass(eq=False)
class DeltaLayout:
    """Which weights are fed as low-rank factors, and which are fed whole.

    Entries are never removed and ranks never fall, so later models can reuse the program.
    """

    names: dict[int, str] = field(default_factory=dict)  # of each slot that is fed in either way
    factored: set[int] = field(default_factory=set)
    ranks: dict[int, int] = field(default_factory=dict)  # A stored plan may lack them: those ranks are dynamic axes.

    def conflicts(self, changes: Changes) -> list[int]:
        """Return the slots that are fed in one way, and that a model needs in the other."""
        shared = (slot for slot in changes if slot in self.names)
        return [slot for slot in shared if (slot in self.factored) != (changes[slot].factors is not None)]

    def take_in(self, changes: Changes) -> None:
        """Make room for a model's changes.

        Rounding can hide an adapter's weakest directions. So a matrix gets the highest of the model's ranks that is
        at most twice its own, which the next adapter of that rank will fit.
        """
        ranks = {change.rank for change in changes.values()}
        for slot, change in changes.items():
            if slot not in self.names:
                self.names[slot] = unused_name(change.name, set(self.names.values()))
                if change.factors is not None:
                    self.factored.add(slot)
                    self.ranks[slot] = 0
            if self.is_too_narrow(slot, change):
                self.ranks[slot] = max(rank for rank in ranks if rank <= 2 * change.rank)

    def is_too_narrow(self, slot: int, change: Change) -> bool:
        return slot in self.ranks and self.ranks[slot] < change.rank

    def as_json(self) -> dict[str, Any]:
        return {"names": list(self.names.items()), "factored": sorted(self.factored), "ranks": list(self.ranks.items())}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> DeltaLayout:
        return DeltaLayout(dict(stored["names"]), set(stored["factored"]), dict(stored.get("ranks", ())))


@dataclass
class FedInputs:
    """The names that a layout's inputs have got in one graph, by slot."""

    whole: dict[int, str] = field(default_factory=dict)
    factors: dict[int, tuple[str, str]] = field(default_factory=dict)
    zeros: dict[str, Weight] = field(default_factory=dict)  # factors that change nothing

    def feeds(self, weights: Mapping[int, Weight], changes: Changes) -> dict[str, Weight]:
        feeds = {name: weights[slot] for slot, name in self.whole.items()} | self.zeros
        for slot, change in changes.items():
            if change.factors is not None:
                for name, factor in zip(self.factors[slot], change.factors, strict=True):
                    feeds[name] = _padded(factor, self.zeros[name].dims)
        return feeds


def _padded(factor: Weight, dims: tuple[int, ...]) -> Weight:
    """Return a factor with zeros added where it is smaller than `dims`."""
    widths = [(0, max(0, wanted - size)) for wanted, size in zip(dims, factor.dims, strict=True)]
    if not any(after for _, after in widths):
        return factor
    return Weight.from_array(np.pad(factor.numpy(), widths))


def feed_changes(
    program: Program, layout: DeltaLayout, counterparts: Mapping[int, Weight], inputs: FedInputs
) -> list[Event]:
    """Put the base's matrices in, and add the layout's inputs. Their names go to `inputs`."""
    model, values = program.model, Fingerprint(program.model).values
    whole = {slot: name for slot, name in sorted(layout.names.items()) if slot not in layout.factored}
    promote_slots(program, values, whole, named=())
    inputs.whole = {slot: values[slot].name for slot in whole}
    b, taken = Builder(ShapeAnalysis(model)), {value.name for value in all_values(model.graph)}
    for slot in sorted(layout.factored):
        matrix, stem = values[slot], layout.names[slot]
        lift_constant(model, matrix)
        matrix.weight = counterparts.get(slot, matrix.weight)
        names = inputs.factors[slot] = (unused_name(f"{stem}.lora_a", taken), unused_name(f"{stem}.lora_b", taken))
        inputs.zeros |= _add_factor_inputs(b, matrix, names, layout.ranks.get(slot, f"rank_{slot}"))
    program.bindings |= {name: Binding([zeros]) for name, zeros in inputs.zeros.items()}
    return []


def _add_factor_inputs(b: Builder, matrix: Value, names: tuple[str, str], rank: int | str) -> dict[str, Weight]:
    """Add a matrix's factors as inputs. Return zeros for them, of rank 1 if the rank is dynamic."""
    model, weight, readers = b.model, known(matrix.weight), known(products(matrix))
    is_transposed = are_all_transposed(readers)
    rows, columns = matrix_dims(weight.dims)[:: -1 if is_transposed else 1]
    first = model.declare(Value(model.fresh_name(names[0])), weight.dtype, [rows, rank])
    second = model.declare(Value(model.fresh_name(names[1])), weight.dtype, [rank, columns])
    model.graph.add_input(first)
    model.graph.add_input(second)
    rename_spellings(model, matrix)
    for product in readers:
        if product.is_transposed == is_transposed:
            add_factors(b, product, first, second, weight.dims)
        else:
            add_factors(b, product, b.Transpose(second), b.Transpose(first), weight.dims)
    width = rank if isinstance(rank, int) else 1
    shapes = {first.name: (rows, width), second.name: (width, columns)}
    return {name: Weight.from_array(np.zeros(shape, weight.dtype.numpy())) for name, shape in shapes.items()}
