"""`Tensor`, its operators, and running what they record."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import numpy.typing as npt
import onnx

from tracefold.api.cache import TraceCache, session_cache_of
from tracefold.compiler.source import SourceModel
from tracefold.dump.trace import trace as trace_lines
from tracefold.dump.view import View
from tracefold.errors import TracefoldError
from tracefold.ir.numbering import Numbering
from tracefold.lazy.graph import INPUT, LazyValue, Trace, record, schema_of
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


def _floor_divide(left: Tensor, right: Tensor) -> Tensor:
    if _is_float(left.dtype):
        return op("Floor", left / right)
    return op("Div", left - left % right, right)  # Div alone would round toward zero.


def _modulo(left: Tensor, right: Tensor) -> Tensor:
    if _is_float(left.dtype):
        return left - (left // right) * right  # For floats, Mod takes the sign of the dividend, and Python does not.
    return op("Mod", left, right)


def _is_float(dtype: npt.DTypeLike) -> bool:
    return np.dtype(dtype).kind == "f"


def _is_untyped(value: Any) -> bool:
    """Return whether a value is a Python number or list, whose type may follow that of another operand."""
    return not hasattr(value, "dtype")


def _binary(
    operation: str | Callable[[Tensor, Tensor], Tensor], reflected: bool = False
) -> Callable[[Tensor, Any], Tensor]:
    """Return the method behind an operator. `operation` is an ONNX op, or a function that records several."""

    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        left, right = _in_common_type(self, other, needs_float=operation == "Div")
        if reflected:
            left, right = right, left
        if isinstance(operation, str):
            return op(operation, left, right)
        return operation(left, right)

    return method


class _Run(NamedTuple):
    """How a tensor was computed."""

    trace: Trace
    promoted: dict[int, str]


class Tensor:
    """An array, or the promise of one. Python floats become float32 and Python integers int64."""

    __array_ufunc__ = None  # so that `array * tensor` is recorded too

    def __init__(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> None:
        array = np.array(value, dtype)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if dtype is None and array.dtype == np.float64 and _is_untyped(value):
            array = array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            raise TracefoldError(f"a Tensor holds numbers or booleans, not {array.dtype}")
        self._value = LazyValue(array.dtype, array.shape, array)
        self._run: _Run | None = None

    @classmethod
    def _of(cls, value: LazyValue) -> Tensor:
        tensor = cls.__new__(cls)
        tensor._value, tensor._run = value, None
        return tensor

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """None stands for what is not known until the tensor is computed."""
        return self._value.shape

    def as_input(self, name: str | None = None) -> Tensor:
        """Return this value as one that enters traces as an input from the start."""
        array = self.numpy()
        return Tensor._of(LazyValue(array.dtype, array.shape, array, INPUT, name))

    def numpy(self) -> Array:
        """Compute the tensor if that has not happened yet, and return a copy of its value."""
        return compute(self)[0]

    def trace(self) -> str:
        """Return the trace that computed this tensor, or that would now. The cache counts that as seeing it."""
        compiler = session_cache_of(cache).compiler
        source = compiler.read(self._trace().model)
        model = compiler.transform(source, self._promoted(source)).model
        view = View(model, Numbering(model, inputs_first=False))
        model.graph.set_inputs(sorted(model.graph.inputs, key=view.numbering.value))
        return "".join(f"{line}\n" for line in trace_lines(view))

    def to_onnx(self) -> onnx.ModelProto:
        """Return the graph behind this tensor. Its inputs are those made with `as_input`."""
        return self._trace().export()

    def _trace(self) -> Trace:
        if self._run is None:
            return Trace.of([self._value])
        return self._run.trace

    def _promoted(self, source: SourceModel) -> dict[int, str]:
        if self._run is None:
            return session_cache_of(cache).decide(source, _promoting.get()).promoted
        return self._run.promoted

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide), _binary(_floor_divide, reflected=True)
    __mod__, __rmod__ = _binary(_modulo), _binary(_modulo, reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        equal = self.__eq__(other)
        if equal is NotImplemented:
            return NotImplemented
        return ~equal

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
        array = self._value.array
        return f"Tensor({'<not computed>' if array is None else array}, dtype={self.dtype}, shape={self.shape})"


def _in_common_type(first: Tensor, other: Any, needs_float: bool) -> tuple[Tensor, Tensor]:
    second = other if isinstance(other, Tensor) else Tensor(other)
    dtype = _common_type(first.dtype, second.dtype, second_is_untyped=_is_untyped(other))
    if needs_float and not _is_float(dtype):
        dtype = np.dtype(np.float32)
    if _is_untyped(other):
        second = Tensor(other, dtype)
    return _cast(first, dtype), _cast(second, dtype)


def _common_type(first: np.dtype[Any], second: np.dtype[Any], second_is_untyped: bool) -> np.dtype[Any]:
    """Python numbers take the tensor's type. Floats win over integers without getting wider."""
    if _is_float(first) and (second_is_untyped or not _is_float(second)):
        return first
    if _is_float(second) and not _is_float(first):
        return second
    if second_is_untyped and first != np.bool_:
        return first
    return np.result_type(first, second)


def _cast(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return op("Cast", tensor, to=dtype)


@overload
def op(op_type: str, /, *inputs: Any, outputs: Literal[1] = 1, **attributes: Any) -> Tensor: ...
@overload
def op(op_type: str, /, *inputs: Any, outputs: int, **attributes: Any) -> Tensor | tuple[Tensor, ...]: ...
def op(op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    """Record any ONNX op: `op("Softmax", x, axis=-1)`, or `op("TopK", x, [2], outputs=2)` for a tuple.

    None leaves an input out. A Python number or list takes the type that the op needs beside its other inputs.
    """
    typed_inputs = list(zip(inputs, _type_parameters(op_type, len(inputs)), strict=True))
    dtypes = {parameter: value.dtype for value, parameter in typed_inputs if not _is_untyped(value)}
    dtypes["tensor(int64)"] = np.int64
    operands = [_operand(value, dtypes.get(parameter)) for value, parameter in typed_inputs]
    results = tuple(map(Tensor._of, record(op_type, operands, attributes, outputs)))
    if outputs == 1:
        return results[0]
    return results


def _type_parameters(op_type: str, count: int) -> list[str]:
    """Return what the schema calls the type of each input, such as "T". A variadic last input repeats."""
    formals = schema_of(op_type).inputs
    if not formals:
        return [""] * count
    return [formals[min(index, len(formals) - 1)].type_str for index in range(count)]


def _operand(value: Any, dtype: npt.DTypeLike | None) -> LazyValue | None:
    """A Python number or list takes `dtype`, unless that would cut off fractions."""
    if value is None:
        return None
    if isinstance(value, Tensor):
        return value._value
    tensor = Tensor(value)
    if dtype is None or not _is_untyped(value):
        return tensor._value
    if _is_float(tensor.dtype) and not _is_float(dtype) and np.size(value) > 0:
        return tensor._value
    return Tensor(value, dtype)._value


def compute(*tensors: Tensor) -> Sequence[Array]:
    """Compute several tensors in one trace, and return copies of their values."""
    pending = [tensor for tensor in tensors if tensor._value.array is None]
    if pending:
        trace = Trace.of([tensor._value for tensor in pending])
        bound = session_cache_of(cache).bind(trace.model, _promoting.get())
        for value, array in zip(trace.outputs, bound.run(trace.feed), strict=True):
            value.set_result(array)
        for tensor in pending:
            tensor._run = _Run(trace, bound.session.promoted)
    return [np.array(tensor._value.array) for tensor in tensors]
