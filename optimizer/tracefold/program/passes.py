"""What a pass is, and how it says how it is checked.

The modules that declare options import this one, so it loads nothing that `--help` should not wait for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias

from tracefold.events import Event
from tracefold.options import PathLike

if TYPE_CHECKING:
    from tracefold.program.program import Program
    from tracefold.program.variant import Variant
    from tracefold.verify.comparison import Comparison
    from tracefold.verify.verdict import Verdict


class Equivalence(Enum):
    """The check of passes that keep a model's results. One comparison of regions covers a run of such passes."""

    SAME_RESULTS = "on every input that the model took"
    SAME_AT_FIXED_SIZES = "at the input sizes that are left"


SAME_RESULTS, SAME_AT_FIXED_SIZES = Equivalence
# A function compares the model before and after its pass. It returns None if there was nothing to compare.
Check: TypeAlias = "Equivalence | Callable[[Comparison], Verdict | None]"


@dataclass(frozen=True)
class Pass:
    """A named function that changes a program in place and yields events. Its options are bound already."""

    name: str
    run: Callable[[Program], Iterable[Event]]
    check: Check | None = SAME_RESULTS  # None if it changes nothing that runs; the check before it then covers it
    keeps_shapes: bool = False  # whether `Program.shapes` is still right afterwards
    also_on_step: bool = False  # for the emit stage: whether the training step gets it too
    log_tag: str | None = None  # The log shows only passes that have one.
    logged_when_idle: bool = False


@dataclass(frozen=True)
class Merge:
    """A step that looks at all variants of a call, and at the history, and gives them as few programs as it can."""

    run: Callable[..., Sequence[Variant]]  # of the variants, the `History`, and one more variant for each of `reads`
    reads: Sequence[PathLike] = ()  # further models, which get the same edits
    rewrites: bool = True  # whether it changes graphs. A variant that then fails verification does without it.


@dataclass(frozen=True)
class Pipeline:
    """The passes of one call, by stage."""

    edit: Sequence[Pass] = ()  # for each source: they make the model that the user asked for
    merge: Sequence[Merge] = ()  # for all variants together
    optimize: Sequence[Pass] = ()  # for each program
    differentiate: Sequence[Pass] = ()  # for a copy of the optimized program, which becomes its training step
    emit: Sequence[Pass] = ()  # for each program, just before it is written
