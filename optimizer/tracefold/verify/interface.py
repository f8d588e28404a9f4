"""Compares what two models declare that they take and give."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx

from tracefold.ir.model import Model
from tracefold.shapes.fallback import fits, read_type
from tracefold.shapes.text import type_text

_IF_MEANT = "if that is meant, name the sizes with --test-dim or --test-shape"


def interface_fault(original: Model, result: Model, fed: Collection[str], may_narrow: bool) -> str | None:
    """Return how the result's interface falls short of the original's, if it does. `fed` are its promoted inputs."""
    before, after = ([value.name for value in model.graph.outputs] for model in (original, result))
    if before != after:
        return f"the outputs are {after}, expected {before}"
    theirs = {value.name: value for value in result.graph.inputs}
    for value in original.graph.inputs:
        declared, other = original.declared[value].type, theirs.get(value.name)
        if other is None:
            if not value.is_initializer or value.use_count:
                return f"the input {value.name!r} ({type_text(declared)}) is missing"
            continue
        if value.is_initializer and not other.is_initializer and value.name not in fed:
            return f"the input {value.name!r} has lost its default"
        taken = result.declared[other].type
        changed = f"the input {value.name!r} is {type_text(taken)}, expected {type_text(declared)}"
        if _without_shape(declared) != _without_shape(taken):
            return changed
        if value.name not in fed and not may_narrow and _is_narrower(taken, declared):
            return f"{changed}; {_IF_MEANT}"
    return None


def _without_shape(declared: onnx.TypeProto) -> object:
    dtype, _, container = read_type(declared)
    return dtype, container


def _is_narrower(taken: onnx.TypeProto, declared: onnx.TypeProto) -> bool:
    new, old = read_type(taken).shape, read_type(declared).shape
    if new is None or old is None:
        return new is not None
    return len(new) != len(old) or any(isinstance(a, int) and a != b for a, b in zip(new, old, strict=True))


def narrow_inputs(original: Model, result: Model) -> list[str]:
    """Declare the original's inputs with the sizes that are fixed in the result. Return those that changed."""
    theirs = {value.name: result.declared[value] for value in result.graph.inputs}
    narrowed = []
    for value in original.graph.inputs:
        info = theirs.get(value.name)
        if info is not None and not value.is_initializer and _is_narrower(info.type, original.declared[value].type):
            original.declared[value] = info
            narrowed.append(f"{value.name!r} as {type_text(info.type)}")
    return narrowed


def misdeclared_output(original: onnx.GraphProto, result: onnx.GraphProto, outputs: Mapping[str, Any]) -> str | None:
    """Return a phrase on an output whose shape fits the original's declaration but not the result's, if any."""
    for old, new in zip(original.output, result.output, strict=True):
        shape = getattr(outputs[old.name], "shape", None)
        if shape is not None and fits(shape, read_type(old.type).shape) and not fits(shape, read_type(new.type).shape):
            return f"the output {old.name!r} is declared as {type_text(new.type)}, and has the shape {list(shape)}"
    return None
