"""Makes constants of inputs, and gives constants other values."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tracefold.errors import TracefoldError, suggest
from tracefold.events import Changed
from tracefold.ir.edit import lift_constant
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_values
from tracefold.options import ArraysLike
from tracefold.passes.cleanup import Unparsed
from tracefold.program.program import Program
from tracefold.runtime.conversion import convert_value
from tracefold.shapes.fallback import read_type
from tracefold.storage.arrays import as_array, read_arrays
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

# What a training step keeps beside the parameters. A name gets a suffix if the model has it already.
_OPTIMIZER_ENTRY = re.compile(r"(step|(?P<parameter>.+)\.(m|v|momentum))(_\d+)?")
_WORDS = {"true": "True", "false": "False", "inf": "1e999", "infinity": "1e999"}


def parsed(value: object, dtype: DataType, name: str) -> Array:
    """Return a given value as an array. `dtype` is that of the tensor that takes it."""
    return as_array(_literal(value.text, dtype) if isinstance(value, Unparsed) else value, name)


def _literal(typed: str, dtype: DataType) -> object:
    """Return a number, a truth value or a list of them; for a tensor of strings, text or a list of texts."""
    text = typed.strip()
    if dtype != DataType.STRING:
        text = re.sub(r"[A-Za-z]+", lambda word: _WORDS.get(word[0].lower(), word[0]), text)
    try:
        expression = ast.parse(text, mode="eval").body
        value = ast.literal_eval(expression)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return typed
    if dtype != DataType.STRING:
        return value
    return _texts(expression, text) if isinstance(expression, ast.List) else typed


def _texts(item: ast.expr, source: str) -> object:
    """Return the items of a list as text. A number stays as it was typed."""
    if isinstance(item, ast.List):
        return [_texts(each, source) for each in item.elts]
    if isinstance(item, ast.Constant) and isinstance(item.value, str):
        return item.value
    return ast.get_source_segment(source, item)


class _Given(NamedTuple):
    """One value to bake."""

    name: str
    value: Any
    file: object  # that it came from


def bake_values(program: Program, sources: Sequence[ArraysLike]) -> list[Changed]:
    """Give each named input or constant its value. If subgraphs each have a constant of that name, all get it."""
    model = program.model
    targets: dict[str, list[Value]] = {}
    for value in dict.fromkeys(all_values(model.graph)):
        if value.weight is not None:
            targets.setdefault(value.name, []).append(value)
    targets |= {value.name: [value] for value in model.graph.inputs}
    given = list(given_values(sources, targets))
    for name, array, file in given:
        try:
            if name not in targets:
                raise TracefoldError(f"--bake {name!r} names no input or constant", hint=suggest(name, targets))
            for target in targets[name]:
                _bake(model, target, _fitted(model, target, array))
        except TracefoldError as error:
            error.file = file or model.label
            raise
    baked = {name for name, _, _ in given}
    _remove_inputs(model, {value for value in model.graph.inputs if value.name in baked})
    return [Changed("values baked", len(given))]


def given_values(sources: Sequence[ArraysLike], targets: Container[str]) -> Iterator[_Given]:
    """Yield the values of all sources, without the optimizer's entries of a training state."""
    for source in sources:
        if isinstance(source, Mapping):
            arrays, file = source, None
        else:
            arrays, file = read_arrays(source), source
        for name, value in arrays.items():
            entry = _OPTIMIZER_ENTRY.fullmatch(name)
            is_of_optimizer = entry is not None and entry["parameter"] in (None, *arrays) and len(arrays) > 1
            if name in targets or not is_of_optimizer:
                yield _Given(name, value, file)


def _fitted(model: Model, target: Value, value: Any) -> Weight:
    """Return a value with the target's type and shape. A single number also suits a tensor with one element."""
    if target.weight is None or target.is_graph_input:
        declared = model.declared[target].type
    else:
        declared = onnx.helper.make_tensor_type_proto(target.weight.dtype, target.weight.dims)
    dtype, shape, _ = read_type(declared)
    if not dtype:
        raise TracefoldError(f"--bake {target.name!r}: that input is not a tensor", hint="Name another input.")
    array = parsed(value, dtype, target.name)
    if array.size == 1 and shape is not None and all(size == 1 or not isinstance(size, int) for size in shape):
        array = array.reshape([1] * len(shape))
    return Weight.from_array(np.asarray(convert_value(array, target.name, declared)), model.spill)


def _bake(model: Model, value: Value, weight: Weight) -> None:
    graph = model.graph
    lift_constant(model, value)
    value.weight = weight
    if value.is_graph_input and value.graph is graph:
        graph.add_initializer(value)


def _remove_inputs(model: Model, values: set[Value]) -> None:
    model.graph.set_inputs([value for value in model.graph.inputs if value not in values])
    for value in values:
        if not value.is_graph_output:
            del model.declared[value]


def bake_defaults(program: Program) -> list[Changed]:
    defaults = {value for value in program.model.graph.inputs if value.is_initializer}
    _remove_inputs(program.model, defaults)
    return [Changed("defaults baked", len(defaults))]
