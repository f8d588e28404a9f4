"""Cuts a part out of the main graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from tracefold.errors import TracefoldError, some, suggest
from tracefold.events import Changed
from tracefold.ir.edit import lift_constant, remove_node, replace_with_input
from tracefold.ir.graph import Value
from tracefold.ir.model import all_values
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.passes.cleanup.shapes import declare_as_inferred
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type
from tracefold.storage.encode import encode
from tracefold.verify.sampling import measure_ranks


def cut_graph(program: Program, keep_outputs: Sequence[str], cut_inputs: Sequence[str]) -> list[Changed]:
    """Keep only the part of the main graph between the named values."""
    shapes, graph = program.shapes(), program.model.graph
    outputs = _named(shapes, "--keep-output", keep_outputs) or list(graph.outputs)
    inputs = _named(shapes, "--cut-input", cut_inputs)
    _declare_ranks(shapes, [value for value in (*inputs, *outputs) if value.producer and not value.is_graph_output])
    cut_off = _inputs_behind(inputs).difference(inputs)
    fed = {value: _as_input(shapes, value) for value in inputs}
    graph.set_outputs([fed.get(value, value) for value in outputs])
    before, live = len(graph), set(ancestors(graph.outputs, lambda node: node.graph is graph))
    for node in graph:
        if node not in live:
            remove_node(node)
    _check_inputs(shapes, list(fed.values()), cut_off)
    graph.set_inputs([value for value in graph.inputs if value.use_count])
    for value in [value for value in graph.initializers.values() if not value.use_count]:
        graph.remove_initializer(value)
    shapes.model.pinned.intersection_update(all_values(graph))
    return [Changed("nodes cut off", before - len(graph))]


def _named(shapes: ShapeAnalysis, flag: str, names: Sequence[str]) -> list[Value]:
    """Return values of the main graph, each with a declaration."""
    model = shapes.model
    values = {value.name: value for value in all_values(model.graph) if value.name and value.graph is model.graph}
    for name in names:
        if name not in values:
            hint = _advice(shapes, name, values)
            raise TracefoldError(f"{flag} {name!r} names no value", file=model.label, hint=hint)
        value = values[name]
        if not (value.is_graph_input or value.is_graph_output or declare_as_inferred(shapes, value)):
            hint = "Name a value before or after it."
            raise TracefoldError(f"{flag} {name!r}: its type is not known", file=model.label, hint=hint)
    return [values[name] for name in dict.fromkeys(names)]


def _declare_ranks(shapes: ShapeAnalysis, values: Sequence[Value]) -> None:
    """Declare the ranks that are missing, which ONNX requires of inputs and outputs.

    They come from a run, or from the onnx package's inference if the model does not run.
    """
    model = shapes.model
    declared = {value: shapes.declared(value) for value in values}
    missing = {value.name: value for value, each in declared.items() if each.dtype and each.shape is None}
    if not missing:
        return
    lazy = encode(model)
    ranks = measure_ranks(lazy, missing) or _inferred_ranks(lazy.proto)
    for name, value in missing.items():
        if name in ranks:
            model.declare(value, declared[value].dtype, [None] * ranks[name])


def _inferred_ranks(model: onnx.ModelProto) -> dict[str, int]:
    try:
        infos = onnx.shape_inference.infer_shapes(model).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {info.name: len(shape) for info in infos if (shape := read_type(info.type).shape) is not None}


def _advice(shapes: ShapeAnalysis, name: str, values: dict[str, Value]) -> str:
    for node in shapes.model.graph:
        if node.name == name and node.outputs:
            return f"That is a node, and its output is {node.outputs[0].name!r}."
    return suggest(name, values)


def _inputs_behind(values: Sequence[Value]) -> set[Value]:
    return {value for node in ancestors(values) for value in reads(node) if value.is_graph_input and not value.weight}


def _as_input(shapes: ShapeAnalysis, value: Value) -> Value:
    model = shapes.model
    if value.is_graph_input:
        return value
    if value.weight is not None:
        lift_constant(model, value)
    return replace_with_input(model, value)


def _check_inputs(shapes: ShapeAnalysis, named: Sequence[Value], cut_off: set[Value]) -> None:
    """Refuse a cut input that nothing reads, and an input from before the cut that is needed and not named."""
    graph, label = shapes.model.graph, shapes.model.label
    for value in named:
        if not value.use_count:
            cause = f"--cut-input {value.name!r}: no output that is kept depends on it"
            raise TracefoldError(cause, file=label, hint="Name a value that lies before the outputs.")
    for output in graph.outputs:
        reached = {output, *_inputs_behind([output])}
        if missing := [value.name for value in graph.inputs if value in cut_off and value in reached]:
            cause = f"the output {output.name!r} also needs {some(missing)}, which the cut leaves out"
            raise TracefoldError(cause, file=label, hint=f"Add --cut-input {missing[0]} to keep it, or cut elsewhere.")
