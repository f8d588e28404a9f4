"""Builds the nodes that compute with the input sizes, and the guard against sizes that a program cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tracefold.ir.edit import take_over
from tracefold.ir.graph import Node, Value
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.variants.sizes.exports import Axis
from tracefold.variants.sizes.formulas import Formula
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

GUARD = "tracefold_guard: this program does not take these input sizes"


class SizeBuilder(Builder):
    """A node builder for arithmetic on input sizes. Each size is a vector with one element."""

    def __init__(self, shapes: ShapeAnalysis, symbols: Sequence[Axis]) -> None:
        super().__init__(shapes)
        self.feeds: dict[str, Weight] = {}
        self._symbols = symbols
        self._inputs = {value.name: value for value in self.model.graph.inputs}
        self._known: dict[object, Value] = {}
        self._must_be_zero: list[Value] = []

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def number(self, number: int) -> Value:
        return self.const([number], np.int64)

    def size(self, axis: Axis) -> Value:
        name, index = axis
        if (name, index) not in self._known:
            self._known[name, index] = self.Gather(self.Shape(self._inputs[name]), [index])
        return self._known[name, index]

    def symbol(self, index: int) -> Value:
        return self.size(self._symbols[index])

    def formula(self, formula: Formula) -> Value:
        key = repr([[[factor, *symbols] for factor, symbols in formula.products], formula.divisor])
        if key not in self._known:
            total = reduce(self.Add, (self._product(*each) for each in formula.products))
            self._known[key] = total if formula.divisor == 1 else self._divided(total, formula.divisor)
        return self._known[key]

    def _product(self, factor: int, symbols: Sequence[int]) -> Value:
        factors = list(map(self.symbol, symbols))
        if factor != 1 or not factors:
            factors.append(self.number(factor))
        return reduce(self.Mul, factors)

    def _divided(self, total: Value, divisor: int) -> Value:
        """Return a quotient, and require that it is exact, as the exports do not show how the model rounds."""
        quotient = self.Div(total, self.number(divisor))
        self.require_equal(self.Mul(quotient, self.number(divisor)), total)
        return quotient

    def vector(self, formulas: Sequence[Formula]) -> Value:
        return self.Concat(*map(self.formula, formulas), axis=0)

    def cast(self, integers: Value, dtype: DataType) -> Value:
        return integers if dtype == DataType.INT64 else self.Cast(integers, to=dtype)

    def feed(self, name: str, weight: Weight, shape: Sequence[int | None]) -> Value:
        value = self.model.declare(Value(name), weight.dtype, shape)
        self.model.graph.add_input(value)
        self.feeds[name] = weight
        return value

    def require_equal(self, first: Value, second: Value) -> None:
        self._must_be_zero.append(self.Sub(first, second))

    def require_at_most(self, size: Value, largest: int) -> None:
        self._must_be_zero.append(self.Div(size, self.number(largest + 1)))

    def guard_outputs(self) -> None:
        """Make each output wait for a node that fails unless all that was required holds."""
        if not self._must_be_zero:
            return
        terms = self.Concat(*self._must_be_zero, axis=0)
        zero = self.Gather(self.number(0), self.ReduceSum(self.Mul(terms, terms)))
        self.nodes[-1].name = GUARD
        for output in dict.fromkeys(self.model.graph.outputs):
            if output.producer is not None and self.model.declared[output].type.HasField("tensor_type"):
                guarded = self.Reshape(output, self.Add(self.Shape(output), zero))
                take_over(self.model, output, guarded)
                output.rename(self.model.fresh_name(f"{guarded.name}.unguarded"))
