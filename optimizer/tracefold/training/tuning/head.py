"""Makes a new linear layer the model's only output, for --head."""

from __future__ import annotations

import numpy as np
from onnx.helper import set_model_props

from tracefold.errors import TracefoldError, present, suggest
from tracefold.events import Changed, Event, Note
from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_values
from tracefold.ir.query import describe
from tracefold.options.training import TrainingOptions
from tracefold.program.program import Program
from tracefold.shapes import dims
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import FLOATS, Facts
from tracefold.shapes.text import facts_text
from tracefold.training.data.classes import CLASS_NAMES
from tracefold.training.tuning.layers import behind_final_layer
from tracefold.training.tuning.pooling import pooled
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import flattened
from tracefold.verify.structure import ValueNumbers
from tracefold.verify.verdict import FAILED, PASSED, Verdict
from tracefold.weights.datatypes import DataType

WEIGHT, BIAS, OUTPUT = "head.weight", "head.bias", "logits"


class HeadReplaced(Note):
    template = (
        "the model has a head of that size, and --head starts a new one; "
        "to train the old one further, leave out --head and --pool"
    )


class PoolingKept(Note):
    template = "--pool has no effect, as the model keeps the pooling of its earlier head"


def put_head_on(program: Program, options: TrainingOptions) -> list[Event]:
    model, b = program.model, Builder(program.shapes())
    features, earlier = _features(b, options), model.graph.initializers.get(WEIGHT)
    notes: list[Note] = []
    if earlier is not None and present(earlier.weight).dims == (options.head, b.shape(features)[-1]):
        notes.append(HeadReplaced())
    is_pooled = earlier is not None and options.head_at is None and len(b.shape(features)) == 2
    if b.shapes[features].dtype != DataType.FLOAT:
        features = b.Cast(features, to=DataType.FLOAT)
    if options.pool is not None and is_pooled:
        notes.append(PoolingKept())
    elif options.pool is not None:
        features = pooled(b, features, options.pool)
    _free_names(model)
    logits = _linear(b, _as_rows(b, features), options)
    b.move_into(model.graph)
    logits.rename(OUTPUT)
    set_model_props(model.header, {e.key: e.value for e in model.header.metadata_props if e.key != CLASS_NAMES})
    sizes = b.shapes.as_declared(b.shape(logits))
    model.graph.set_outputs([model.declare(logits, DataType.FLOAT, sizes)])
    return [*notes, Changed("nodes cut off", remove_dead(model, b.shapes.semantics, model.graph))]


def check_head(comparison: Comparison) -> Verdict:
    """Prove that each node which the result has kept computes what it does in the original."""
    before, after, numbers = flattened(comparison.before), flattened(comparison.after), ValueNumbers()
    old, new = numbers.of_model(before), numbers.of_model(after)
    by_name = {value.name: old[value] for node in before.graph for value in node.outputs if value.name != OUTPUT}
    for node in after.graph:
        if any(by_name.get(value.name, new[value]) != new[value] for value in node.outputs if value.name):
            return Verdict(FAILED, f"under the new head, {describe(node)} is not computed as in the original")
    return Verdict(PASSED, "the model under the head is the original's")


def _features(b: Builder, options: TrainingOptions) -> Value:
    """Return the value that the head reads: the named one, or the input of the model's last linear layer."""
    model = b.model
    if options.head_at is not None:
        of_main_graph = [each for each in all_values(model.graph) if each.graph is model.graph]
        value = _named(model, "--head-at", options.head_at, of_main_graph)
    else:
        value = model.graph.outputs[0]
        if options.output_name:
            value = _named(model, "--output-name", options.output_name, list(model.graph.outputs))
        value = behind_final_layer(b.shapes, value) or value
    _fill_in_declared_sizes(b, value)
    facts = b.shapes[value]
    if facts.dtype not in FLOATS or not facts.shape:
        cause = f"a head needs a float tensor whose axes are known, and {value.name!r} is {facts_text(facts)}"
        raise TracefoldError(cause, file=model.label, hint="Name another value with --head-at.")
    return value


def _named(model: Model, flag: str, name: str, values: list[Value]) -> Value:
    by_name = {value.name: value for value in values}
    if name not in by_name:
        raise TracefoldError(f"{flag} {name!r} names no value", file=model.label, hint=suggest(name, by_name))
    return by_name[name]


def _fill_in_declared_sizes(b: Builder, value: Value) -> None:
    """Take a value's declared sizes where inference has none. A wrong width fails when the head is verified."""
    facts, declared = b.shapes[value], b.shapes.declared(value).shape
    if declared is None or (facts.shape is not None and len(facts.shape) != len(declared)):
        return
    inferred = facts.shape or [dims.unknown() for _ in declared]
    pairs = zip(inferred, declared, strict=True)
    sizes = [theirs if isinstance(theirs, int) and not isinstance(ours, int) else ours for ours, theirs in pairs]
    b.shapes[value] = Facts(facts.dtype, tuple(sizes))


def _as_rows(b: Builder, features: Value) -> Value:
    """Return [examples, features], or [examples, positions, features] for a label at each position."""
    shape = b.shape(features)
    if len(shape) > 3 and set(shape[2:]) == {1}:
        return b.Flatten(features)
    if len(shape) > 3 or not isinstance(shape[-1], int):
        given = facts_text(b.shapes[features])
        cause = f"a head needs a fixed number of features on the last axis, and would get {given}"
        raise TracefoldError(cause, file=b.model.label, hint="Pass --pool mean, or name another value with --head-at.")
    return features


def _free_names(model: Model) -> None:
    for value in list(all_values(model.graph)):
        if value.name in (WEIGHT, BIAS, OUTPUT):
            if value.is_graph_input and not value.is_initializer:
                raise TracefoldError(f"has an input called {value.name!r}", file=model.label, hint="Rename it.")
            value.rename(model.fresh_name(f"old.{value.name}"))


def _linear(b: Builder, rows: Value, options: TrainingOptions) -> Value:
    """Add a linear layer whose weights are laid out and drawn as in PyTorch's `Linear`."""
    width, rng = b.shape(rows)[-1], np.random.default_rng([options.seed, *WEIGHT.encode()])
    assert isinstance(width, int) and options.head is not None
    weight = b.const(rng.uniform(-1, 1, (options.head, width)) / width**0.5, np.float32)
    bias = b.const(rng.uniform(-1, 1, options.head) / width**0.5, np.float32)
    weight.name, bias.name = WEIGHT, BIAS
    if len(b.shape(rows)) == 2:
        return b.Gemm(rows, weight, bias, transB=1)
    return b.Add(b.MatMul(rows, b.Transpose(weight)), bias)
