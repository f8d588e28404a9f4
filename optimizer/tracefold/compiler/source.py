"""A model as it came, with what is needed to decide about it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from tracefold.compiler.pipeline import analysis_passes, preparation_passes
from tracefold.dump.events import Event, PassRecord
from tracefold.ir.query import op_counts
from tracefold.options import Options, listed
from tracefold.passes.contract import Pass, PassContext, Promotion, run_passes
from tracefold.promotion.fingerprint import Fingerprint, constant_outline
from tracefold.promotion.outline import FREE, Outline
from tracefold.promotion.policy import Candidate, named_slots, require_named_constants, variant_key
from tracefold.report.records import SizesEntry
from tracefold.shapes.facts import known
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile
from tracefold.storage.siblings import initializers
from tracefold.weights.weight import Weight

# A pass that rewrites a model so that it has the structure of others. The fingerprint gives it the constants by slot.
RestatingPass = Callable[[PassContext, Fingerprint], Sequence[Event]]


@dataclass
class _Prepared:
    context: PassContext

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.context.model)


@dataclass(frozen=True)
class _Restatement:
    """A model as the preparation passes and the restating passes left it."""

    lazy: LazyProto
    records: list[PassRecord]
    notes: list[str]


class SourceModel:
    """Passes use up its graph, so that is decoded again whenever it is needed again."""

    def __init__(self, file: ModelFile, options: Options) -> None:
        self.file = file
        self.candidate: Candidate | None = None  # A model that is compared with no other needs none.
        self.weights: list[Weight] = []  # by slot
        self.notes: list[str] = []
        self.feeds: dict[str, Weight] = {}  # for the inputs that restating has added
        self.defaults: dict[str, Weight] = {}  # the values of those inputs with which the model is its base
        self.changes: list[str] = []  # If restating is why it needs a compile, these are the reasons.
        self.sizes: SizesEntry | None = None  # if --promote-shapes has made some dynamic
        self._options = options
        self._initializer_slots: dict[str, int] = {}  # of the main graph, by name
        self._unrestated: SourceModel | None = None
        self._restatement: _Restatement | None = None
        model = decode(file.lazy, file.label)
        self.op_counts = op_counts(model)
        self._prepared: _Prepared | None = self._run_first_passes(PassContext(model, options, self.op_counts))

    @property
    def as_given(self) -> SourceModel:
        """The model before it was restated."""
        return self._unrestated or self

    @property
    def is_restated(self) -> bool:
        return self._restatement is not None

    @cached_property
    def reference(self) -> ModelFile:
        """What the result is verified against: the original, with the edits that the user asked for."""
        passes = preparation_passes(self._options)
        while passes and not passes[-1].edits:
            passes.pop()
        return self._after(passes)

    def around(self, edit: Pass) -> tuple[ModelFile, ModelFile]:
        """Return the model as one of the preparation passes finds it, and as it leaves it."""
        passes = preparation_passes(self._options)
        index = passes.index(edit)
        return self._after(passes[:index]), self._after(passes[: index + 1])

    def _after(self, passes: Sequence[Pass]) -> ModelFile:
        if not passes:
            return self.file
        context = PassContext(decode(self.file.lazy, self.label), self._options, self.op_counts)
        run_passes(passes, context)
        return ModelFile(encode(context.model), self.label)

    @property
    def label(self) -> str:
        return self.file.label

    @property
    def outline(self) -> Outline:
        return known(self.candidate).outline

    @property
    def structure(self) -> str:
        return self.candidate.outline.structure if self.candidate else ""

    @property
    def producer(self) -> str:
        proto = self.file.lazy.proto
        return f"{proto.producer_name} {proto.producer_version}".strip()

    @property
    def metadata(self) -> dict[str, str]:
        proto = self.file.lazy.proto
        metadata = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
        if proto.doc_string:
            metadata["doc_string"] = proto.doc_string
        return metadata

    def variant_key(self, promoted: Container[int]) -> tuple[str, ...]:
        return variant_key(self.candidate.outline, promoted) if self.candidate else ()

    def fingerprint(self) -> Fingerprint:
        """Its graph is for reading only, and is kept until `drop_graph`."""
        return self._prepare().fingerprint

    def digest(self) -> str:
        """Return a digest of the structure and of every constant."""
        return self.fingerprint().program_digest()

    def take_fingerprint(self) -> None:
        """Hash the constants, so that the model can be compared with others."""
        prepared, patterns = self._prepare(), listed(self._options.promote_input)
        context, fingerprint = prepared.context, prepared.fingerprint
        if self._restatement is None:
            require_named_constants(fingerprint, patterns)
        named, notes = named_slots(fingerprint, patterns)
        self.notes = list(dict.fromkeys([*self.notes, *notes]))
        trained = set(context.plan.parameters) if context.plan else set()
        parameters = {slot for slot, value in enumerate(fingerprint.values) if value in trained}
        self.candidate = Candidate(fingerprint.outline(context.numbering), named, parameters.difference(named))
        self.weights = fingerprint.weights
        stored = set(context.model.graph.initializers.values())
        self._initializer_slots = {value.name: slot for slot, value in enumerate(fingerprint.values) if value in stored}

    def sibling(self, file: ModelFile) -> SourceModel | None:
        """Fingerprint a file that has this one's skeleton, without decoding it. None if its structure differs."""
        candidate = known(self.candidate)
        weights, constants = list(self.weights), list(candidate.outline.constants)
        for name, weight in initializers(file).items():
            slot = self._initializer_slots.get(name)
            if slot is None:  # Nothing reads it.
                continue
            weights[slot] = weight
            if weight.digest() == constants[slot].digest:
                continue
            if constants[slot].role != FREE:
                return None
            constants[slot] = constant_outline(name, weight, FREE)
        result = copy(self)
        result.file, result.weights, result.notes = file, weights, list(self.notes)
        result.candidate = replace(candidate, outline=replace(candidate.outline, constants=constants))
        return result

    def restated(self, name: str, run: RestatingPass, graph_of: SourceModel | None = None) -> SourceModel:
        """Return a model that computes the same as this one, from the graph that a pass makes of it.

        The pass may start from the graph of another model. The result is still verified against this one's file.
        """
        prepared = (graph_of or self)._take_prepared()
        context = prepared.context
        if graph_of is not None:
            _take_description(context.model.header, self.file.lazy.proto)
        context.records.append(PassRecord(name, list(run(context, prepared.fingerprint)), None, False))
        result = self._with(_Restatement(encode(context.model), context.records, context.notes), context.feeds)
        result.take_fingerprint()
        result.drop_graph()
        return result

    def restated_like(self, other: SourceModel, feeds: Mapping[str, Weight]) -> SourceModel:
        """Return this model as the very graph that another was restated as, with feeds of its own."""
        assert other._restatement is not None
        result = self._with(other._restatement, feeds)
        result.candidate, result.weights = other.candidate, other.weights
        return result

    def with_warning(self, text: str) -> SourceModel:
        """Return this model with a note, which is also the reason for its compile."""
        result = self._with(self._restatement, {})
        result.notes.append(text)
        result.changes.append(text)
        return result

    def _with(self, restatement: _Restatement | None, feeds: Mapping[str, Weight]) -> SourceModel:
        result = copy(self)
        result._unrestated, result._restatement, result._prepared = self.as_given, restatement, None
        result.notes, result.changes, result.feeds = list(self.notes), list(self.changes), {**self.feeds, **feeds}
        return result

    def drop_graph(self) -> None:
        self._prepared = None

    def take_context(self, promoted: Mapping[int, str]) -> PassContext:
        """Hand over the graph, for passes that are to promote these slots."""
        prepared = self._take_prepared()
        context, named = prepared.context, self.candidate.named if self.candidate else []
        context.feeds, context.defaults = dict(self.feeds), self.defaults
        for slot, name in sorted(promoted.items()):
            context.promotions.append(Promotion(slot, prepared.fingerprint.values[slot], name, slot in named))
        return context

    def _take_prepared(self) -> _Prepared:
        prepared = self._prepared or self._decode()  # Threads that share a source get a graph each.
        self.drop_graph()
        return prepared

    def _prepare(self) -> _Prepared:
        if self._prepared is None:
            self._prepared = self._decode()
        return self._prepared

    def _decode(self) -> _Prepared:
        lazy = (self._restatement or self.file).lazy
        return self._run_first_passes(PassContext(decode(lazy, self.label), self._options, self.op_counts))

    def _run_first_passes(self, context: PassContext) -> _Prepared:
        if self._restatement is None:
            run_passes(preparation_passes(self._options), context)
        else:
            context.records += self._restatement.records
            context.notes += self._restatement.notes
        run_passes(analysis_passes(self._options), context)
        context.number_model()
        return _Prepared(context)


def _take_description(header: onnx.ModelProto, proto: onnx.ModelProto) -> None:
    """Make a header say of its model what another's does."""
    for name in ("doc_string", "domain", "model_version", "producer_name", "producer_version"):
        header.ClearField(name)
        if proto.HasField(name):
            setattr(header, name, getattr(proto, name))
    del header.metadata_props[:]
    header.metadata_props.extend(proto.metadata_props)
