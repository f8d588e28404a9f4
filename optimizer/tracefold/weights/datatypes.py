"""ONNX's element types."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np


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


_NUMPY_AND_BITS: dict[DataType, tuple[Any, int]] = {
    DataType.BOOL: (np.bool_, 8),
    DataType.INT2: (ml_dtypes.int2, 2),
    DataType.INT4: (ml_dtypes.int4, 4),
    DataType.INT8: (np.int8, 8),
    DataType.INT16: (np.int16, 16),
    DataType.INT32: (np.int32, 32),
    DataType.INT64: (np.int64, 64),
    DataType.UINT2: (ml_dtypes.uint2, 2),
    DataType.UINT4: (ml_dtypes.uint4, 4),
    DataType.UINT8: (np.uint8, 8),
    DataType.UINT16: (np.uint16, 16),
    DataType.UINT32: (np.uint32, 32),
    DataType.UINT64: (np.uint64, 64),
    DataType.FLOAT4E2M1: (ml_dtypes.float4_e2m1fn, 4),
    DataType.FLOAT6E2M3: (ml_dtypes.float6_e2m3fn, 6),
    DataType.FLOAT6E3M2: (ml_dtypes.float6_e3m2fn, 6),
    DataType.FLOAT8E4M3FN: (ml_dtypes.float8_e4m3fn, 8),
    DataType.FLOAT8E4M3FNUZ: (ml_dtypes.float8_e4m3fnuz, 8),
    DataType.FLOAT8E5M2: (ml_dtypes.float8_e5m2, 8),
    DataType.FLOAT8E5M2FNUZ: (ml_dtypes.float8_e5m2fnuz, 8),
    DataType.FLOAT8E8M0: (ml_dtypes.float8_e8m0fnu, 8),
    DataType.BFLOAT16: (ml_dtypes.bfloat16, 16),
    DataType.FLOAT16: (np.float16, 16),
    DataType.FLOAT: (np.float32, 32),
    DataType.DOUBLE: (np.float64, 64),
    DataType.COMPLEX64: (np.complex64, 64),
    DataType.COMPLEX128: (np.complex128, 128),
}
_BITS = {dtype: bits for dtype, (_, bits) in _NUMPY_AND_BITS.items()}
_FROM_NUMPY = {np.dtype(scalar): dtype for dtype, (scalar, _) in _NUMPY_AND_BITS.items()}
_TO_NUMPY = {dtype: held_as for held_as, dtype in _FROM_NUMPY.items()} | {DataType.STRING: np.dtype(object)}
_INTEGERS = frozenset(dtype for dtype in DataType if "INT" in dtype.name)
_FLOATING = frozenset(dtype for dtype in DataType if "FLOAT" in dtype.name or dtype == DataType.DOUBLE)
