"""Rewrites the `ai.onnx.ml` ops that hold their weights in attributes as standard ops whose weights are fed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from tracefold.events import Changed
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.attributes import attr
from tracefold.ir.edit import remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_nodes
from tracefold.program.program import Binding, Program
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import UnknownError, known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

WEIGHT_ATTRIBUTES = {
    "Imputer": ("imputed_value_floats",),
    "Scaler": ("offset", "scale"),
    "LinearRegressor": ("coefficients", "intercepts"),
    "LinearClassifier": ("coefficients", "intercepts"),
}
_OLDEST_OPSET, _OPSET_IF_FREE = 9, 13


class _Lowering(Builder):
    """Builds what stands for one node. Asking for what the node lacks raises `UnknownError`, and it then stays."""

    def __init__(self, program: Program, node: Node, place: int) -> None:
        super().__init__(program.shapes())
        self.node, self._stem = node, f"{node.op_type.lower()}{place}"
        self.fed: dict[Value, Weight] = {}

    @property
    def data(self) -> Value:
        return known(self.node.inputs[0])

    @property
    def rank(self) -> int | None:
        shape = self.shapes[self.data].shape
        return None if shape is None else len(shape)

    def numbers(self, attribute: str) -> Array:
        return np.array(known(attr(self.node, attribute) or None), np.float32)

    def feed(self, attribute: str, array: Array) -> Value:
        weight = Weight.from_array(array)
        value = Value(self.model.fresh_name(f"{self._stem}.{attribute}"))
        self.fed[value] = weight
        self.shapes[value] = self.shapes[Value(weight=weight)]
        return value

    def cast(self, value: Value, dtype: DataType = DataType.FLOAT) -> Value:
        if self.shapes[value].dtype == dtype:
            return value
        return self.Cast(value, to=dtype)


def _imputer(b: _Lowering) -> Sequence[Value]:
    data, fill = b.data, b.numbers("imputed_value_floats")
    replaces_nan = np.isnan(attr(b.node, "replaced_value_float", 0.0))
    if not replaces_nan or b.shapes[data].dtype != DataType.FLOAT or b.shape(data)[1:] != fill.shape:
        raise UnknownError
    return [b.Where(b.IsNaN(data), b.feed("fill", fill), data)]


def _scaler(b: _Lowering) -> Sequence[Value]:
    data = b.data
    if (b.rank or 0) > 2:  # onnxruntime then does not scale along the last axis.
        raise UnknownError
    dtype = DataType.DOUBLE if b.shapes[data].dtype == DataType.DOUBLE else DataType.FLOAT
    offset, scale = (b.feed(name, b.numbers(name).astype(dtype.numpy())) for name in ("offset", "scale"))
    return [b.cast(b.Mul(b.Sub(b.cast(data, dtype), offset), scale))]


def _scores(b: _Lowering, columns: int) -> Value:
    coefficients = b.numbers("coefficients")
    if columns < 1 or coefficients.size % columns:
        raise UnknownError
    matrix, rows = coefficients.reshape(columns, -1).T, b.cast(b.data)
    if b.rank != 2:
        rows = b.Reshape(rows, [-1, len(matrix)])
    scores = b.MatMul(rows, b.feed("coefficients", matrix))
    if len(attr(b.node, "intercepts", ())) != columns:
        return scores
    return b.Add(scores, b.feed("intercepts", b.numbers("intercepts")))


def _linear_regressor(b: _Lowering) -> Sequence[Value]:
    if attr(b.node, "post_transform", "NONE") != "NONE":
        raise UnknownError
    return [_scores(b, attr(b.node, "targets", 1))]


def _linear_classifier(b: _Lowering) -> Sequence[Value]:
    labels = known(attr(b.node, "classlabels_strings") or attr(b.node, "classlabels_ints"))
    if len(labels) < 2 or len(b.numbers("intercepts")) != len(labels):
        raise UnknownError  # onnxruntime makes up a second column for a single score.
    scores = _scores(b, len(labels))
    label = b.Gather(b.const(labels), b.ArgMax(scores, axis=1, keepdims=0))
    match attr(b.node, "post_transform", "NONE"):
        case "NONE":
            return [label, scores]
        case "LOGISTIC":
            return [label, b.Sigmoid(scores)]
        case "SOFTMAX":
            return [label, b.Softmax(scores, axis=1)]
    raise UnknownError


_LOWERINGS: dict[str, Callable[[_Lowering], Sequence[Value]]] = {
    "Imputer": _imputer,
    "Scaler": _scaler,
    "LinearRegressor": _linear_regressor,
    "LinearClassifier": _linear_classifier,
}


def feed_attribute_weights(program: Program, places: Sequence[int]) -> list[Changed]:
    """Lower some nodes to standard ops whose weights are fed. `places` index the fingerprint's nodes."""
    model, nodes = program.model, Fingerprint(program.model).nodes
    if model.opset < _OLDEST_OPSET and all(node.domain for node in all_nodes(model.graph)):
        model.opsets[""] = _OPSET_IF_FREE
    lowered = 0
    for place in places:
        node = nodes[place]
        if model.opset < _OLDEST_OPSET or node.domain != "ai.onnx.ml" or not program.shapes().semantics.signature(node):
            continue
        b = _Lowering(program, node, place)
        with suppress(UnknownError):
            _replace(program, b, _LOWERINGS[node.op_type](b))
            lowered += 1
        b.discard()
    return [Changed("nodes lowered", lowered)]


def _replace(program: Program, b: _Lowering, results: Sequence[Value]) -> None:
    model = program.model
    for value, weight in b.fed.items():
        model.graph.add_input(model.declare(value, weight.dtype, weight.dims))
        program.bindings[value.name] = Binding([weight])
    b.move_after(b.node)
    for old, new in zip(b.node.outputs, results, strict=True):
        old.redirect_to(new)
        take_over(model, old, new)
    remove_node(b.node)
