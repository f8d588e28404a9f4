"""`Tensor`, its operators, and running what they record."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, overload

import numpy as np
import numpy.typing as npt
import onnx

from tracefold.api.cache import TraceCache
from tracefold.dump.trace import trace as trace_lines
from tracefold.dump.view import View
from tracefold.errors import TracefoldError
from tracefold.ir.numbering import Numbering
from tracefold.lazy.graph import INPUT, Cell, Trace, record, schema_of
from tracefold.weights.blocks import Array

cache = TraceCache()
"""The cache that every lazy tensor runs in."""

_promoting = ContextVar("promoting", default=True)


@contextmanager
def no_promotion() -> Iterator[None]:
    """Keep constants baked in for a block of code, in this thread or task. `as_input` still holds."""
    token = _promoting.set(False)
    try:
        yield
    finally:
        _promoting.reset(token)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return op("Floor", a / b) if a.dtype.kind == "f" else op("Div", a - a % b, b)


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    return a - (a // b) * b if a.dtype.kind == "f" else op("Mod", a, b)


def _binary(how: str | Callable[[Tensor, Tensor], Tensor], reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        operands = _in_common_type(self, other, fractional=how == "Div")
        a, b = reversed(operands) if reflected else operands
        return op(how, a, b) if isinstance(how, str) else how(a, b)

    return method


class Tensor:
    """An array, or the promise of one. Python floats become float32 and Python integers int64."""

    __array_ufunc__ = None  # so that `array * tensor` is recorded too

    def __init__(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> None:
        array = np.array(value, dtype)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            raise TracefoldError(f"a Tensor holds numbers or booleans, not {array.dtype}")
        self._cell = Cell(array.dtype, array.shape, array)
        self._ran: tuple[Trace, dict[int, str]] | None = None

    @classmethod
    def _of(cls, cell: Cell) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._cell, tensor._ran = cell, None
        return tensor

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._cell.dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """None stands for what is not known until the tensor is computed."""
        return self._cell.shape

    def as_input(self, name: str | None = None) -> Tensor:
        """Return this value as one that enters traces as an input from the start."""
        array = self.numpy()
        return Tensor._of(Cell(array.dtype, array.shape, array, INPUT, name))

    def numpy(self) -> Array:
        """Compute the tensor if that has not happened yet, and return a copy of its value."""
        return compute(self)[0]

    def trace(self) -> str:
        """Return the trace that computed this tensor, or that would now. The cache counts that as seeing it."""
        sessions = cache._cache
        trace = self._ran[0] if self._ran else Trace.of([self._cell])
        source = sessions.compiler.read(trace.model)
        promoted = self._ran[1] if self._ran else sessions.decide(source, _promoting.get()).promoted
        model = sessions.compiler.transform(source, promoted).model
        view = View(model, Numbering(model, inputs_first=False))
        model.graph.set_inputs(sorted(model.graph.inputs, key=view.numbering.value))
        return "".join(f"{line}\n" for line in trace_lines(view))

    def to_onnx(self) -> onnx.ModelProto:
        """Return the graph behind this tensor. Its inputs are those made with `as_input`."""
        return (Trace.of([self._cell]) if self._ran is None else self._ran[0]).export()

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide), _binary(_floor_divide, True)
    __mod__, __rmod__ = _binary(_modulo), _binary(_modulo, True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", True)
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def __neg__(self) -> Tensor:
        return op("Neg", self)

    def __abs__(self) -> Tensor:
        return op("Abs", self)

    def __invert__(self) -> Tensor:
        return op("Not", self)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        array = self._cell.array
        return f"Tensor({'<not computed>' if array is None else array}, dtype={self.dtype}, shape={self.shape})"


def _in_common_type(first: Tensor, other: Any, fractional: bool = False) -> list[Tensor]:
    """Python numbers take the tensor's type. Floats win over integers without getting wider."""
    literal = not hasattr(other, "dtype")
    second = other if isinstance(other, Tensor) else Tensor(other)
    floats = [tensor.dtype for tensor in (first, second) if tensor.dtype.kind == "f"]
    if literal and (first.dtype.kind == "f" or (not floats and first.dtype.kind != "b")):
        dtype = first.dtype
    else:
        dtype = np.result_type(*(floats or (first.dtype, second.dtype)))
    if fractional and dtype.kind != "f":
        dtype = np.dtype(np.float32)
    second = Tensor(other, dtype) if literal else second
    return [tensor if tensor.dtype == dtype else op("Cast", tensor, to=dtype) for tensor in (first, second)]


@overload
def op(op_type: str, /, *inputs: Any, outputs: Literal[1] = 1, **attributes: Any) -> Tensor: ...
@overload
def op(op_type: str, /, *inputs: Any, outputs: int, **attributes: Any) -> Tensor | tuple[Tensor, ...]: ...
def op(op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    """Record any ONNX op: `op("Softmax", x, axis=-1)`, or `op("TopK", x, [2], outputs=2)` for a tuple.

    None leaves an input out. A Python number or list takes the type that the op needs beside its other inputs.
    """
    formals = schema_of(op_type).inputs
    kinds = [formals[min(index, len(formals) - 1)].type_str if formals else "" for index in range(len(inputs))]
    bound = {kind: value.dtype for kind, value in zip(kinds, inputs, strict=True) if hasattr(value, "dtype")}
    bound["tensor(int64)"] = np.int64
    cells = [
        None if value is None else _cell(value, bound.get(kind)) for kind, value in zip(kinds, inputs, strict=True)
    ]
    results = tuple(map(Tensor._of, record(op_type, cells, attributes, outputs)))
    return results[0] if outputs == 1 else results


def _cell(value: Any, dtype: npt.DTypeLike | None) -> Cell:
    if isinstance(value, Tensor):
        return value._cell
    tensor = Tensor(value)
    truncates = dtype is not None and np.dtype(dtype).kind != "f" and tensor.dtype.kind == "f" and np.size(value)
    return (tensor if truncates or hasattr(value, "dtype") else Tensor(value, dtype))._cell


def compute(*tensors: Tensor) -> Sequence[Array]:
    """Compute several tensors in one trace, and return copies of their values."""
    pending = [tensor for tensor in tensors if tensor._cell.array is None]
    if pending:
        trace = Trace.of([tensor._cell for tensor in pending])
        bound = cache._cache.bind(trace.model, _promoting.get())
        for cell, array in zip(trace.outputs, bound.run(trace.feed), strict=True):
            cell.settle(array)
        for tensor in pending:
            tensor._ran = (trace, bound.session.promoted)
    return [np.array(tensor._cell.array) for tensor in tensors]
