"""Estimates the work of a run from symbolic shapes. Counting, unlike timing, picks the same probes on any machine."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from tracefold.ir import traits
from tracefold.ir.graph import Node
from tracefold.ir.model import all_nodes, all_values
from tracefold.ir.query import reads
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import Dim, Shape
from tracefold.shapes.facts import Op, UnknownError

# Work is counted in floating-point operations of a matrix product. These take as long as so many of them:
_ELEMENT = 40  # writing one element of any other op
_NODE = 100_000  # starting a node
_TRACED_NODE = 20_000  # looking up the shapes of a node that does not run
_FED = 1000  # making up one element of an input, and sending it
_WEIGHT_BYTE = 5  # reading one byte of weights
_FREE = traits.VIEWS | traits.names("Constant Identity Shape Size")
_UNKNOWN_WIDTH = 256  # A value of unknown shape is taken to have this many elements for each row and token.


class CostModel:
    """The work of one run of a model, as a function of its sizes. If `only` some nodes run, the others are traced."""

    def __init__(self, shapes: ShapeAnalysis, only: Sequence[Node] | None = None) -> None:
        values = all_values(shapes.root) if only is None else {value for node in only for value in reads(node)}
        self.weight_bytes = sum(value.weight.nbytes for value in values if value.weight is not None)
        self._fixed = _WEIGHT_BYTE * self.weight_bytes
        self._terms: Counter[Shape] = Counter()  # sizes whose product is to be counted so many times
        self._unknown_values = 0
        if only is not None:
            self._fixed += _TRACED_NODE * len(shapes.root)
            self._terms.update({shapes[value].shape or (): _FED for value in shapes.root.inputs})
        for node in all_nodes(shapes.root) if only is None else only:
            self._fixed += _NODE
            if node.op_type not in _FREE:
                self._count(shapes, node)

    def _count(self, shapes: ShapeAnalysis, node: Node) -> None:
        for value in node.outputs:
            shape = shapes[value].shape
            if shape is None:
                self._unknown_values += 1
            else:
                self._terms[shape] += _ELEMENT
        if op := shapes.op(node):
            with suppress(UnknownError, IndexError):
                self._terms[_multiplications(op)] += 2

    def of_run(self, size_of: Callable[[Dim], int], rows: int, length: int) -> int:
        known = {size: max(size_of(size), 0) for size in {size for shape in self._terms for size in shape}}
        work = sum(times * math.prod(known[size] for size in shape) for shape, times in self._terms.items())
        return self._fixed + work + self._unknown_values * _ELEMENT * _UNKNOWN_WIDTH * rows * length


def _multiplications(op: Op) -> Shape:
    if op.type in ("MatMul", "MatMulInteger", "QLinearMatMul"):
        return (*op.shape(op.out), op.shape(0)[-1])
    if op.type == "Gemm":
        return (*op.shape(0), op.shape(op.out)[-1])
    if op.type in ("Conv", "ConvInteger"):
        return (*op.shape(op.out), *op.shape(1)[1:])
    if op.type == "ConvTranspose":
        return (*op.shape(0), *op.shape(1)[1:])
    if op.type in ("LSTM", "GRU", "RNN"):
        return (*op.shape(0)[:2], *op.shape(2), 2)
    if op.type == "Attention":
        return (*op.shape(0), op.shape(1)[-2], 2)
    raise UnknownError
