"""Finds the types and ranks that gradient rules need and inference does not give, as after an op of onnxruntime's own.

What is found is written into the graph as a Cast and a Reshape, which inference then sees on every pass. The
Reshape fails for any other rank, so a rank that does not always hold cannot give a wrong gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from tracefold.autodiff import flow
from tracefold.autodiff.builder import GradientBuilder
from tracefold.errors import TracefoldError, present
from tracefold.ir.edit import take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.runtime import sandbox
from tracefold.runtime.sandbox import opened
from tracefold.runtime.sessions import create_session, resolve_providers
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Facts
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile
from tracefold.verify.probes.ladder import generate
from tracefold.verify.probes.values import CannotGuessError
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight, store_array


class _TypeAndRank(NamedTuple):
    dtype: DataType
    rank: int | None


class _Probe(NamedTuple):
    """The names of two outputs: a scalar of a value's type, and its shape."""

    scalar: str
    sizes: str


def settle_types(shapes: ShapeAnalysis, parameters: Collection[Value], state: Mapping[str, Weight]) -> bool:
    """Find the missing types and ranks of what the trained nodes read. Return whether any were missing."""
    graph = shapes.model.graph
    nodes = list(graph)
    trained = flow.backward_order(nodes, flow.varying_values(shapes, nodes, parameters), graph.outputs)
    read = [*(value for node in trained for value in flow.data_inputs(node)), *graph.outputs]
    unclear = [value for value in dict.fromkeys(read) if value.producer and _is_unclear(shapes[value])]
    inner = [node for node in all_nodes(trained) if node.graph is not graph]
    if not unclear and not any(_type_from_other_inputs(shapes, node) for node in inner):
        return False
    probed = _ask_onnxruntime(shapes.model, unclear, state)
    readers = set(all_nodes(trained))
    for node in list(all_nodes(graph)):
        if node in readers:
            for value, dtype in _type_from_other_inputs(shapes, node).items():
                _make_explicit(shapes, value, _TypeAndRank(dtype, None))
        shapes.infer(node)
        for value in node.outputs:
            if value in probed:
                _make_explicit(shapes, value, probed[value])
    return True


def _is_unclear(facts: Facts) -> bool:
    return facts.container is None and (facts.dtype == DataType.UNDEFINED or facts.shape is None)


def _type_from_other_inputs(shapes: ShapeAnalysis, node: Node) -> dict[Value, DataType]:
    """Return the unknown types of a node's inputs that its schema ties to known ones, as those of a MatMul are."""
    signature = shapes.semantics.signature(node)
    if signature is None or not signature.schema.inputs:
        return {}
    formals = signature.schema.inputs
    groups: dict[str, list[Value]] = {}  # the inputs by their type variable
    for index, value in enumerate(node.inputs):
        formal = formals[min(index, len(formals) - 1)]  # The last one may be variadic.
        if value is not None and formal.is_homogeneous and shapes[value].container is None:
            groups.setdefault(formal.type_str, []).append(value)
    found: dict[Value, DataType] = {}
    for values in groups.values():
        dtype = max(shapes[value].dtype for value in values)  # UNDEFINED is 0.
        found |= {value: dtype for value in values if dtype and not shapes[value].dtype and value.producer}
    return found


def _make_explicit(shapes: ShapeAnalysis, value: Value, found: _TypeAndRank) -> None:
    """Make the readers of a node's output read it through nodes that show its type and rank."""
    b, facts, readers = GradientBuilder(shapes), shapes[value], value.uses()
    explicit = value
    if facts.dtype == DataType.UNDEFINED:
        explicit = b.Cast(explicit, to=found.dtype.value)
    if facts.shape is None and found.rank is not None:
        sizes = b.Shape(value)
        # This table has only the row 0, so the lookup fails at run time for any other rank.
        axes = b.Gather(np.arange(found.rank, dtype=np.int64)[None], b.Abs(b.Sub(b.Size(sizes), found.rank)))
        explicit = b.Reshape(explicit, b.Gather(sizes, axes), allowzero=1)
    if explicit is value:
        return
    b.move_after(present(value.producer))
    for node, index in readers:
        node.replace_input(index, explicit)
    if value.is_graph_output:
        take_over(shapes.model, value, explicit)
        value.name = shapes.model.fresh_name(value.name)


def _ask_onnxruntime(model: Model, values: list[Value], state: Mapping[str, Weight]) -> dict[Value, _TypeAndRank]:
    """Return the types and ranks that onnxruntime finds, or nothing if it cannot load the model."""
    if not values:
        return {}
    lazy, probes = _with_probes(model, values)
    parameters = {name: weight.numpy() for name, weight in state.items()}
    try:
        with opened(ModelFile(lazy, model.label)) as session:
            seen = _seen_in_runs(session, lazy, parameters, probes)
        if seen:
            return seen
        return _inferred_on_loading(lazy, model.label, probes)
    except (sandbox.RunError, TracefoldError):
        return {}


def _with_probes(model: Model, values: list[Value]) -> tuple[LazyProto, dict[Value, _Probe]]:
    lazy = encode(model)
    graph, zero = lazy.proto.graph, model.fresh_name("zero")
    store_array(graph, zero, np.float32(0))
    del graph.output[:]
    probes = {value: _Probe(model.fresh_name("scalar"), model.fresh_name("sizes")) for value in values}
    for value, probe in probes.items():
        graph.node.append(onnx.helper.make_node("CastLike", [zero, value.name], [probe.scalar]))
        graph.node.append(onnx.helper.make_node("Shape", [value.name], [probe.sizes]))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in probe)
    return lazy, probes


def _seen_in_runs(
    session: sandbox.Session, lazy: LazyProto, parameters: dict[str, Array], probes: dict[Value, _Probe]
) -> dict[Value, _TypeAndRank]:
    """Run on generated inputs of several sizes. A rank that differs between the runs stays unknown."""
    seen: dict[Value, _TypeAndRank] = {}
    try:
        for feed in generate(lazy, parameters):
            try:
                results = session.run(feed | parameters)
            except sandbox.RunError:  # The model does not take these sizes.
                continue
            for value, probe in probes.items():
                found = _TypeAndRank(DataType.from_numpy(results[probe.scalar].dtype), len(results[probe.sizes]))
                if seen.setdefault(value, found) != found:
                    seen[value] = _TypeAndRank(found.dtype, None)
    except CannotGuessError:
        pass
    return seen


def _inferred_on_loading(lazy: LazyProto, label: str, probes: dict[Value, _Probe]) -> dict[Value, _TypeAndRank]:
    """Return the types and ranks that onnxruntime infers on loading, for a model that runs on no generated input.

    The model has loaded in the sandbox, so it is safe to load here.
    """
    outputs = {info.name: info for info in create_session(lazy, label, resolve_providers(None)).get_outputs()}
    probed = {}
    for value, probe in probes.items():
        element = outputs[probe.scalar].type.removeprefix("tensor(").removesuffix(")")
        dtype = DataType(onnx.TensorProto.DataType.Value(element.upper()))
        rank, shape_of_sizes = None, outputs[probe.sizes].shape
        if shape_of_sizes and isinstance(shape_of_sizes[0], int):
            rank = shape_of_sizes[0]
        probed[value] = _TypeAndRank(dtype, rank)
    return probed
