"""A model's inputs: checking those that a user gives, and making some up."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tracefold.dump.text import type_text
from tracefold.errors import TracefoldError, suggest
from tracefold.graph.shapes.facts import FLOATS, DataType
from tracefold.graph.shapes.fallback import read_type
from tracefold.limits import GENERATED_BYTES
from tracefold.runtime.conversion import FLOAT_MAPS_ONLY, convert_value, holds_floats
from tracefold.runtime.sandbox import RunError
from tracefold.storage.arrays import UNNAMED

Feed = dict[str, Any]
# The size of the first dynamic axis, of the second, and the step to each further one. Distinct sizes show
# axes that were mixed up; the later rows are for models that want equal, large or divisible ones.
_SIZES = [(2, 5, 2), (3, 11, 1), (2, 8, 0), (1, 32, 0), (2, 64, 0), (1, 224, 0), (2, 256, 0), (4, 4, 0), (1, 1, 0)]
_AUDIO_SIZES = [(2, 4000, 0), (1, 16000, 0)]  # A waveform may have to fill windows of hundreds of samples.
_PASSES_INDICES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class CannotGuessError(Exception):
    pass


def required(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    return [info for info in graph.input if info.name not in stored]


def conform_to(graph: onnx.GraphProto, arrays: Mapping[str, Any], source: object) -> Feed:
    """`conform` arrays to all that a graph takes."""
    return conform(arrays, graph.input, [info.name for info in required(graph)], source)


def conform(
    arrays: Mapping[str, Any], accepted: Collection[onnx.ValueInfoProto], needed: Collection[str], source: object
) -> Feed:
    """Check names, types and shapes, and convert values to the types that the inputs declare."""
    kinds = {info.name: info.type for info in accepted}
    needed = [name for name in needed if not kinds[name].HasField("optional_type")]
    try:
        values = _with_sequences_joined(_with_input_named(arrays, kinds, needed), kinds)
        _check_names(values, kinds, needed)
        return {name: convert_value(value, name, kinds[name]) for name, value in values.items()}
    except TracefoldError as error:
        error.file = source
        raise


def _with_input_named(
    arrays: Mapping[str, Any], kinds: Mapping[str, onnx.TypeProto], needed: Sequence[str]
) -> Mapping[str, Any]:
    """An array that was saved without a name is for the only input."""
    if UNNAMED not in arrays or UNNAMED in kinds:
        return arrays
    names = list(needed or kinds)
    if len(arrays) == len(names) == 1:
        return {names[0]: arrays[UNNAMED]}
    wanted = ", ".join(map(repr, names[:8])) or "none"
    cause = f"has an array without a name, and the model's inputs are: {wanted}"
    raise TracefoldError(cause, hint="Save each under its name, as in numpy.savez(file, **{name: array}).")


def _with_sequences_joined(arrays: Mapping[str, Any], kinds: Mapping[str, onnx.TypeProto]) -> dict[str, Any]:
    """Make one list of NAME.0, NAME.1 and so on, where the input NAME is a sequence."""
    values: dict[str, Any] = {}
    items: dict[str, list[tuple[int, str]]] = {}
    for key, value in arrays.items():
        name, _, index = str(key).rpartition(".")
        if key not in kinds and index.isdecimal() and name in kinds and _is_sequence(kinds[name]):
            items.setdefault(name, []).append((int(index), key))
        else:
            values[key] = value
    for name, numbered in items.items():
        if name in values:
            raise TracefoldError(f"has both {name!r} and {numbered[0][1]!r}", hint="Keep one form of the sequence.")
        values[name] = []
        for position, (number, key) in enumerate(sorted(numbered)):
            if number != position:
                cause = f"has {key!r} where '{name}.{position}' should come"
                raise TracefoldError(cause, hint="Number the items of a sequence from 0, without gaps.")
            values[name].append(arrays[key])
    return values


def _without_optional(kind: onnx.TypeProto) -> onnx.TypeProto:
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def _is_sequence(kind: onnx.TypeProto) -> bool:
    return _without_optional(kind).HasField("sequence_type")


def _check_names(values: Collection[str], kinds: Mapping[str, onnx.TypeProto], needed: Sequence[str]) -> None:
    unknown = [str(name) for name in values if name not in kinds]
    if unknown:
        raise TracefoldError(f"{unknown[0]!r} is not an input of the model", hint=suggest(unknown[0], kinds))
    missing = [name for name in needed if name not in values]
    if not missing:
        return
    wanted = ", ".join(f"{name!r} ({type_text(kinds[name])})" for name in missing[:5])
    first, hint = missing[0], "Save one under that name."
    if _is_sequence(kinds[first]):
        hint = f"Save its items as '{first}.0', '{first}.1' and so on."
    elif kinds[first].HasField("map_type"):
        hint = "Save the map's JSON text under that name."
    raise TracefoldError(f"has no array for the input {wanted}", hint=hint)


def check_passable(graph: onnx.GraphProto) -> None:
    """Raise `RunError` if onnxruntime could not run a graph on any values that can be passed to it."""
    if not graph.output:
        raise RunError("it has no outputs")
    narrow = [info.name for info in graph.output if _is_narrow(info.type)]
    for info in required(graph):
        kind = _without_optional(info.type)
        described = f"input {info.name!r} is a {type_text(kind)}"
        if kind.HasField("sparse_tensor_type"):
            raise RunError(f"input {info.name!r} is a sparse tensor, which tracefold cannot pass")
        if kind.HasField("map_type") and not holds_floats(kind):
            raise RunError(f"{described}, and {FLOAT_MAPS_ONLY}")
        if narrow and read_type(kind).dtype in (DataType.UNDEFINED, DataType.STRING):
            raise RunError(f"{described}, and onnxruntime then cannot hand the output {narrow[0]!r} to Python")


def _is_narrow(kind: onnx.TypeProto) -> bool:
    """Return whether a tensor's type is one that numpy lacks, such as bfloat16."""
    dtype = read_type(kind).dtype
    return dtype != DataType.UNDEFINED and dtype.numpy().isbuiltin == 2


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
