"""The models of one call, and the decision of what to promote in each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx

from tracefold.build import Loaded
from tracefold.options import Options, listed
from tracefold.passes.driver import rounding_rules
from tracefold.passes.promote import chosen_by_hand
from tracefold.programs import reasons
from tracefold.programs.memory import Memory, input_name, variant
from tracefold.programs.outline import Outline
from tracefold.storage.reader import ModelLike, Stored, read_model
from tracefold.storage.weights import Weight


class Arrival:
    """One model as it came. Only the sole model of a call keeps its graph until the passes want it."""

    def __init__(self, source: ModelLike, options: Options, alone: bool) -> None:
        self.stored: Stored = read_model(source)
        self.options = options
        loaded = Loaded(self.stored, options)
        self._loaded = loaded if alone else None
        self.ops = loaded.ops
        self.outline: Outline | None = None
        self.weights: list[Weight] = []
        self.by_hand: list[int] = []
        self.parameters: set[int] = set()
        self.notes: list[str] = []
        if not alone or options.promote or options.promote_input or options.history is not None:
            signature = loaded.signature
            self.outline, self.weights = signature.outline(loaded.numbering), signature.weights
            self.by_hand, self.notes = chosen_by_hand(signature, listed(options.promote_input))
            trained = set(loaded.plan.parameters if loaded.plan else ())
            self.parameters = {slot for slot, value in enumerate(signature.values) if value in trained}
            self.parameters -= set(self.by_hand)

    def load(self) -> Loaded:
        loaded, self._loaded = self._loaded, None
        return loaded or Loaded(self.stored, self.options)

    def keep_rounding(self, culprits: Sequence[str]) -> None:
        """Skip the rules that change rounding from now on."""
        self.options = replace(self.options, skip_rule=sorted(self.options.skipped_rules | rounding_rules()))
        self.notes.append(f"verification failed with {', '.join(culprits)}, so rules that change rounding were skipped")

    @property
    def structure(self) -> str:
        return "" if self.outline is None else self.outline.structure

    def variant(self, promoted: dict[int, str]) -> tuple[str, ...]:
        return () if self.outline is None else variant(self.outline, promoted)

    @property
    def producer(self) -> str:
        proto = self.stored.skeleton.proto
        return f"{proto.producer_name} {proto.producer_version}".strip()

    @property
    def metadata(self) -> dict[str, str]:
        proto: onnx.ModelProto = self.stored.skeleton.proto
        notes = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
        return notes | ({"doc_string": proto.doc_string} if proto.doc_string else {})


@dataclass
class Decision:
    promoted: dict[int, str] = field(default_factory=dict)
    changes: list[str] = field(default_factory=lambda: [reasons.FIRST])


def decide_one(arrival: Arrival, options: Options, memory: Memory) -> Decision:
    """Decide from the models that `memory` has seen so far."""
    if arrival.outline is None:
        return Decision()
    record, changes = memory.observe(arrival.outline, options.promotes_changes, arrival.by_hand, arrival.parameters)
    if options.promotes_changes:
        return Decision({slot: n for slot, n in record.promoted.items() if slot not in arrival.parameters}, changes)
    promoted: dict[int, str] = {}
    for slot in arrival.by_hand:
        promoted[slot] = input_name(arrival.outline, slot, promoted.values())
    return Decision(promoted, changes)


def decide_together(arrivals: Sequence[Arrival], options: Options, memory: Memory) -> list[Decision]:
    """Give every model of a structure what the last of them would get, so that they are one program."""
    decisions = [decide_one(arrival, options, memory) for arrival in arrivals]
    if options.promotes_changes:
        last = {arrival.structure: decision for arrival, decision in zip(arrivals, decisions, strict=True)}
        first: dict[str, Decision] = {}
        for arrival, decision in zip(arrivals, decisions, strict=True):
            decision.promoted = last[arrival.structure].promoted
            leader = first.setdefault(arrival.structure, decision)
            leader.changes = leader.changes or decision.changes  # It may compile for the sake of a later one.
    return decisions
