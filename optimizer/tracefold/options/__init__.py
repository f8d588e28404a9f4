"""The options of a run. Each has the name of its command-line flag."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, get_args

from tracefold.limits import GIB, KIB
from tracefold.options.cleanup import CleanupOptions
from tracefold.options.training import LoopOptions, Loss, Optimizer, Pool, Schedule, TrainingOptions
from tracefold.options.values import ArraysLike, PathLike, Patterns, check, check_range, flag, listed, parse_size
from tracefold.options.verification import VerifyOptions

__all__ = [
    "ArraysLike",
    "FeedsFormat",
    "LoopOptions",
    "Loss",
    "Optimizer",
    "Options",
    "PathLike",
    "Patterns",
    "Policy",
    "Pool",
    "Schedule",
    "TrainingOptions",
    "VerifyOptions",
    "check",
    "check_range",
    "flag",
    "listed",
    "parse_size",
]

Policy = Literal["fuse", "pool"]
FeedsFormat = Literal["npz", "safetensors", "adapter"]


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions, VerifyOptions, CleanupOptions):
    fold: bool = True
    fold_policy: Policy = "fuse"
    skip_op: Patterns = ()
    skip_rule: Patterns = ()
    max_growth: int | str | None = None
    input_shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dim: Mapping[str, int] = field(default_factory=dict)
    dynamic_batch: bool = False
    batch_axis: Mapping[str, int] = field(default_factory=dict)
    promote: bool | None = None
    promote_shapes: bool = False
    base: PathLike | None = None
    fold_feeds: bool = False
    feeds_format: FeedsFormat = "npz"
    promote_input: Patterns = ()
    history: PathLike | None = None
    max_compiles: int | None = None
    insert_constants: bool | None = None
    keep_tied: Patterns = ()
    legacy_run: bool = False  # not a flag: true when `train` goes on from a checkpoint of version 1 or 2
    train: bool = False
    step: bool = True
    steps: int = 1
    verify: bool | None = None  # None verifies where it can; True also fails where it cannot

    def __post_init__(self) -> None:
        TrainingOptions.__post_init__(self)
        VerifyOptions.__post_init__(self)
        CleanupOptions.__post_init__(self)
        check(self.fold_policy in get_args(Policy), "--fold-policy must be fuse or pool")
        check_range("max_growth", self.growth_limit, 0)
        check_range("max_compiles", self.max_compiles, 0)
        check_range("steps", self.steps, 1)
        for name, size in self.dim.items():
            check_range(f"dim {name}", size, 0, 2**62)
        check(self.dynamic_batch or not self.batch_axis, "--batch-axis needs --dynamic-batch")
        check(not (self.train and self.float16), "--float16 does not go with --train", "Train first, then convert.")
        self._check_promotion()
        defaults = TrainingOptions()
        for option in reversed(fields(TrainingOptions)):  # The loss may follow from later ones.
            value = getattr(self, option.name)
            is_default = value is False or value in (getattr(defaults, option.name), [])
            check(self.train or is_default, f"{flag(option.name)} needs --train")
        check(self.train or self.steps == 1, "--steps needs --train")

    def _check_promotion(self) -> None:
        formats = get_args(FeedsFormat)
        check(self.feeds_format in formats, f"--feeds-format must be one of {', '.join(formats)}")
        for name in ("promote_input", "promote_shapes", "base", "fold_feeds"):
            check(self.promote is not False or not getattr(self, name), f"{flag(name)} contradicts --no-promote")
        check(self.fold or not self.fold_feeds, "--fold-feeds contradicts --no-fold")
        check(not self.fold_feeds or self.promotes, "--fold-feeds needs --promote or --history")
        check(not (self.train and self.base), "--base does not go with --train", "Train first, then pass the results.")
        check(
            not (self.train and self.promote_shapes),
            "--promote-shapes does not go with --train",
            "Use --dynamic-batch.",
        )
        if self.feeds_format == "adapter" and self.base is not None:
            check(not self.fold_feeds, "--feeds-format adapter with --base does not go with --fold-feeds")
        if self.feeds_format == "adapter" and self.history is not None:
            hint = "Without an adapter the program runs as the base, which must be the same in every run."
            check(self.base is not None, "--feeds-format adapter with --history needs --base", hint)

    @property
    def growth_limit(self) -> int:
        if self.max_growth is None:
            return GIB if self.fold_policy == "pool" else 4 * KIB
        return parse_size(self.max_growth)

    @property
    def fixes_sizes(self) -> bool:
        return bool(self.input_shape or self.dim)

    @property
    def skipped_rules(self) -> frozenset[str]:
        return frozenset(name.replace("-", "_") for name in listed(self.skip_rule))

    @property
    def promotes_changes(self) -> bool:
        """Whether constants that differ between models become inputs."""
        if self.promote is None:
            return self.history is not None or self.base is not None or self.promote_shapes
        return self.promote

    @property
    def promotes(self) -> bool:
        return self.promotes_changes or bool(self.promote_input)

    @property
    def inserts(self) -> bool:
        """Whether any shared constant is copied. Training, by default, copies those that only an exporter tied."""
        return self.train if self.insert_constants is None else self.insert_constants
