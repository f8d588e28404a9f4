"""Decides which probes a model is tried on, within a budget of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import get_args

from tracefold.runtime.feeds import Feed
from tracefold.verify.probes.axes import InputAxis, Role
from tracefold.verify.probes.ladder import ladder
from tracefold.verify.probes.maker import Probe, ProbeMaker, ProbeSizes
from tracefold.verify.probes.values import CannotGuessError, Numbers, Style
from tracefold.verify.request import Request

Attempt = Callable[[Probe], bool]  # runs a probe, and returns whether the original took it
Candidates = Iterator[tuple[ProbeSizes, Style]]
_LONG = (2048, 1024, 512, 256, 128, 96, 64, 48, 32, 24, 16)
_LONG_AUDIO = (64_000, 16_000)
_LONGEST_TABLE = 8192
_LARGE_BATCH = 67
_MOST_AXES_ALONE = 4
_MOST_SIZE_THRESHOLDS = 6
_MOST_TABLES_TRIED = 6
_STRIDE = 3  # through the long lengths


@dataclass(frozen=True)
class Budget:
    """The work that may follow the first probe: a sum for any model, and more for each byte and each first run."""

    base: float
    per_byte: float
    first_runs: float
    first_probe: float = math.inf  # A first probe that would cost more gets a batch of 1.

    def work(self, model_bytes: int, first_cost: int) -> float:
        return max(self.base + self.per_byte * model_bytes, self.first_runs * first_cost)


@dataclass
class Exploration:
    """A record of the probes that were not run, and why."""

    is_only_given: bool = False  # true if the user's files have every input, so that none was generated
    unchecked: list[str] = field(default_factory=list)  # notes on what the user asked for, and did not get
    unaffordable: int = 0  # the probes that the budget had no room for


class Explorer:
    """Chooses probes one after another, going by which of them the original takes."""

    def __init__(self, maker: ProbeMaker, request: Request, attempt: Attempt) -> None:
        self._outcome = Exploration()
        self._maker, self._request, self._attempt = maker, request, attempt
        self._work_left, self._first_probe = 0.0, math.inf
        self._tried: set[object] = set()
        self._base: tuple[ProbeSizes, Style] | None = None  # the first probe that ran, which the others vary

    def explore(self, budget: Budget) -> Exploration:
        """Run all of the user's probes, and then generated ones, the most telling first, while the budget lasts."""
        needed = {value.name for value in self._maker.required}
        given, self._first_probe = self._request.given, budget.first_probe
        self._outcome.is_only_given = bool(given) and all(needed <= feed.keys() for feed in given)
        starts = [self._start(_sizes_of(feed), feed, "the inputs from --inputs") for feed in given]
        if not given:
            starts.append(self._start({}, {}, ""))
        for fixed, flags in self._requested_sizes():
            starts.append(self._start(fixed, {}, flags))
        start = next(filter(None, starts), None)
        if start is None or self._outcome.is_only_given or not (needed or self._maker.defaults):
            return self._outcome
        choice, style = self._base = start
        self._work_left = budget.work(self._maker.costs.weight_bytes, self._maker.cost(choice))
        self._try_all(self._edge_sizes(choice), style)
        self._try_long(choice, style)
        self._try_all(chain(self._thresholds(choice, style), self._extremes(choice, style)), None)
        self._try_all(self._rare_sizes(choice), style)
        return self._outcome

    def explore_empty(self) -> None:
        """Try an empty batch, and each length at 0. These cost less than the first probe, so no budget applies."""
        if self._base is None:
            return
        start, style = self._base
        free = [*start.system.free(Role.BATCH), *start.system.free(Role.LENGTH)]
        for atom in free[:_MOST_AXES_ALONE]:
            self._try(replace(start, exceptions={atom: 0}), style)

    def _requested_sizes(self) -> Iterator[tuple[dict[InputAxis, int], str]]:
        """Yield the sizes that the user named, with their flags.

        The n-th sizes go together; a short list repeats its last.
        """
        shapes, named = self._request.test_shapes, self._request.test_dims
        for turn in range(max(map(len, [*shapes.values(), *named.values()]), default=0)):
            fixed: dict[InputAxis, int] = {}
            flags = []
            for name, sizes in named.items():
                size = sizes[min(turn, len(sizes) - 1)]
                fixed |= {(axis.value.name, axis.index): size for axis in self._maker.axes if axis.name == name}
                flags.append(f"--test-dim {name}={size}")
            for name, listed in shapes.items():
                shape = listed[min(turn, len(listed) - 1)]
                fixed |= {(name, index): size for index, size in enumerate(shape) if size >= 0}
                flags.append(f"--test-shape {name}={','.join(map(str, shape))}")
            yield fixed, " ".join(flags)

    def _start(self, fixed: Mapping[InputAxis, int], given: Feed, asked_as: str) -> tuple[ProbeSizes, Style] | None:
        """Return the first sizes and style at which the original runs, if any."""
        is_complete = bool(given) and all(value.name in given for value in self._maker.required)
        for rung, (choice, style) in enumerate(ladder(self._maker, fixed)):
            is_costly = self._first_probe < math.inf and self._maker.cost(choice) > self._first_probe
            choice = replace(choice, given=given, batch=1 if fixed or is_costly else choice.batch)
            try:
                probe = self._maker.make(choice, style)
            except CannotGuessError as error:
                if rung == 0 and (given or not asked_as):
                    raise
                if rung == 0:
                    self._outcome.unchecked.append(f"{asked_as} was not checked, as {error}")
                    return None
                continue
            if probe is not None and self._attempt(replace(probe, is_asked_for=bool(asked_as))):
                self._tried.add(_key(choice, style))
                return choice, style
            if is_complete:
                break
        if asked_as:
            self._outcome.unchecked.append(f"the original does not run with {asked_as}, so that was not checked")
        return None

    def _try_all(self, candidates: Candidates, safe_style: Style | None) -> None:
        """Try each candidate that the budget allows. One that is refused gets another try in the `safe_style`."""
        for choice, style in candidates:
            if self._maker.cost(choice) > self._work_left:
                self._outcome.unaffordable += 1
            elif not self._try(choice, style) and safe_style is not None:
                self._try(choice, safe_style)

    def _try(self, choice: ProbeSizes, style: Style) -> bool:
        key = _key(choice, style)
        if key in self._tried:
            return True
        self._tried.add(key)
        try:
            probe = self._maker.make(choice, style)
        except CannotGuessError:
            return False
        if probe is None or not self._attempt(probe):
            return False
        self._work_left -= probe.cost
        return True

    def _edge_sizes(self, start: ProbeSizes) -> Candidates:
        system = start.system
        is_small = start.length < 16
        yield replace(start, batch=1), Style("positive", ("left",), turn=1, optionals=self._maker.has_optionals())
        if is_small:
            yield replace(start, batch=1, length=1, step=0, past=1), Style(turn=2)
        if system.free(Role.PAST):  # A merged decoder has a flag, which the two turns set both ways.
            yield replace(start, past=0), Style(turn=0)
            yield replace(start, past=0), Style(turn=1)
        longer = start.length + 6 if start.step else 2 * start.length
        yield replace(start, batch=3, length=longer, past=4), Style(paddings=("none", "all", "holes"), turn=3)
        for turn, atom in enumerate(system.free(Role.LENGTH)[:_MOST_AXES_ALONE]):
            size = 1 if is_small else 2 * start.length
            yield replace(start, batch=4, exceptions={atom: size}), Style(paddings=("none",), turn=4 + 2 * turn)

    def _try_long(self, start: ProbeSizes, style: Style) -> None:
        """Try the longest length that half of the budget allows and the original takes, at a batch of 1."""
        allowance = self._work_left / 2
        lengths = [length for length in self._long_lengths() if length > start.length]
        for role in filter(start.system.free, (Role.LENGTH, Role.PAST)):
            affordable = [each for each in lengths if self._maker.cost(_lengthened(start, role, each)) <= allowance]
            if lengths and not affordable:
                self._outcome.unaffordable += 1
            for length in self._fallbacks(affordable):
                if self._try(_lengthened(start, role, length), replace(style, paddings=("holes",))):
                    break

    def _table_lengths(self) -> set[int]:
        clues = self._maker.clues
        lengths = {length for length in clues.caps | clues.table_lengths if _LONG[-1] <= length <= _LONGEST_TABLE}
        return lengths | {length - 2 for length in lengths}  # Some tables keep two rows for padding.

    def _long_lengths(self) -> list[int]:
        tables = self._table_lengths()
        lengths = {*_LONG, *tables, *(_LONG_AUDIO if self._maker.has_waveform() else ())}
        longest = max(self._maker.clues.caps & tables, default=max(lengths))
        return sorted((length for length in lengths if length <= longest), reverse=True)

    def _fallbacks(self, lengths: list[int]) -> list[int]:
        """Return the lengths to try, the longest first: those of tables, and every few of the others."""
        tables = [length for length in lengths[1:] if length in self._table_lengths()]
        return sorted({*lengths[::_STRIDE], *tables[:_MOST_TABLES_TRIED]}, reverse=True)

    def _thresholds(self, start: ProbeSizes, style: Style) -> Candidates:
        """Yield probes on both sides of each constant that a size or a value is compared with."""
        clues = self._maker.clues
        free = [*start.system.roles][:_MOST_AXES_ALONE]
        for limit in [limit for limit in clues.size_thresholds if limit > 1][:_MOST_SIZE_THRESHOLDS]:
            for atom in free:
                for size in (limit + 1, limit, limit - 1):
                    yield replace(start, exceptions={atom: size}), style
        for name, numbers in clues.thresholds.items():
            for number in numbers:
                margin = 1 if isinstance(number, int) else abs(number) / 2 + 0.5
                for fill in (number, number + margin, number - margin):
                    yield start, replace(style, filled=(name, fill))

    def _extremes(self, start: ProbeSizes, style: Style) -> Candidates:
        tables, shapes = self._maker.clues.table_sizes, self._maker.clues.shapes
        inputs = [value for value in self._maker.required if "mask" not in value.name.lower()]
        if any(value.name not in tables and shapes[value].dtype.name != "BOOL" for value in inputs):
            for numbers in get_args(Numbers)[2:]:
                yield start, replace(style, numbers=numbers)

    def _rare_sizes(self, start: ProbeSizes) -> Candidates:
        if start.system.free(Role.BATCH):
            yield replace(start, batch=_LARGE_BATCH), Style(turn=5)
        if start.system.free(Role.LENGTH):  # even and equal lengths, then consecutive ones
            yield replace(start, length=start.length + 3, step=0), Style("positive", turn=6)
            yield replace(start, length=start.length + 4, step=1), Style("positive", turn=7)
        loose = self._maker.system(_sizes_of(start.given), self._maker.fewest_ties)
        if len(loose.roles) > len(start.system.roles):
            yield replace(start, system=loose, step=1), Style()
            last = [*loose.roles][-1]
            yield replace(start, system=loose, step=0, exceptions={last: 1}), Style()


def _key(choice: ProbeSizes, style: Style) -> object:
    return tuple(choice.system.sizes(choice.free_sizes()).values()), style


def _sizes_of(feed: Feed) -> dict[InputAxis, int]:
    shapes = {name: getattr(value, "shape", ()) for name, value in feed.items()}
    return {(name, index): size for name, shape in shapes.items() for index, size in enumerate(shape)}


def _lengthened(start: ProbeSizes, role: Role, total: int) -> ProbeSizes:
    """Return sizes at which the past and the new tokens together make up a total length."""
    if role is Role.PAST:
        return replace(start, batch=1, step=0, length=1, past=total - 1)
    past = start.past if start.system.free(Role.PAST) else 0
    return replace(start, batch=1, step=0, length=total - past)
