"""What the compiler makes of a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tracefold.compiler.source import SourceModel
from tracefold.dump.events import PassRecord, RuleHits, events_of
from tracefold.ir.model import Model
from tracefold.passes.defaults import as_adapter_holds
from tracefold.promotion.fingerprint import Fingerprint
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training.records import TrainedParameters
from tracefold.verify.verdict import Verdict
from tracefold.weights.weight import Weight

if TYPE_CHECKING:
    from tracefold.training.step.training_step import Step


@dataclass(kw_only=True, eq=False)
class CompiledModel:
    """One program. All the source models that differ only in promoted constants share it."""

    lazy: LazyProto
    promoted: dict[int, str]  # slot -> input name
    folded_feeds: dict[str, Weight] | None  # With --fold-feeds, each source model is compiled, and gives these.
    takes_adapters: bool
    op_counts: dict[str, int]
    passes: list[PassRecord]
    notes: list[str]
    suggestions: list[str]
    metadata: dict[str, str]  # of the source whose header `lazy` has
    trained: TrainedParameters | None
    step: Step | None
    identity: Model | str  # the graph, until its digest is asked for

    def digest(self) -> str:
        """Ask as late as can be, since writing the weights hashes them on the way. It lets go of the graph."""
        if isinstance(self.identity, Model):
            self.identity = Fingerprint(self.identity).program_digest()
        return self.identity

    def backend_digest(self) -> str:
        """Return the digest of what a backend has to build: under training, the step."""
        return self.step.digest if self.step else self.digest()

    @property
    def backend_file(self) -> LazyProto:
        return self.step.lazy if self.step else self.lazy

    @property
    def rule_hits(self) -> dict[str, int]:
        return {event.rule: event.count for event in events_of(RuleHits, self.passes)}

    def feeds_of(self, source: SourceModel) -> dict[str, Weight]:
        feeds = self.folded_feeds
        if feeds is None:
            feeds = source.feeds | {name: source.weights[slot] for slot, name in self.promoted.items()}
        if self.takes_adapters:
            return {name: as_adapter_holds(weight) for name, weight in feeds.items()}
        return feeds


@dataclass(frozen=True, kw_only=True)
class OutputPaths:
    """Where a model's files go, relative to the report."""

    model: str | None = None
    feeds: str | None = None
    step: str | None = None
    state: str | None = None


@dataclass(kw_only=True)
class Build:
    """One source model, compiled and verified."""

    source: SourceModel
    promoted: Mapping[int, str]  # as it was decided
    compiled: CompiledModel
    verdict: Verdict
    paths: OutputPaths
    size: int  # of the result's files
    log: list[str]  # empty if an earlier model of the call has the same program
    notes: list[str] = field(default_factory=list)
