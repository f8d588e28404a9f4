"""`op`, which records any ONNX op."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal, overload

import numpy as np
import numpy.typing as npt

from tracefold.lazy.dtypes import is_untyped
from tracefold.lazy.graph import LazyValue, constant, record, schema_of
from tracefold.lazy.tensor import Tensor, tensor_of


@overload
def op(op_type: str, /, *inputs: Any, outputs: Literal[1] = 1, **attributes: Any) -> Tensor: ...
@overload
def op(op_type: str, /, *inputs: Any, outputs: int, **attributes: Any) -> Tensor | tuple[Tensor, ...]: ...
def op(op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    """Record any ONNX op: `op("Softmax", x, axis=-1)`, or `op("TopK", x, [2], outputs=2)` for a tuple.

    None leaves an input out. A Python number or list takes the type that the op needs beside its other inputs.
    """
    typed_inputs = list(zip(inputs, _type_parameters(op_type, len(inputs)), strict=True))
    dtypes = {parameter: value.dtype for value, parameter in typed_inputs if not is_untyped(value)}
    dtypes["tensor(int64)"] = np.int64
    operands = [_operand(value, dtypes.get(parameter)) for value, parameter in typed_inputs]
    results = record(op_type, operands, attributes, outputs)
    if outputs == 1:
        return tensor_of(results[0])
    return tuple(map(tensor_of, results))


@lru_cache(maxsize=512)
def _type_parameters(op_type: str, count: int) -> list[str]:
    """Return what the schema calls the type of each input, such as "T". A variadic last input repeats."""
    formals = schema_of(op_type).inputs
    if not formals:
        return [""] * count
    return [formals[min(index, len(formals) - 1)].type_str for index in range(count)]


def _operand(operand: Any, dtype: npt.DTypeLike | None) -> LazyValue | None:
    """Return an input of `op` as a value.

    A Python number or list takes `dtype`, unless that would cut off fractions.
    """
    if operand is None:
        return None
    if isinstance(operand, Tensor):
        return operand._value
    value = constant(operand)
    if dtype is None or not is_untyped(operand):
        return value
    if value.dtype.kind == "f" and np.dtype(dtype).kind != "f" and np.size(operand) > 0:
        return value
    return constant(operand, dtype)
