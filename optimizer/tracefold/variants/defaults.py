"""Gives the fed inputs the defaults that onnxruntime's adapters need."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tracefold.errors import TracefoldError
from tracefold.events import Changed
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.program.program import Program
from tracefold.shapes.fallback import read_type
from tracefold.weights.weight import Weight

_FIRST_IR_WITH_DEFAULTS = 4


def give_defaults(program: Program) -> list[Changed]:
    """Give each fed input the base's value. Without a base it gets an empty one, on which the program fails.

    Any variant's own value would travel with the program to the users of all others.
    """
    model, has_base = program.model, program.variants[-1].is_default
    feeds = {name: binding for name, binding in program.bindings.items() if binding.role == "feed"}
    for value in [value for value in model.graph.inputs if value.name in feeds]:
        binding = feeds[value.name]
        weights = list(map(at_least_1d, binding.values))
        default = weights[-1]
        if not has_base:
            default = Weight.from_array(np.empty([0] * len(default.dims), default.dtype.numpy()))
            _refuse_empty(model, value, len(default.dims))
        elif not binding.values[0].dims:
            _take_as(model, value, [1], "Squeeze")
        value.weight = default
        model.graph.add_initializer(value)
        program.bindings[value.name] = replace(binding, values=weights)
        model.header.ir_version = max(model.header.ir_version, _FIRST_IR_WITH_DEFAULTS)
    return [Changed("defaults given", len(feeds))]


def at_least_1d(weight: Weight) -> Weight:
    """Reshape a scalar to `[1]`, since adapters cannot store rank 0."""
    return weight if weight.dims else weight.reshaped([1])


def _take_as(model: Model, value: Value, shape: list[int | None], op_type: str, *operands: Value) -> Node:
    """Declare an input with another shape, and return the new node through which its readers get the old one."""
    if value.is_graph_output:
        cause = f"an adapter cannot hold {value.name!r}, which is also an output"
        raise TracefoldError(cause, file=model.label, hint="Pass --feeds-format npz or safetensors.")
    restored = Value(model.fresh_name(f"{value.name}.fed"))
    value.redirect_to(restored)
    model.declare(value, read_type(model.declared[value].type).dtype, shape)
    node = Node(op_type, [value, *operands], [restored])
    model.graph.insert_before(next(iter(model.graph), None), [node])
    return node


def _refuse_empty(model: Model, value: Value, rank: int) -> None:
    """Let an input take an empty default, and put a Reshape behind it that fails on that."""
    declared = read_type(model.declared[value].type).shape or ()
    sizes = np.array([size if isinstance(size, int) else 0 for size in declared], np.int64)  # 0 keeps a size.
    target = Value(model.fresh_name(f"{value.name}.shape"), Weight.from_array(sizes))
    model.graph.add_initializer(target)
    _take_as(model, value, [None] * rank, "Reshape", target).name = f"{value.name} needs an active adapter"
