"""Compares a quantized model with its source node by node, using nothing of the code that quantized it.

Each node must be as it was, but for weights. onnxruntime computes those, and each of their blocks must be as close to
the source's as plain rounding would leave it.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from tracefold.ir.attributes import attr, attribute_key
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_graphs
from tracefold.ir.order import ancestors
from tracefold.ir.query import describe, reads
from tracefold.runtime.evaluate import evaluate
from tracefold.runtime.sandbox import RunError
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import known
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

_SPELLINGS = ("Identity", "Transpose", "Cast")
_AT_ONCE = 1 << 17  # values
_LEAST_FACTOR = 1 / 8


class _MismatchError(Exception):
    """A difference between two nodes."""


class LayerCheck:
    """The comparison of two models, whose graphs it takes over. `fed` names constants that `after` has as inputs."""

    def __init__(self, before: Model, after: Model, fed: Container[str], block_size: int) -> None:
        self._before, self._after, self._fed, self._block_size = before, ShapeAnalysis(after), fed, block_size
        self.compared = 0  # weights

    def fault(self) -> str | None:
        """Return the first difference that rounding does not explain."""
        for ours, theirs in zip(all_graphs(self._before.graph), all_graphs(self._after.root), strict=True):
            twins = {value.name: node for node in theirs for value in node.outputs}
            for node in ours:
                name = next((value.name for value in node.outputs if value.name), "")
                try:
                    if name in twins:
                        self._compare(node, twins[name])
                    elif _stored(node.outputs[0]) is None and any(value.use_count for value in node.outputs):
                        raise _MismatchError("is gone")
                except (_MismatchError, RunError) as error:
                    return f"{describe(node)} {error}"
        return None

    def _compare(self, node: Node, twin: Node) -> None:
        if node.op_type == "Gather" and twin.op_type != "Gather":
            self._compare_lookup(node, twin)
            return
        is_flipped = bool(attr(node, "transB")) != bool(attr(twin, "transB"))
        for each in (node, twin):
            each.remove_attribute("transB")
        forms = [(each.op_id, len(each.inputs), attribute_key(each, but_subgraphs=True)) for each in (node, twin)]
        changed = [
            index for index, pair in enumerate(zip(node.inputs, twin.inputs, strict=False)) if self._differ(*pair)
        ]
        if forms[0] != forms[1] or (is_flipped and 1 not in changed):
            raise _MismatchError("has changed")
        factors: Array | float = 1.0
        if changed == [0, 1] and _stored(node.inputs[0]) is None:  # A product's input may make up for scaled weights.
            unscaled, factors = _without_factors(known(twin.inputs[0]))
            changed = changed if self._differ(node.inputs[0], unscaled) else [1]
        for index in changed:
            source = _source_array(node.inputs[index])
            self._compare_weight(source.T if is_flipped and index == 1 else source, known(twin.inputs[index]), factors)

    def _differ(self, ours: Value | None, theirs: Value | None) -> bool:
        if ours is None or theirs is None:
            return ours is not theirs
        while ours.name != theirs.name and (node := theirs.producer) and (node.op_type, len(node.inputs)) == ("Sum", 1):
            theirs = known(node.inputs[0])
        if ours.weight is not None and theirs.weight is not None and theirs.name not in self._fed:
            return (ours.weight.dims, ours.weight.digest()) != (theirs.weight.dims, theirs.weight.digest())
        return ours.name != theirs.name

    def _compare_lookup(self, node: Node, twin: Node) -> None:
        """Compare a table with what its twin gives for all rows."""
        table, indices = _source_array(node.inputs[0]), known(node.inputs[1])
        rows, factors = _without_factors(twin.outputs[0])
        every_row = Value("every row", Weight.from_array(np.arange(len(table))))
        for each in ancestors([rows], inputs=lambda each: reads(each)[: 1 if each.op_type == "Gather" else None]):
            if each.op_type == "Gather":
                if self._differ(indices, each.inputs[1]):
                    raise _MismatchError("looks up other rows")
                each.replace_input(1, every_row)
        self._compare_weight(table, rows, factors)

    def _compare_weight(self, source: Array, value: Value, factors: Array | float) -> None:
        nodes = ancestors([value])
        leaves = {leaf.weight for node in nodes for leaf in reads(node) if leaf.producer is None}
        dequantizers = [node for node in nodes if node.op_type == "DequantizeLinear"]
        if len(dequantizers) != 1 or None in leaves:
            raise _MismatchError("reads another value")
        got = evaluate(self._after, nodes, [value], source.nbytes).get(value)
        if got is None or (got.shape, got.dtype) != (source.shape, source.dtype):
            raise _MismatchError("reads a weight of another shape or type")
        stored = [leaf for leaf in leaves if leaf is not None]
        integers = max((leaf for leaf in stored if leaf.dtype.bitwidth <= 8), key=lambda leaf: leaf.nbytes)
        bits = 8 if integers.nbytes >= source.size else 4
        precision = np.finfo(np.float16 if any(leaf.dtype == DataType.FLOAT16 for leaf in stored) else np.float32)
        if (attr(dequantizers[0], "axis") == 0) != (nodes[-1].op_type == "Transpose"):  # The blocks run down columns.
            source, got = source.T, got.T
        length = integers.dims[1] * 8 // bits if source.ndim > 2 else source.shape[1]
        source, got = source.reshape(-1, length), got.reshape(-1, length)
        step = max(1, _AT_ONCE // length)
        for start in range(0, len(source), step):
            want = self._blocks(source[start : start + step] / factors)
            error = _rms(self._blocks(got[start : start + step]) - want)
            noise = 2 * (precision.eps * np.abs(want).max(0) + 2**bits * float(precision.smallest_subnormal))
            if not (error <= 1.001 * _rms(_plainly_rounded(want, bits) - want) + noise).all():
                raise _MismatchError(f"reads a weight that is further from the source's than rounding to {bits} bits")
        self.compared += 1

    def _blocks(self, rows: Array) -> Array:
        """Return each block of some rows as a column."""
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % self._block_size)])
        return np.ascontiguousarray(padded.reshape(-1, self._block_size).T, np.float64)


def _stored(value: Value | None) -> Weight | None:
    """Return the constant of which a value is another name, type or transpose."""
    while value is not None and value.producer is not None and value.producer.op_type in _SPELLINGS:
        value = value.producer.inputs[0]
    return None if value is None else value.weight


def _source_array(value: Value | None) -> Array:
    weight = _stored(value)
    if value is None or weight is None or len(weight.dims) < 2:
        raise _MismatchError("reads another value")
    array = weight.numpy()
    for node in ancestors([value]):
        if node.op_type == "Transpose":
            array = array.transpose(attr(node, "perm"))
        elif node.op_type == "Cast":
            array = array.astype(DataType(attr(node, "to")).numpy())
    return array


def _without_factors(value: Value) -> tuple[Value, Array | float]:
    """Return what was multiplied by a vector of modest factors to give a value, and those factors."""
    node = value.producer
    weight = known(node.inputs[1]).weight if node is not None and node.op_type == "Mul" else None
    if node is None or weight is None or len(weight.dims) != 1 or weight.numpy().min() < _LEAST_FACTOR:
        return value, 1.0
    return known(node.inputs[0]), weight.numpy().astype(np.float32)


def _plainly_rounded(blocks: Array, bits: int) -> Array:
    """Return blocks rounded to 255 levels around zero, or to 16 that span each block and zero."""
    low, high = blocks.min(0, initial=0), blocks.max(0, initial=0)
    step = np.maximum(np.maximum(high, -low) / 127 if bits == 8 else (high - low) / 15, np.finfo(np.float64).tiny)
    levels = np.rint(blocks / step)
    if bits == 4:
        lowest = np.rint(low / step)
        levels = levels.clip(lowest, lowest + 15)
    return np.asarray(levels * step)


def _rms(blocks: Array) -> Array:
    return np.asarray(np.sqrt(np.square(blocks).mean(0)))
