"""Checks the inputs that a user gives against what a model takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx

from tracefold.errors import TracefoldError, suggest
from tracefold.runtime.conversion import FLOAT_MAPS_ONLY, convert_value, holds_floats
from tracefold.runtime.sandbox import RunError
from tracefold.shapes.fallback import read_type
from tracefold.shapes.text import type_text
from tracefold.storage.arrays import UNNAMED, is_extension_type
from tracefold.weights.datatypes import DataType

Feed = dict[str, Any]


def required(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that have no default."""
    defaults = {tensor.name for tensor in graph.initializer}
    defaults |= {sparse.values.name for sparse in graph.sparse_initializer}
    return [info for info in graph.input if info.name not in defaults]


def conform_to(graph: onnx.GraphProto, arrays: Mapping[str, Any], source: object) -> Feed:
    """Return arrays checked against, and converted to, all the inputs of a graph."""
    return conform(arrays, graph.input, [info.name for info in required(graph)], source)


def conform(
    arrays: Mapping[str, Any], accepted: Collection[onnx.ValueInfoProto], needed: Collection[str], source: object
) -> Feed:
    """Check names, types and shapes, and convert values to the types that the inputs declare."""
    types = {info.name: info.type for info in accepted}
    needed = [name for name in needed if not types[name].HasField("optional_type")]
    try:
        values = _with_sequences_joined(_with_input_named(arrays, types, needed), types)
        _check_names(values, types, needed)
        return {name: convert_value(value, name, types[name]) for name, value in values.items()}
    except TracefoldError as error:
        error.file = source
        raise


def _with_input_named(
    arrays: Mapping[str, Any], types: Mapping[str, onnx.TypeProto], needed: Sequence[str]
) -> Mapping[str, Any]:
    """Return the arrays, with one that was saved without a name given that of the only input."""
    if UNNAMED not in arrays or UNNAMED in types:
        return arrays
    names = list(needed or types)
    if len(arrays) == len(names) == 1:
        return {names[0]: arrays[UNNAMED]}
    wanted = ", ".join(map(repr, names[:8])) or "none"
    cause = f"has an array without a name, and the model's inputs are: {wanted}"
    raise TracefoldError(cause, hint="Save each under its name, as in numpy.savez(file, **{name: array}).")


def _with_sequences_joined(arrays: Mapping[str, Any], types: Mapping[str, onnx.TypeProto]) -> dict[str, Any]:
    """Make one list of NAME.0, NAME.1 and so on, where the input NAME is a sequence."""
    values: dict[str, Any] = {}
    items: dict[str, list[tuple[int, str]]] = {}
    for key, value in arrays.items():
        name, _, index = str(key).rpartition(".")
        if key not in types and index.isdecimal() and name in types and _is_sequence(types[name]):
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


def _without_optional(declared: onnx.TypeProto) -> onnx.TypeProto:
    if declared.HasField("optional_type"):
        return declared.optional_type.elem_type
    return declared


def _is_sequence(declared: onnx.TypeProto) -> bool:
    return _without_optional(declared).HasField("sequence_type")


def _check_names(values: Collection[str], types: Mapping[str, onnx.TypeProto], needed: Sequence[str]) -> None:
    unknown = [str(name) for name in values if name not in types]
    if unknown:
        raise TracefoldError(f"{unknown[0]!r} is not an input of the model", hint=suggest(unknown[0], types))
    missing = [name for name in needed if name not in values]
    if not missing:
        return
    wanted = ", ".join(f"{name!r} ({type_text(types[name])})" for name in missing[:5])
    first, hint = missing[0], "Save one under that name."
    if _is_sequence(types[first]):
        hint = f"Save its items as '{first}.0', '{first}.1' and so on."
    elif types[first].HasField("map_type"):
        hint = "Save the map's JSON text under that name."
    raise TracefoldError(f"has no array for the input {wanted}", hint=hint)


def check_passable(graph: onnx.GraphProto) -> None:
    """Raise `RunError` if onnxruntime could not run a graph on any values that can be passed to it."""
    if not graph.output:
        raise RunError("it has no outputs")
    extension_outputs = [info.name for info in graph.output if _has_extension_type(info.type)]
    for info in required(graph):
        declared = _without_optional(info.type)
        described = f"input {info.name!r} is a {type_text(declared)}"
        if declared.HasField("sparse_tensor_type"):
            raise RunError(f"input {info.name!r} is a sparse tensor, which tracefold cannot pass")
        if declared.HasField("map_type") and not holds_floats(declared):
            raise RunError(f"{described}, and {FLOAT_MAPS_ONLY}")
        if extension_outputs and read_type(declared).dtype in (DataType.UNDEFINED, DataType.STRING):
            raise RunError(
                f"{described}, and onnxruntime then cannot hand the output {extension_outputs[0]!r} to Python"
            )


def _has_extension_type(declared: onnx.TypeProto) -> bool:
    """Return whether a tensor's type is one that numpy lacks, such as bfloat16."""
    dtype = read_type(declared).dtype
    return dtype != DataType.UNDEFINED and is_extension_type(dtype.numpy())
