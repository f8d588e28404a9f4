"""A model as it came, with what is needed to decide about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tracefold.compiler.pipeline import preparation_passes
from tracefold.ir.query import op_counts
from tracefold.options import Options, listed
from tracefold.passes.contract import PassContext, Promotion, run_passes
from tracefold.promotion.fingerprint import Fingerprint
from tracefold.promotion.policy import Candidate, named_slots, variant_key
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.weights.weight import Weight


@dataclass
class _Prepared:
    context: PassContext

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.context.model)


class SourceModel:
    """Passes use up its graph, so that is decoded again whenever it is needed again."""

    def __init__(self, file: ModelFile, options: Options) -> None:
        self.file = file
        self.candidate: Candidate | None = None  # A model that is compared with no other needs none.
        self.weights: list[Weight] = []  # by slot
        self.notes: list[str] = []
        self._options = options
        self._prepared: _Prepared | None = None
        self.op_counts = self._prepare().context.original_op_counts

    @property
    def label(self) -> str:
        return self.file.label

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

    def variant_key(self, promoted: Mapping[int, str]) -> tuple[str, ...]:
        return variant_key(self.candidate.outline, promoted) if self.candidate else ()

    def digest(self) -> str:
        """Return a digest of the structure and of every constant."""
        return self._prepare().fingerprint.program_digest()

    def take_fingerprint(self) -> None:
        """Hash the constants, so that the model can be compared with others."""
        prepared = self._prepare()
        context, fingerprint = prepared.context, prepared.fingerprint
        named, self.notes = named_slots(fingerprint, listed(self._options.promote_input))
        trained = set(context.plan.parameters) if context.plan else set()
        parameters = {slot for slot, value in enumerate(fingerprint.values) if value in trained}
        self.candidate = Candidate(fingerprint.outline(context.numbering), named, parameters.difference(named))
        self.weights = fingerprint.weights

    def drop_graph(self) -> None:
        self._prepared = None

    def take_context(self, promoted: Mapping[int, str]) -> PassContext:
        """Hand over the graph, for passes that are to promote these slots."""
        prepared = self._prepared or self._decode()  # Threads that share a source get a graph each.
        self.drop_graph()
        for slot, name in sorted(promoted.items()):
            prepared.context.promotions.append(Promotion(slot, prepared.fingerprint.values[slot], name))
        return prepared.context

    def _prepare(self) -> _Prepared:
        if self._prepared is None:
            self._prepared = self._decode()
        return self._prepared

    def _decode(self) -> _Prepared:
        model = decode(self.file.lazy, self.label)
        context = PassContext(model, self._options, op_counts(model))
        run_passes(preparation_passes(self._options), context)
        context.number_model()
        return _Prepared(context)
