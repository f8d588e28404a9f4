"""--bake and --bake-defaults"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from tracefold.dump.events import Changed
from tracefold.errors import TracefoldError, suggest
from tracefold.ir.edit import lift_constant
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_values
from tracefold.options import Options
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.runtime.conversion import convert_value
from tracefold.shapes.facts import known
from tracefold.shapes.fallback import read_type
from tracefold.storage.arrays import as_array, read_arrays
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

# What a training step keeps beside the parameters. A name gets a suffix if the model has it already.
_OPTIMIZER_ENTRY = re.compile(r"(step|(?P<parameter>.+)\.(m|v|momentum))(_\d+)?")


class _Given(NamedTuple):
    name: str
    value: Any
    file: object  # that it came from


@compiler_pass("BakingPass", when=lambda options: options.bake, edits=True)
def bake_values(context: PassContext) -> list[Changed]:
    model = context.model
    targets = {value.name: value for value in all_values(model.graph) if value.weight is not None}
    targets |= {value.name: value for value in model.graph.inputs}
    given = list(_given_values(context.options, targets))
    for name, value, file in given:
        try:
            if name not in targets:
                raise TracefoldError(f"--bake {name!r} names no input or constant", hint=suggest(name, targets))
            _bake(model, targets[name], _fitted(model, targets[name], value))
        except TracefoldError as error:
            error.file = file or model.label
            raise
    return [Changed("values baked", len(given))]


def _given_values(options: Options, targets: Mapping[str, Value]) -> Iterator[_Given]:
    for source in options.bake_sources:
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
    """A single number also suits a tensor with one element, and text a number that is typed for a string."""
    if target.is_graph_input:
        declared = model.declared[target].type
    else:
        declared = onnx.helper.make_tensor_type_proto(known(target.weight).dtype, known(target.weight).dims)
    dtype, shape, _ = read_type(declared)
    if not dtype:
        raise TracefoldError(f"--bake {target.name!r}: that input is not a tensor", hint="Name another input.")
    array = as_array(value, target.name)
    if array.size == 1 and shape is not None and all(size == 1 or not isinstance(size, int) for size in shape):
        array = array.reshape([1] * len(shape))
    if dtype == DataType.STRING and array.dtype.kind in "iuf":
        array = array.astype(str)
    return Weight.from_array(np.asarray(convert_value(array, target.name, declared)), model.spill)


def _bake(model: Model, value: Value, weight: Weight) -> None:
    graph = model.graph
    lift_constant(model, value)
    value.weight = weight
    if value.is_graph_input and value.graph is graph:
        graph.add_initializer(value)
        graph.set_inputs([each for each in graph.inputs if each is not value])
        if not value.is_graph_output:
            del model.declared[value]


@compiler_pass("DefaultBakingPass", when=lambda options: options.bake_defaults, edits=True)
def bake_defaults(context: PassContext) -> list[Changed]:
    graph = context.model.graph
    defaults = [value for value in graph.inputs if value.is_initializer]
    graph.set_inputs([value for value in graph.inputs if not value.is_initializer])
    for value in defaults:
        if not value.is_graph_output:
            del context.model.declared[value]
    return [Changed("defaults baked", len(defaults))]
