"""What is known about a value, and a view of a node through those facts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tracefold.ir.graph import Node, Value
from tracefold.shapes.dims import Dim, InvalidNodeError, Shape, static
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight, tensor_bytes

_T = TypeVar("_T")
MOST_VALUES = 64  # Longer integer tensors are data, not shapes.
TRACKED = frozenset([DataType.INT64, DataType.INT32, DataType.BOOL])
FLOATS = frozenset([DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16])
# The types that plain numpy holds, and so an .npz file.
PLAIN = frozenset(dtype for dtype in DataType if dtype.is_integer() and dtype.bitwidth >= 8)
PLAIN |= {DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BOOL}
_NOT_REAL = frozenset([DataType.STRING, DataType.COMPLEX64, DataType.COMPLEX128])


class UnknownError(Exception):
    """A fact that a rule needs is not known, so the rule does not apply."""


class Facts(NamedTuple):
    """What is known about a value: its type, its shape and, for a small integer tensor, its elements."""

    dtype: DataType = DataType.UNDEFINED
    shape: Shape | None = None
    values: tuple[Dim | None, ...] | None = None  # of a small integer tensor, flattened
    container: bytes | None = None  # the serialized type of a sequence, optional or map

    @property
    def nbytes(self) -> int | None:
        dims = static(self.shape)
        if dims is None or self.dtype in (DataType.UNDEFINED, DataType.STRING):
            return None
        return tensor_bytes(self.dtype, math.prod(dims))


def facts_of_weight(weight: Weight, fixed: bool = True) -> Facts:
    """Return the facts of a constant. They include its elements only if those are `fixed`."""
    if fixed and weight.dtype in TRACKED and weight.size <= MOST_VALUES:
        return Facts(weight.dtype, weight.dims, tuple(map(int, weight.numpy().ravel().tolist())))
    return Facts(weight.dtype, weight.dims)


class Op:
    """A standard node with the facts of its values. Asking for what is not known raises `UnknownError`."""

    __slots__ = ("constant_of", "facts_of", "node", "opset", "type")

    def __init__(
        self,
        node: Node,
        opset: int,
        facts_of: Callable[[Value], Facts],
        constant_of: Callable[[Value], Weight | None],
    ) -> None:
        self.node = node
        self.type = node.op_type
        self.opset = opset
        self.facts_of = facts_of
        self.constant_of = constant_of

    def __getitem__(self, index: int) -> Value:
        inputs = self.node.inputs
        if index < len(inputs):
            value = inputs[index]
            if value is not None:
                return value
        raise UnknownError

    def get(self, index: int) -> Value | None:
        inputs = self.node.inputs
        if index < len(inputs):
            return inputs[index]
        return None

    @property
    def inputs(self) -> list[Value]:
        """Return the inputs that are given."""
        return [value for value in self.node.inputs if value is not None]

    @property
    def out(self) -> Value:
        return self.node.outputs[0]

    def attr(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        if attribute is None:
            return default
        return attribute.value

    def flag(self, name: str, default: bool = False) -> bool:
        """Return an attribute that is 0 or 1. Runtimes disagree on what any other number means."""
        number = self.attr(name, default)
        if number not in (0, 1):
            raise InvalidNodeError(f"{name} is neither 0 nor 1")
        return bool(number)

    def _value(self, which: int | Value) -> Value:
        if isinstance(which, int):
            return self[which]
        return which

    def dtype(self, which: int | Value = 0) -> DataType:
        dtype = self.facts_of(self._value(which)).dtype
        if dtype == DataType.UNDEFINED:
            raise UnknownError
        return dtype

    def shape(self, which: int | Value = 0) -> Shape:
        if isinstance(which, int):
            which = self[which]
        shape = self.facts_of(which).shape
        if shape is None:
            raise UnknownError
        return shape

    def rank(self, which: int | Value = 0) -> int:
        return len(self.shape(which))

    def dims(self, which: int | Value = 0) -> tuple[int, ...]:
        """Return a shape that is wholly static."""
        return known(static(self.shape(which)))

    def weight(self, which: int | Value) -> Weight:
        return known(self.constant_of(self._value(which)))

    def scalar(self, which: int | Value) -> Any:
        """Return the only element of a constant, if it is a real number."""
        weight = self.weight(which)
        if weight.size != 1 or weight.dtype in _NOT_REAL:
            raise UnknownError
        return weight.numpy().reshape(())[()]

    def vector(self, index: int, name: str = "") -> Sequence[Dim | None] | None:
        """Return a list of sizes, given as an input or in older opsets as the attribute `name`; None if absent."""
        value = self.get(index)
        if value is None:
            listed: Sequence[int] | None = self.attr(name)
            return listed
        facts = self.facts_of(value)
        if facts.values is not None:
            return facts.values
        weight = self.constant_of(value)
        if weight is not None and weight.dtype in TRACKED and weight.size <= MOST_VALUES**2:
            return [int(item) for item in weight.numpy().flat]
        length = math.prod(self.dims(value))
        if length > MOST_VALUES:
            raise UnknownError
        return [None] * length

    def ints(self, index: int, name: str = "") -> tuple[int, ...] | None:
        """Return a list as `vector` does, but only if all its items are static."""
        vector = self.vector(index, name)
        if vector is None:
            return None
        return known(static(vector))

    def axis(self, default: int = 0) -> int:
        return normal_axis(self.attr("axis", default), self.rank())


def known(fact: _T | None) -> _T:
    """Return a fact, or raise `UnknownError` if it is None, which makes the calling rule decline."""
    if fact is None:
        raise UnknownError
    return fact


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidNodeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Sequence[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    if len(set(normal)) != len(normal):
        raise InvalidNodeError("an axis is repeated")
    return normal
