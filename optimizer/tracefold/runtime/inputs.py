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
from tracefold.storage.blocks import Array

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
    """Check names, types and shapes, and convert arrays to the types that the inputs declare."""
    infos = {info.name: info for info in accepted}
    for name in arrays:
        if name not in infos:
            raise TracefoldError(f"{name!r} is not an input of the model", file=source, hint=suggest(name, infos))
    missing = [name for name in needed if name not in arrays and not infos[name].type.HasField("optional_type")]
    if missing:
        wanted = ", ".join(f"{name!r} ({type_text(infos[name].type)})" for name in missing[:5])
        raise TracefoldError(f"has no array for the input {wanted}", file=source, hint="Save one under that name.")
    return {name: _converted(array, infos[name], source) for name, array in arrays.items()}


def _converted(array: Any, info: onnx.ValueInfoProto, source: object) -> Any:
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    if kind.HasField("sequence_type"):
        item = onnx.ValueInfoProto(name=info.name, type=kind.sequence_type.elem_type)
        return [_converted(row, item, source) for row in array]
    dtype, shape, container = read_type(kind)
    if container is not None or dtype == DataType.UNDEFINED:
        return array
    array = np.asarray(array)
    if shape is not None and (
        len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape, strict=True))
    ):
        cause = f"{info.name!r} has the shape {list(array.shape)}, and the model takes {type_text(kind)}"
        raise TracefoldError(cause, file=source, hint="Reshape the array.")
    converted = convert(array, dtype)
    if converted is None:
        cause = f"{info.name!r} holds {array.dtype} values that do not fit the model's {type_text(kind)}"
        raise TracefoldError(cause, file=source, hint="Convert the array.")
    return converted


def convert(array: Array, dtype: DataType) -> Array | None:
    """Convert an array if that costs no more than the rounding of floats."""
    if (array.dtype.kind in "OUS") != (dtype == DataType.STRING):
        return None
    if dtype == DataType.STRING:
        return array if array.dtype == object else array.astype(str).astype(object)
    if array.dtype == dtype.numpy():
        return array
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy())
    if dtype.is_floating_point():
        return converted if np.array_equal(np.isfinite(converted), np.isfinite(array)) else None
    return converted if np.array_equal(converted, array) else None


def generate(graph: onnx.GraphProto, given: Collection[str] = ()) -> Iterator[Feed]:
    """Yield seeded inputs at one set of sizes after another, but for the names in `given`."""
    infos = [info for info in required(graph) if info.name not in given]
    table_sizes = index_limits(graph)
    for attempt, sizes in enumerate(_SIZES + _AUDIO_SIZES * any(map(_is_waveform, infos))):
        maker = _Maker(attempt, sizes, table_sizes)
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


def _static_shape(info: onnx.ValueInfoProto) -> list[int]:
    sizes = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
    return sizes if min(sizes, default=0) > 0 else []


class _Maker:
    def __init__(self, attempt: int, sizes: tuple[int, int, int], table_sizes: dict[str, int]) -> None:
        self.attempt = attempt
        self.first, self.second, self.step = sizes
        self.table_sizes = table_sizes
        self.rng = np.random.default_rng(attempt)
        self.axes: dict[object, int] = {}
        self.bytes = 0

    def make(self, name: str, kind: onnx.TypeProto) -> Any:
        if kind.HasField("optional_type"):
            return self.make(name, kind.optional_type.elem_type)
        if kind.HasField("sequence_type"):
            return [self.make(name, kind.sequence_type.elem_type) for _ in range(self.first)]
        dtype, declared, _ = read_type(kind)
        if dtype == DataType.UNDEFINED:
            raise CannotGuessError(f"input {name!r} has the type {type_text(kind)}")
        declared = (None,) * (2, 1, 4, 3, 0)[self.attempt % 5] if declared is None else declared
        shape = [self._size(size, axis, declared) for axis, size in enumerate(declared)]
        self.bytes += math.prod(shape) * (8 if dtype == DataType.STRING else max(dtype.bitwidth // 8, 4))
        if self.bytes > GENERATED_BYTES or len(shape) > 32 or max(shape, default=0) > GENERATED_BYTES:
            raise CannotGuessError(f"input {name!r} would take the inputs past {GENERATED_BYTES >> 20:,} MiB")
        return np.asarray(self._values(name, dtype, shape), dtype.numpy())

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
