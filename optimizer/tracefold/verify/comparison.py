"""What the check of a pass is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracefold.events import PassRecord
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.runtime.feeds import Feed
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.verify.request import Request, fitting_part
from tracefold.verify.verdict import Verdict
from tracefold.weights.weight import Weight


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One variant's model before and after a pass."""

    before: ModelFile  # with the variant's feeds baked in
    after: ModelFile  # as it was read back, if no other check follows
    request: Request  # what the user asks of checks, fitted to the finished model
    feeds: Mapping[str, Weight] = field(default_factory=dict)  # the variant's values of the bound inputs of `after`
    state: Mapping[str, Weight] = field(default_factory=dict)  # if `after` is a training step
    records: Sequence[PassRecord] = ()  # of the passes so far
    earlier: Verdict | None = None  # of the variant's other checks so far

    def arrays(self) -> Feed:
        return {name: weight.numpy() for name, weight in self.feeds.items()}

    def request_for(self, model: ModelFile) -> Request:
        """Return the request without the inputs and sizes that a later edit has made possible."""
        return fitting_part(self.request, model.lazy.proto.graph)

    def is_unchanged(self) -> bool:
        """Return whether both models have the same nodes, constants and interface."""
        first, second = (Fingerprint(decode(file.lazy)).program_digest() for file in (self.before, self.after))
        return first == second
