"""ONNX's element types."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np
import onnx


class DataType(IntEnum):
    """The names and numbers of `onnx.TensorProto.DataType`."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @staticmethod
    def of(number: int) -> DataType:
        """Return the type that a number in a file stands for, or UNDEFINED if there is none."""
        return _BY_NUMBER.get(number, DataType.UNDEFINED)

    @staticmethod
    def from_numpy(dtype: np.dtype[Any]) -> DataType:
        if dtype.kind in "OUS":
            return DataType.STRING
        if dtype not in _FROM_NUMPY:
            raise TypeError(f"ONNX has no type like {dtype}")
        return _FROM_NUMPY[dtype]

    def numpy(self) -> np.dtype[Any]:
        if self not in _TO_NUMPY:
            raise TypeError(f"numpy has no type like {self.name}")
        return _TO_NUMPY[self]

    @property
    def bitwidth(self) -> int:
        if self not in _BITS:
            raise TypeError(f"{self.name} has no fixed width")
        return _BITS[self]

    @property
    def largest(self) -> float:
        """Return the largest finite value of a float type."""
        return float(ml_dtypes.finfo(self.numpy()).max)  # type: ignore[no-untyped-call]

    def is_floating_point(self) -> bool:
        return self in _FLOATING

    def is_integer(self) -> bool:
        return self in _INTEGERS

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name


_BY_NUMBER = {dtype.value: dtype for dtype in DataType}
_TO_NUMPY = {dtype: onnx.helper.tensor_dtype_to_np_dtype(dtype) for dtype in DataType if dtype != DataType.UNDEFINED}
_FROM_NUMPY = {held_as: dtype for dtype, held_as in _TO_NUMPY.items()}
# numpy gives each element a whole byte, so a type's width is the first number in its name.
_BITS = {dtype: int(number[0]) for dtype in DataType if (number := re.search(r"\d+", dtype.name))}
_BITS |= {DataType.BOOL: 8, DataType.FLOAT: 32, DataType.DOUBLE: 64}
_INTEGERS = frozenset(dtype for dtype in DataType if "INT" in dtype.name)
_FLOATING = frozenset(dtype for dtype in DataType if "FLOAT" in dtype.name or dtype == DataType.DOUBLE)
