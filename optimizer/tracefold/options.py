"""The options of a run. Each has the name of its command-line flag."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from tracefold.errors import OptionError
from tracefold.limits import GIB, KIB

if TYPE_CHECKING:
    import numpy.typing as npt

Policy = Literal["fuse", "pool"]
Loss = Literal["mse", "cross-entropy", "bce", "output"]
Optimizer = Literal["sgd", "adam", "adamw", "none"]
PathLike = str | os.PathLike[str]
ArraysLike: TypeAlias = "PathLike | Mapping[str, npt.ArrayLike]"
Patterns = str | Sequence[str]


def parse_size(size: int | str) -> int:
    """Read a number of bytes. KB, MB and GB are powers of 1000; KiB and a bare K, and so on, of 1024."""
    text = re.sub(r"(?<=\d)[_,](?=\d{3}(\D|$))", "", str(size).strip().lower())
    found = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?", text)
    if not found:
        raise OptionError(f"{size!r} is not a size", hint="Write it like 4096, 10MB or '10 MiB'.")
    number, prefix, unit = found.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def listed(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def check(holds: bool, problem: str, hint: str = "") -> None:
    if not holds:
        raise OptionError(problem, hint=hint)


def check_range(name: str, value: float | None, least: float, most: float = math.inf, above: bool = False) -> None:
    if value is not None:
        wanted = f"{'above' if above else 'at least'} {least:g}" + (f" and at most {most:g}" if most < math.inf else "")
        fits = math.isfinite(value) and least <= value <= most and not (above and value == least)
        check(fits, f"{flag(name)} must be {wanted}, not {value}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    loss: Loss = "mse"
    optimizer: Optimizer = "sgd"
    output_name: str | None = None
    trainable: Patterns = ()
    freeze: Patterns = ()
    lr: float | None = None
    lr_decay: float = 1.0
    momentum: float = 0.0
    weight_decay: float | None = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        check(self.loss in get_args(Loss), f"--loss must be one of {', '.join(get_args(Loss))}")
        check(self.optimizer in get_args(Optimizer), f"--optimizer must be one of {', '.join(get_args(Optimizer))}")
        check_range("lr", self.lr, 0)
        check_range("lr_decay", self.lr_decay, 0, 1, above=True)
        check_range("momentum", self.momentum, 0, 1)
        check_range("weight_decay", self.weight_decay, 0)
        check_range("clip_norm", self.clip_norm, 0, above=True)
        check(not self.momentum or self.optimizer == "sgd", "--momentum goes with --optimizer sgd only")
        check(not self.weight_decay or self.optimizer != "none", "--weight-decay needs an optimizer")

    def step_size(self, step: int) -> float:
        first = (0.01 if self.optimizer == "sgd" else 0.001) if self.lr is None else self.lr
        return first * self.lr_decay**step

    @property
    def decay(self) -> float:
        return (0.01 if self.optimizer == "adamw" else 0.0) if self.weight_decay is None else self.weight_decay


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """`inputs`, and each name in `test_shape` and `test_dim`, takes one value or a list of them."""

    inputs: ArraysLike | Sequence[ArraysLike] | None = None
    test_shape: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] = field(default_factory=dict)
    test_dim: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    custom_ops: PathLike | None = None
    rtol: float | None = None
    atol: float = 0.0

    def __post_init__(self) -> None:
        check_range("rtol", self.rtol, 0)
        check_range("atol", self.atol, 0)
        for name, sizes in self.test_dims.items():
            check(bool(sizes), f"--test-dim {name} has no size")
            for size in sizes:
                check_range(f"test_dim {name}", size, 0, 2**62)
        for name, shapes in self.test_shapes.items():
            for size in chain.from_iterable(shapes):
                check(-1 <= size < 2**62, f"--test-shape {name}: {size} is not a size", "Use -1 for any size.")

    @property
    def given_inputs(self) -> list[ArraysLike]:
        if self.inputs is None:
            return []
        if isinstance(self.inputs, Sequence) and not isinstance(self.inputs, str):
            return list(self.inputs)
        return [self.inputs]

    @property
    def test_shapes(self) -> dict[str, list[list[int]]]:
        return {name: _as_shapes(given) for name, given in self.test_shape.items()}

    @property
    def test_dims(self) -> dict[str, list[int]]:
        return {name: list(given) if isinstance(given, Sequence) else [given] for name, given in self.test_dim.items()}


def _as_shapes(given: Sequence[Any]) -> list[list[int]]:
    is_list_of_shapes = len(given) > 0 and isinstance(given[0], Sequence)
    return [list(shape) for shape in given] if is_list_of_shapes else [list(given)]


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions, VerifyOptions):
    fold: bool = True
    fold_policy: Policy = "fuse"
    skip_op: Patterns = ()
    skip_rule: Patterns = ()
    max_growth: int | str | None = None
    input_shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dim: Mapping[str, int] = field(default_factory=dict)
    promote: bool | None = None
    promote_input: Patterns = ()
    history: str | os.PathLike[str] | None = None
    max_compiles: int | None = None
    insert_constants: bool | None = None
    keep_tied: Patterns = ()
    train: bool = False
    step: bool = True
    steps: int = 1
    verify: bool | None = None  # None verifies where it can; True also fails where it cannot

    def __post_init__(self) -> None:
        TrainingOptions.__post_init__(self)
        VerifyOptions.__post_init__(self)
        check(self.fold_policy in get_args(Policy), "--fold-policy must be fuse or pool")
        check_range("max_growth", self.growth_limit, 0)
        check_range("max_compiles", self.max_compiles, 0)
        check_range("steps", self.steps, 1)
        for name, size in self.dim.items():
            check_range(f"dim {name}", size, 0, 2**62)
        check(self.promote is not False or not self.promote_input, "--promote-input contradicts --no-promote")
        for option in fields(TrainingOptions):
            is_default = getattr(self, option.name) in (option.default, [])
            check(self.train or is_default, f"{flag(option.name)} needs --train")
        check(self.train or self.steps == 1, "--steps needs --train")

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
        return self.history is not None if self.promote is None else self.promote

    @property
    def inserts(self) -> bool:
        return self.train if self.insert_constants is None else self.insert_constants


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What only `tracefold train` takes."""

    epochs: int
    batch_size: int | None
    seed: int
    promote: bool  # whether the step size is an input

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1)
        check_range("batch_size", self.batch_size, 1)
        check_range("seed", self.seed, 0)
