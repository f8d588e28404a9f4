"""Finds the weights of a base in models that an optimizer or a trainer has rewritten since."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cached_property, partial

from tracefold.events import Event
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.fingerprint.outline import FREE
from tracefold.ir.edit import lift_constant
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.passes.ties.insertion import insert_constants
from tracefold.program.passes import Pass
from tracefold.program.program import Program
from tracefold.program.variant import Variant
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STANDARD_RULES
from tracefold.shapes.facts import FLOATS, known
from tracefold.variants.base.products import Spelling, spellings
from tracefold.weights.weight import Weight

Named = dict[str, Weight]


class _Donor:
    """A model whose graph can take the weights of others. Its shared weights are untied, as training may untie them."""

    def __init__(self, tied: Variant) -> None:
        self.tied_structure = tied.structure
        self._copies: dict[str, str] = {}  # the name that each copy replaces
        self.variant = tied.rewritten(Pass("UntyingPass", partial(_untie, copies=self._copies)))
        self._folded = _by_name(_folded(self.variant))

    def with_weights_of(self, variant: Variant) -> Variant | None:
        """Return a variant in this graph, with its weights placed by name, if both then fold to one program."""
        if variant.structure == self.tied_structure:
            return variant.rewritten(Pass("UntyingPass", partial(_untie, copies={})))
        if variant.unmerged is not None:
            return None
        weights = _by_name(Fingerprint(variant.snapshot.decode()))
        unchanged = {name for name, weight in weights.items() if _are_equal(weight, self._folded.get(name))}
        run = partial(_substitute, weights=weights, unchanged=unchanged, copies=self._copies)
        result = variant.rewritten(Pass("SubstitutionPass", run), graph_of=self.variant)
        is_same = _folded(variant).program_digest() == _folded(result).program_digest()
        return result if is_same and result.structure == self.variant.structure else None


class BaseModel:
    """The model that --base names."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.digest = Fingerprint(variant.snapshot.decode()).program_digest()

    def align(self, variants: Sequence[Variant]) -> Sequence[Variant]:
        """Give one structure to the models that differ only in their weights, however each was folded since.

        That is the base's structure if it can be. Fine-tunes with a new head take that of the least folded of them.
        """
        if all(variant.structure == self.variant.structure for variant in variants):
            return variants
        base = _Donor(self.variant)
        self.variant = base.variant
        aligned = {variant: base.with_weights_of(variant) for variant in variants}
        others = [variant for variant in variants if aligned[variant] is None]
        if len({variant.structure for variant in others}) > 1:
            donor = _Donor(max(others, key=lambda variant: len(variant.outline.nodes)))
            found = {variant: donor.with_weights_of(variant) for variant in others}
            if any(result and variant.structure != donor.tied_structure for variant, result in found.items()):
                aligned |= found
        return [result or variant for variant, result in aligned.items()]

    @cached_property
    def _folded(self) -> Named:
        return _by_name(_folded(self.variant))

    def counterparts(self, variant: Variant, fingerprint: Fingerprint, named: Container[int]) -> dict[int, Weight]:
        """Return the base's value of each constant that may be fed in its place, by slot."""
        slots = [
            slot
            for slot, (value, role) in enumerate(zip(fingerprint.values, fingerprint.roles, strict=True))
            if role == FREE and slot not in named and not value.is_graph_input
        ]
        if variant.structure == self.variant.structure:
            return {slot: self.variant.weights[slot] for slot in slots}
        weights = self._folded | _by_name(Fingerprint(self.variant.snapshot.decode()))
        found = {}
        for slot in slots:
            value = fingerprint.values[slot]
            if _are_equal(known(value.weight), self._folded.get(value.name)):
                found[slot] = self._folded[value.name]
            elif (weight := _fitted(weights.get(value.name), Spelling(value, False), value)) is not None:
                found[slot] = weight
        return found


def _untie(program: Program, copies: dict[str, str]) -> list[Event]:
    """Copy shared weights as training does, so under the same names. `copies` gets the name that each one replaces."""
    fingerprint = Fingerprint(program.model)
    shared = [
        value
        for value, weight, role in zip(fingerprint.values, fingerprint.weights, fingerprint.roles, strict=True)
        if role == FREE and weight.dtype in FLOATS and weight.size > 1 and not value.is_graph_input
    ]
    made = insert_constants(program.shapes(), program.numbering, shared, ())
    copies.update({copy.value.name: copy.stands_for or copy.original.name for copy in made})
    return []


def _substitute(program: Program, weights: Named, unchanged: set[str], copies: Mapping[str, str]) -> list[Event]:
    """Give each constant the weight that has one of its names, unless that is only what folding makes of its own."""
    fingerprint = Fingerprint(program.model)
    for value, role in zip(fingerprint.values, fingerprint.roles, strict=True):
        names = {spelling.value.name: spelling for spelling in spellings(value)}
        if value.name in copies:  # A weight that stayed tied has only its first name.
            names.setdefault(copies[value.name], Spelling(value, False))
        name = next((name for name in names if name in weights), None)
        if role != FREE or name is None or name in unchanged:
            continue
        weight = _fitted(weights[name], names[name], value)
        if weight is not None:
            lift_constant(program.model, value)
            value.weight = weight
    return []


def _fitted(weight: Weight | None, spelling: Spelling, constant: Value) -> Weight | None:
    """Return the value that a constant must have for one of its spellings to be this weight."""
    old = known(constant.weight)
    if weight is None or weight.dtype != old.dtype:
        return None
    if not spelling.is_transposed:
        return weight if weight.dims == old.dims else None
    if weight.dims != old.dims[::-1]:
        return None
    return weight.transposed() or Weight.from_array(weight.numpy().T)


def _by_name(fingerprint: Fingerprint) -> Named:
    """Return the constants under their own names, and under those that Identity nodes give them."""
    constants = (value for value in all_values(fingerprint.model.graph) if value.weight is not None)
    return {
        spelling.value.name: known(value.weight)
        for value in constants
        for spelling in spellings(value)
        if not spelling.is_transposed
    }


def _are_equal(weight: Weight, other: Weight | None) -> bool:
    return other is not None and weight.sample() == other.sample() and weight.digest() == other.digest()


def _folded(variant: Variant) -> Fingerprint:
    model = variant.snapshot.decode()
    fold(ModelRewrite(model), STANDARD_RULES)
    return Fingerprint(model)
