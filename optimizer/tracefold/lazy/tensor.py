"""`Tensor`, with the operators and methods of a numpy array."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

from tracefold.lazy.elementwise import UFUNCS
from tracefold.lazy.functions import FUNCTIONS
from tracefold.lazy.graph import INPUT, LazyValue, constant
from tracefold.lazy.indexing import index
from tracefold.lazy.running import Run, compute_values, shape_of, trace_text
from tracefold.lazy.trace import Trace
from tracefold.weights.blocks import Array


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    function = UFUNCS[ufunc]

    def method(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            other = other._value
        elif other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        if reflected:
            return tensor_of(function(other, self._value))
        return tensor_of(function(self._value, other))

    return method


def _method(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return a method that calls a numpy function with the tensor as its first argument."""

    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        result: Tensor = function(self, *arguments, **keywords)
        return result

    return method


class Tensor:
    """An array that is computed only when its value is needed. Python floats become float32 and integers int64."""

    def __init__(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> None:
        self._value = constant(value, dtype)
        self._run: Run | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The sizes of the axes. None stands for what is not known until the tensor is computed."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape or shape_of(self._value))

    @property
    def size(self) -> int:
        return math.prod(shape_of(self._value))

    def as_input(self, name: str | None = None) -> Tensor:
        """Return this value as one that enters traces as an input from the start."""
        array = self._array()
        return tensor_of(LazyValue(array.dtype, array.shape, array, kind=INPUT, name=name))

    def numpy(self) -> Array:
        """Compute the tensor if that has not happened yet, and return a copy of its value."""
        return self._array().copy()

    def _array(self) -> Array:
        if self._value.array is None:
            self._run = compute_values([self._value])
        assert self._value.array is not None
        return self._value.array

    def item(self) -> Any:
        return self._array().item()

    def tolist(self) -> Any:
        return self._array().tolist()

    def trace(self) -> str:
        """Return the trace that computed this tensor, or that would now. The cache counts that as seeing it."""
        if self._run is None:
            return trace_text(Trace([self._value]), None)
        return trace_text(*self._run)

    def to_onnx(self) -> onnx.ModelProto:
        """Return the graph behind this tensor. Its inputs are those made with `as_input`."""
        trace = self._run.trace if self._run else Trace([self._value])
        return trace.model(for_export=True)

    __add__, __radd__ = _operator(np.add), _operator(np.add, reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, reflected=True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, reflected=True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, reflected=True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, reflected=True)
    __and__ = __rand__ = _operator(np.bitwise_and)
    __or__ = __ror__ = _operator(np.bitwise_or)
    __xor__ = __rxor__ = _operator(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _method(np.negative), _method(np.positive)
    __abs__, __invert__ = _method(np.absolute), _method(np.invert)

    sum, prod, cumsum = _method(np.sum), _method(np.prod), _method(np.cumsum)
    mean, var, std = _method(np.mean), _method(np.var), _method(np.std)
    max, min, argmax, argmin = _method(np.max), _method(np.min), _method(np.argmax), _method(np.argmin)
    any, all, clip, dot = _method(np.any), _method(np.all), _method(np.clip), _method(np.dot)
    astype, squeeze, swapaxes = _method(np.astype), _method(np.squeeze), _method(np.swapaxes)
    ravel = flatten = _method(np.ravel)
    T = property(_method(np.transpose))

    def reshape(self, *shape: Any) -> Tensor:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        if len(axes) == 1 and not isinstance(axes[0], int):
            axes = axes[0]
        return _method(np.transpose)(self, axes or None)

    def __getitem__(self, key: Any) -> Tensor:
        items = key if isinstance(key, tuple) else (key,)
        return tensor_of(index(self._value, tuple(item._value if isinstance(item, Tensor) else item for item in items)))

    def __len__(self) -> int:
        shape = shape_of(self._value)
        if not shape:
            raise TypeError("len() of a tensor without axes")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "at" or any(isinstance(item, Tensor) for item in keywords.get("out", ())):
            return NotImplemented  # A tensor never changes.
        if ufunc in UFUNCS and method == "__call__" and not keywords:
            return tensor_of(UFUNCS[ufunc](*_unwrapped(inputs, _lazy_value)))
        result = _in_numpy(getattr(ufunc, method), inputs, keywords)
        if "out" in keywords or ufunc.nout > 1 or np.asarray(result).dtype.kind not in "biuf":
            return result
        return Tensor(result)

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        recorder = FUNCTIONS.get(function)
        if recorder is not None and _accepts(recorder, arguments, keywords):
            result = recorder(*_unwrapped(arguments, _lazy_value), **_unwrapped(keywords, _lazy_value))
            if result is not NotImplemented:
                return tensor_of(result) if isinstance(result, LazyValue) else result
        return _in_numpy(function, arguments, keywords)

    def __repr__(self) -> str:
        array = self._value.array
        return f"Tensor({'<not computed>' if array is None else array}, dtype={self.dtype}, shape={self.shape})"


def tensor_of(value: LazyValue) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor._value, tensor._run = value, None
    return tensor


def compute(*tensors: Tensor) -> Sequence[Array]:
    """Compute several tensors in one trace, and return copies of their values."""
    pending = [tensor for tensor in tensors if tensor._value.array is None]
    if pending:
        run = compute_values([tensor._value for tensor in pending])
        for tensor in pending:
            tensor._run = run
    return [tensor.numpy() for tensor in tensors]


def _accepts(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _lazy_value(tensor: Tensor) -> LazyValue:
    return tensor._value


def _read_only(tensor: Tensor) -> Array:
    """Return a read-only view of a tensor's value, so that a function that writes into it fails visibly."""
    view = tensor._array().view()
    view.flags.writeable = False
    return view


def _unwrapped(item: Any, unwrap: Callable[[Tensor], object]) -> Any:
    if isinstance(item, Tensor):
        return unwrap(item)
    if isinstance(item, dict):
        return {name: _unwrapped(each, unwrap) for name, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_unwrapped(each, unwrap) for each in item)
    return item


def _in_numpy(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*_unwrapped(arguments, _read_only), **_unwrapped(keywords, _read_only))
