"""Makes up inputs for a model."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from tracefold.dump.text import type_text
from tracefold.limits import GENERATED_BYTES
from tracefold.runtime.feeds import Feed, check_passable, required
from tracefold.shapes.facts import FLOATS
from tracefold.shapes.fallback import read_type
from tracefold.weights.datatypes import DataType

# The size of the first dynamic axis, of the second, and the step to each further one. Distinct sizes show
# axes that were mixed up; the later rows are for models that want equal, large or divisible ones.
_SIZES = [(2, 5, 2), (3, 11, 1), (2, 8, 0), (1, 32, 0), (2, 64, 0), (1, 224, 0), (2, 256, 0), (4, 4, 0), (1, 1, 0)]
_AUDIO_SIZES = [(2, 4000, 0), (1, 16000, 0)]  # A waveform may have to fill windows of hundreds of samples.
_PASSES_INDICES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class CannotGuessError(Exception):
    pass


def generate(graph: onnx.GraphProto, given: Collection[str] = ()) -> Iterator[Feed]:
    """Yield seeded inputs at one set of sizes after another, but for the names in `given`."""
    infos = [info for info in required(graph) if info.name not in given]
    check_passable(graph)
    table_sizes, vocabularies = index_limits(graph), _vocabularies(graph)
    attempts = list(_SIZES)
    if any(map(_is_waveform, infos)):
        attempts += _AUDIO_SIZES
    for attempt, sizes in enumerate(attempts):
        maker = _Maker(attempt, sizes, table_sizes, vocabularies)
        yield {info.name: maker.make(info.name, info.type) for info in infos}


def _is_waveform(info: onnx.ValueInfoProto) -> bool:
    """Return whether an input is like float[batch, samples], perhaps with one or two channels between."""
    dtype, shape, _ = read_type(info.type)
    if dtype not in FLOATS or shape is None or len(shape) < 2:
        return False
    return not isinstance(shape[-1], int) and set(shape[1:-1]) <= {1, 2}


def index_limits(graph: onnx.GraphProto) -> dict[str, int]:
    """Return, for each value that indexes tables of a fixed size, the length of the shortest."""
    tables: dict[str, Sequence[int]] = {tensor.name: tensor.dims for tensor in graph.initializer}
    tables |= {info.name: static for info in graph.input if (static := _static_shape(info))}
    sizes: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2 and tables.get(node.input[0]):
            if not any(attribute.i for attribute in node.attribute):
                size = tables[node.input[0]][0]
                sizes[node.input[1]] = min(size, sizes.get(node.input[1], size))
        elif node.op_type in _PASSES_INDICES and node.input and node.output and node.output[0] in sizes:
            size = sizes[node.output[0]]
            sizes[node.input[0]] = min(size, sizes.get(node.input[0], size))
    return sizes


def _vocabularies(graph: onnx.GraphProto) -> dict[str, list[str | int]]:
    """Return, for each map that a DictVectorizer reads, the keys that it looks for."""
    keys: dict[str, list[str | int]] = {}
    for node in graph.node:
        if node.op_type == "DictVectorizer" and node.input:
            for attribute in node.attribute:
                words = [word.decode(errors="replace") for word in attribute.strings]
                keys.setdefault(node.input[0], []).extend([*words, *attribute.ints])
    return keys


def _static_shape(info: onnx.ValueInfoProto) -> list[int]:
    sizes = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
    return sizes if min(sizes, default=0) > 0 else []


class _Maker:
    def __init__(
        self,
        attempt: int,
        sizes: tuple[int, int, int],
        table_sizes: dict[str, int],
        vocabularies: dict[str, list[str | int]],
    ) -> None:
        self.attempt = attempt
        self.first, self.second, self.step = sizes
        self.table_sizes = table_sizes
        self.vocabularies = vocabularies
        self.rng = np.random.default_rng(attempt)
        self.axes: dict[object, int] = {}
        self.bytes = 0

    def make(self, name: str, kind: onnx.TypeProto) -> Any:
        if kind.HasField("optional_type"):
            return self.make(name, kind.optional_type.elem_type)
        if kind.HasField("sequence_type"):
            return [self.make(name, kind.sequence_type.elem_type) for _ in range(self.first)]
        if kind.HasField("map_type"):
            return {key: self.rng.standard_normal() for key in self._keys(name, kind)}
        dtype, declared, _ = read_type(kind)
        if dtype == DataType.UNDEFINED:
            raise CannotGuessError(f"input {name!r} has the type {type_text(kind)}")
        declared = (None,) * (2, 1, 4, 3, 0)[self.attempt % 5] if declared is None else declared
        shape = [self._size(size, axis, declared) for axis, size in enumerate(declared)]
        self.bytes += math.prod(shape) * (8 if dtype == DataType.STRING else max(dtype.bitwidth // 8, 4))
        if self.bytes > GENERATED_BYTES or len(shape) > 32 or max(shape, default=0) > GENERATED_BYTES:
            raise CannotGuessError(f"input {name!r} would take the inputs past {GENERATED_BYTES >> 20:,} MiB")
        return np.asarray(self._values(name, dtype, shape), dtype.numpy())

    def _keys(self, name: str, kind: onnx.TypeProto) -> Sequence[str | int]:
        if self.vocabularies.get(name):
            return self.vocabularies[name]
        if kind.map_type.key_type == onnx.TensorProto.STRING:
            return [str(index) for index in range(self.first)]
        return range(self.first)

    def _size(self, size: int | str | None, axis: int, shape: tuple[int | str | None, ...]) -> int:
        if isinstance(size, int):
            return size
        key = size if size is not None and shape.count(size) == 1 else axis
        later = self.second + self.step * sum(known != self.first for known in self.axes.values())
        return self.axes.setdefault(key, later if axis or (self.axes and len(shape) == 1 and size) else self.first)

    def _values(self, name: str, dtype: DataType, shape: list[int]) -> Any:
        rng, count = self.rng, math.prod(shape)
        if dtype == DataType.STRING:
            return rng.choice(["a", "b", "tree", "0", "1"], shape)
        if dtype == DataType.BOOL and count == 1:
            return np.full(shape, self.attempt % 2 == 0)  # Both branches get a turn.
        if "mask" in name.lower() and shape and count > 1:
            mask = np.ones(shape, np.uint8)
            mask.flat[-1] = 0
            return mask
        if dtype == DataType.BOOL:
            return rng.integers(0, 2, shape, np.uint8)
        if not dtype.is_integer():  # Positive values keep roots and logarithms from being all NaN.
            positive = self.attempt % 2 or count == 1 or "scale" in name.lower()
            return rng.random(shape, np.float32) * 0.9 + 0.1 if positive else rng.standard_normal(shape, np.float32)
        if name in self.table_sizes:
            return rng.integers(0, max(1, min(self.table_sizes[name], 2 ** (dtype.bitwidth - 1))), shape)
        if re.search(r"len(gth)?s?$", name.lower()):
            return np.full(shape, self.second)
        if dtype.bitwidth == 8 and self.attempt < 2:
            return rng.integers(0, 128, shape, np.uint8)
        low, high = [(1, 4), (0, 2), (0, 2), (1, 2), (0, 1)][self.attempt % 5]
        return rng.integers(low, high, shape, np.uint8)
