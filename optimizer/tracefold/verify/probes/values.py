"""Fills inputs of given sizes with values."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

from tracefold.limits import GENERATED_BYTES
from tracefold.shapes.fallback import read_type
from tracefold.shapes.text import type_text
from tracefold.verify.probes.axes import InputAxis
from tracefold.verify.probes.clues import Clues
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

Numbers = Literal["normal", "positive", "negative", "large", "huge", "tiny", "zeros"]
Padding = Literal["right", "left", "none", "holes", "all"]  # of one row of a mask

_FACTORS = {"large": 30.0, "huge": 3e3, "tiny": 1e-4, "zeros": 0.0}
_INTEGER_RANGES = {"negative": (-9, 0), "large": (1, 100), "huge": (100, 1000), "tiny": (0, 2), "zeros": (0, 1)}
_RANKS = (2, 1, 4, 3, 0)  # tried in turn for an input that declares none
_MOST_AXES = 32


class CannotGuessError(Exception):
    """An error for inputs that cannot be generated."""


@dataclass(frozen=True)
class Style:
    """The kind of values that a probe has."""

    numbers: Numbers = "normal"
    paddings: tuple[Padding, ...] = ("right", "left", "none", "holes")  # for one row of a mask after another
    turn: int = 0  # picks the values of flags and of small integers
    optionals: bool = False  # true if defaults are overridden, and inputs of an optional type are left out
    filled: tuple[str, float] | None = None  # an input that has one number throughout

    @property
    def is_scaled(self) -> bool:
        return self.numbers not in ("normal", "positive")

    @property
    def is_extreme(self) -> bool:
        """Whether rounding may count for more than on the values that a model is meant for."""
        return self.is_scaled or self.filled is not None


@dataclass(frozen=True)
class InputSizes:
    """The size of each dynamic axis in one probe."""

    by_axis: Mapping[InputAxis, int]
    rows: int  # `rows` and `length` are for inputs that are no plain tensors, or that declare no rank
    length: int


class ValueMaker:
    """Makes the inputs of one probe."""

    def __init__(self, clues: Clues, sizes: InputSizes, style: Style, seed: int) -> None:
        self._clues, self._sizes, self._style = clues, sizes, style
        self._rng = np.random.default_rng(seed)
        self._bytes = 0
        self._flags = 0

    def make(self, name: str, kind: onnx.TypeProto) -> Any:
        if kind.HasField("optional_type"):
            return None if self._style.optionals else self.make(name, kind.optional_type.elem_type)
        if kind.HasField("sequence_type"):
            return [self.make(name, kind.sequence_type.elem_type) for _ in range(self._sizes.rows)]
        if kind.HasField("map_type"):
            return {key: self._rng.standard_normal() for key in self._keys(name, kind)}
        dtype, declared, _ = read_type(kind)
        if dtype == DataType.UNDEFINED:
            raise CannotGuessError(f"input {name!r} has the type {type_text(kind)}")
        shape = self._shape(name, declared)
        self._bytes += math.prod(shape) * (8 if dtype == DataType.STRING else max(dtype.bitwidth // 8, 4))
        if self._bytes > GENERATED_BYTES or len(shape) > _MOST_AXES or max(shape, default=0) > GENERATED_BYTES:
            raise CannotGuessError(f"input {name!r} would take the inputs past {GENERATED_BYTES >> 20:,} MiB")
        with np.errstate(all="ignore"):
            return np.asarray(self._values(name, dtype, shape)).astype(dtype.numpy(), copy=False)

    def override(self, name: str, default: Array) -> Array:
        """Return other values than an input's default, but near enough to be of use."""
        if default.dtype.kind == "b":
            return np.asarray(~default)
        if default.dtype.kind == "f":
            shifts = self._rng.uniform(0.01, 0.15, default.shape)
            return np.asarray(default * self._rng.uniform(0.4, 0.8, default.shape) + shifts, default.dtype)
        if default.dtype.kind in "iu" and default.size > 1:
            return np.roll(default, 1)
        if default.dtype.kind in "iu":
            return np.asarray(default + 1, default.dtype)
        return default

    def _keys(self, name: str, kind: onnx.TypeProto) -> Sequence[str | int]:
        if self._clues.vocabularies.get(name):
            return self._clues.vocabularies[name]
        if kind.map_type.key_type == onnx.TensorProto.STRING:
            return [str(index) for index in range(self._sizes.rows)]
        return range(self._sizes.rows)

    def _shape(self, name: str, declared: Sequence[int | str | None] | None) -> list[int]:
        sizes = self._sizes
        if declared is None:
            rank = sum(owner == name for owner, _ in sizes.by_axis) or _RANKS[self._style.turn % len(_RANKS)]
            declared = (None,) * rank
        shape = []
        for axis, size in enumerate(declared):
            usual = sizes.length if axis else sizes.rows
            shape.append(sizes.by_axis.get((name, axis), size if isinstance(size, int) else usual))
        return shape

    def _values(self, name: str, dtype: DataType, shape: list[int]) -> Any:
        filled, count = self._style.filled, math.prod(shape)
        if dtype == DataType.STRING:
            return self._rng.choice(["a", "b", "tree", "0", "1"], shape)
        if filled is not None and filled[0] == name:
            return np.full(shape, filled[1])
        if "mask" in name.lower() and shape and count:
            return self._mask(shape)
        if dtype == DataType.BOOL and count == 1:
            self._flags += 1
            return np.full(shape, not self._style.turn >> (self._flags - 1) % 3 & 1)
        if dtype == DataType.BOOL:
            return self._rng.integers(0, 2, shape, np.uint8)
        if dtype.is_integer():
            return self._integers(name, dtype, shape)
        return self._floats(name, shape)

    def _mask(self, shape: list[int]) -> Array:
        mask = np.ones(shape, np.uint8)
        length, paddings = shape[-1], self._style.paddings
        for index, row in enumerate(mask if len(shape) > 1 else [mask]):
            padded = min(max(length // 3, 1) + index % 2, length - 1)
            padding = paddings[index % len(paddings)]
            if padding == "right":
                row[..., length - padded :] = 0
            elif padding == "left":
                row[..., :padded] = 0
            elif padding == "holes":
                row[..., 1:-1:2] = 0
            elif padding == "all":
                row[...] = 0
        return mask

    def _floats(self, name: str, shape: list[int]) -> Array:
        """Return random floats.

        Positive ones keep roots and logarithms from being all NaN, and suit a scale or a rate.
        """
        numbers = self._style.numbers
        is_scale = "scale" in name.lower() or (math.prod(shape) == 1 and numbers == "normal")
        if is_scale or numbers == "positive":
            return self._rng.random(shape, np.float32) * np.float32(0.9) + np.float32(0.1)
        values = self._rng.standard_normal(shape, np.float32)
        if numbers == "negative":
            return np.asarray(-3 * np.abs(values))
        return np.asarray(values * np.float32(_FACTORS.get(numbers, 1)))

    def _integers(self, name: str, dtype: DataType, shape: list[int]) -> Array:
        rows = self._clues.table_sizes.get(name)
        special = [int(number) for number in self._clues.thresholds.get(name, ())]
        if rows is not None:
            rows = min(rows, 2 ** (dtype.bitwidth - 1))
            special = [rows - 1, 0, *(number for number in special if 0 <= number < rows)]
            return self._with_some_of(special, self._rng.integers(0, rows, shape))
        if re.search(r"len(gth)?s?$", name.lower()):
            shorter = np.arange(math.prod(shape)).reshape(shape) % 3
            return np.asarray(np.maximum(self._sizes.length - shorter, 1))
        if dtype.bitwidth == 8 and self._style.numbers in ("normal", "large"):
            return self._rng.integers(0, 256, shape, np.uint8)
        usual = [(1, 4), (0, 2), (0, 2), (1, 2), (0, 1)][self._style.turn % 5]
        low, high = _INTEGER_RANGES.get(self._style.numbers, usual)
        return self._with_some_of(special, self._rng.integers(low, high, shape, np.int32))

    def _with_some_of(self, special: list[int], values: Any) -> Array:
        """Put special numbers in up to half of the places, from the start, which a mask seldom hides."""
        array = np.asarray(values)
        if array.size == 1 and special and self._style.turn % 3 < 2:
            array.flat[0] = special[self._style.turn // 2 % len(special)]
        for place in range(min(len(special), array.size // 2)):
            array.flat[place] = special[(place + self._style.turn) % len(special)]
        return array
