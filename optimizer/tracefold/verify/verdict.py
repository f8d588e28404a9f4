"""The outcome of a check."""

from __future__ import annotations

from dataclasses import dataclass, field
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
    status: Status
    detail: str
    runs: list[Run] = field(default_factory=list)
    steady: bool = True  # whether the original gives those outputs every time
    notes: list[str] = field(default_factory=list)  # warnings for the user


OFF = Verdict(SKIPPED, "verification is off")
