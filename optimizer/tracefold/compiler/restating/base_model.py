"""The model that --base names, and how to find its weights in a model that an optimizer or a trainer has rewritten."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from tracefold.compiler.source import SourceModel
from tracefold.dump.events import Event
from tracefold.ir.edit import lift_constant
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.options import Options
from tracefold.passes.contract import PassContext
from tracefold.passes.fold import fold
from tracefold.passes.insert_constants import copied_events, insert_constants
from tracefold.promotion.base.products import Spelling, spellings
from tracefold.promotion.fingerprint import Fingerprint
from tracefold.promotion.outline import FREE, Outline
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STANDARD_RULES
from tracefold.shapes.facts import FLOATS, known
from tracefold.storage.reader import read_model
from tracefold.weights.weight import Weight

Named = dict[str, Weight]


class BaseModel:
    def __init__(self, options: Options) -> None:
        self._source = SourceModel(read_model(known(options.base)), replace(options, promote_input=()))
        self._source.take_fingerprint()
        self.digest = self._source.digest()

    @property
    def outline(self) -> Outline:
        return self._source.outline

    @property
    def structure(self) -> str:
        return self._source.structure

    def align(self, sources: Sequence[SourceModel]) -> Sequence[SourceModel]:
        """Give the base's structure to each model that is the base with other weights, however it was folded since.

        Training unties shared weights, and exporters tie equal ones. So if any structure differs, all are untied.
        """
        as_given = self.structure
        if all(source.structure == as_given for source in sources):
            return sources
        copies: dict[str, str] = {}
        self._source = self._source.restated("UntyingPass", partial(_untie, copies=copies))
        aligned = []
        for source in sources:
            if source.structure == as_given:
                aligned.append(source.restated("UntyingPass", partial(_untie, copies={})))
            else:
                aligned.append(self._in_own_graph(source, copies) or source)
        return aligned

    def _in_own_graph(self, source: SourceModel, copies: dict[str, str]) -> SourceModel | None:
        """Put a model's weights into the base's graph by their names. That holds if both then fold to one program."""
        if source.is_restated:
            return None
        weights = _by_name(source.fingerprint())
        unchanged = {name for name, weight in weights.items() if _are_equal(weight, self._folded.get(name))}
        run = partial(_substitute, weights=weights, unchanged=unchanged, copies=copies)
        result = source.restated("SubstitutionPass", run, graph_of=self._source)
        is_same = _folded(source).program_digest() == _folded(result).program_digest()
        return result if is_same and result.structure == self.structure else None

    @cached_property
    def _folded(self) -> Named:
        return _by_name(_folded(self._source))

    def counterparts(self, source: SourceModel, fingerprint: Fingerprint) -> dict[int, Weight]:
        """Return the base's value of each constant that may be fed in its place, by slot."""
        named = known(source.candidate).named
        slots = [
            slot
            for slot, (value, role) in enumerate(zip(fingerprint.values, fingerprint.roles, strict=True))
            if role == FREE and slot not in named and not value.is_graph_input
        ]
        if source.structure == self.structure:
            return {slot: self._source.weights[slot] for slot in slots}
        weights = self._folded | _by_name(self._source.fingerprint())
        found = {}
        for slot in slots:
            value = fingerprint.values[slot]
            if _are_equal(known(value.weight), self._folded.get(value.name)):
                found[slot] = self._folded[value.name]
            elif (weight := _fitted(weights.get(value.name), Spelling(value, False), value)) is not None:
                found[slot] = weight
        return found


def _untie(context: PassContext, fingerprint: Fingerprint, copies: dict[str, str]) -> list[Event]:
    """Copy shared weights as training does, so under the same names. `copies` gets the name that each one replaces."""
    shared = [
        value
        for value, weight, role in zip(fingerprint.values, fingerprint.weights, fingerprint.roles, strict=True)
        if role == FREE and weight.dtype in FLOATS and weight.size > 1 and not value.is_graph_input
    ]
    made = insert_constants(context.shapes(), context.numbering, shared, ())
    copies.update({copy.value.name: copy.stands_for or copy.original.name for copy in made})
    return list(copied_events(made, context.numbering, "infer"))


def _substitute(
    context: PassContext, fingerprint: Fingerprint, weights: Named, unchanged: set[str], copies: dict[str, str]
) -> list[Event]:
    """Give each constant the weight that has one of its names, unless that is only what folding makes of the base's."""
    for value, role in zip(fingerprint.values, fingerprint.roles, strict=True):
        names = {spelling.value.name: spelling for spelling in spellings(value)}
        if value.name in copies:  # A weight that stayed tied has only its first name.
            names.setdefault(copies[value.name], Spelling(value, False))
        name = next((name for name in names if name in weights), None)
        if role != FREE or name is None or name in unchanged:
            continue
        weight = _fitted(weights[name], names[name], value)
        if weight is not None:
            lift_constant(context.model, value)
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


def _folded(source: SourceModel) -> Fingerprint:
    model = source.take_context({}).model
    fold(ModelRewrite(model), STANDARD_RULES)
    return Fingerprint(model)
