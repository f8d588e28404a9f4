"""The outcome of a check."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

from tracefold.runtime.feeds import Feed

Status = Literal["passed", "failed", "not verified", "skipped"]
PASSED: Final = "passed"
FAILED: Final = "failed"
NOT_VERIFIED: Final = "not verified"
SKIPPED: Final = "skipped"
Run = tuple[Feed, dict[str, Any]]  # inputs, with the original's outputs


@dataclass(frozen=True)
class Verdict:
    """The status of a check, a sentence on it, and what recovery and later checks need to know."""

    status: Status
    detail: str
    first_run: Run | None = None  # of a pass, unless the model has ops that only stand-ins or a library can run
    steady: bool = True  # whether the original gives those outputs every time
    notes: list[str] = field(default_factory=list)  # warnings for the user
    max_error: float | None = None  # of a pass, on the values that the model is meant for
    may_be_rounding: bool = True  # of a failure: false if it is in one region, so that no later node amplified it
    may_be_rewrite: bool = True  # of a failure: false if it is from before folding, where no rewrite can be undone

    def joined(self, other: Verdict | None) -> Verdict:
        """Return the verdict of this check and another. Both must pass."""
        if other is None or (self.status != PASSED and other.status != FAILED):
            return self
        if other.status != PASSED:
            return other
        errors = [error for error in (self.max_error, other.max_error) if error is not None]
        detail, notes = f"{self.detail}; {other.detail}", [*self.notes, *other.notes]
        run = other.first_run or self.first_run  # A pass that changes the outputs brings the new ones.
        return replace(self, detail=detail, first_run=run, notes=notes, max_error=max(errors, default=None))


OFF = Verdict(SKIPPED, "verification is off")
