"""The tensor type of every constant in a graph. Its bytes stay on disk until they are needed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import onnx
from google.protobuf.unknown_fields import UnknownFieldSet

from tracefold.errors import TracefoldError
from tracefold.weights import markers, spans
from tracefold.weights.blocks import LEAST_TILED, Array, raw_blocks
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Payload, Span, Spill, Transposed

_SPILLED = 1 << 16  # An array of this many bytes or more goes to a temporary file.
_STRIP = 2048  # columns that are compared at a time
_OWN_SAMPLE = 256  # A tensor of up to this many bytes is its own sample.
_SAMPLE = 32  # bytes from the middle of a larger one


class Weight:
    """An immutable tensor: a dtype, dims, and either raw bytes or a proto with typed fields."""

    __slots__ = ("_array", "_digest", "_middle", "_proto", "dims", "dtype", "payload", "size")

    def __init__(
        self, dtype: DataType, dims: Sequence[int], payload: Payload | None, proto: onnx.TensorProto | None = None
    ) -> None:
        self.dtype = dtype
        self.dims = tuple(dims)
        self.size = math.prod(self.dims)
        self.payload = payload
        self._proto = proto  # Typed fields are kept because varints are smaller than raw bytes.
        self._digest: str | None = None  # Spans remember theirs, but bytes and typed fields cannot.
        self._middle: bytes | None = None
        self._array: Array | None = None

    @staticmethod
    def from_proto(proto: onnx.TensorProto, payloads: list[Payload]) -> Weight:
        dtype, dims = DataType.of(proto.data_type), tuple(proto.dims)
        if dtype == DataType.UNDEFINED:
            raise _damaged(proto, f"has the unknown element type {proto.data_type}")
        if min(dims, default=0) < 0:
            raise _damaged(proto, f"has the impossible shape {list(dims)}")
        if proto.data_location == proto.EXTERNAL:
            raise _damaged(proto, "is external but names no file")
        payload = None
        if proto.HasField("raw_data") and dtype != DataType.STRING:
            payload = markers.resolve(proto.raw_data, payloads)
        kept = None
        if payload is None or proto.doc_string or proto.metadata_props or len(UnknownFieldSet(proto)):
            kept = onnx.TensorProto()
            kept.CopyFrom(proto)
            kept.ClearField("raw_data")
        weight = Weight(dtype, dims, payload, kept)
        weight._check_length(proto)
        return weight

    def _check_length(self, proto: onnx.TensorProto) -> None:
        if self.payload is not None:
            found, needed, unit = len(self.payload), self.nbytes, "bytes"
        else:
            values = getattr(proto, onnx.helper.tensor_dtype_to_field(self.dtype))
            found, needed, unit = len(values), self._typed_field_length(), "values"
        if found != needed:
            raise _damaged(proto, f"has {found} {unit} where its shape {list(self.dims)} needs {needed}")

    def _typed_field_length(self) -> int:
        """Return how many entries a field such as `float_data` needs for this tensor."""
        if self.dtype in (DataType.COMPLEX64, DataType.COMPLEX128):
            return 2 * self.size
        if self.dtype != DataType.STRING and self.dtype.bitwidth in (2, 4):  # Each entry packs one byte.
            return self.nbytes
        return self.size

    @staticmethod
    def from_array(array: npt.ArrayLike, spill: Spill | None = None) -> Weight:
        """Copy an array; a large one goes to `spill` if there is one."""
        array = np.asarray(array)
        if array.dtype.kind in "OUS":
            strings = [_encoded(item) for item in array.flat]
            proto = onnx.TensorProto(data_type=onnx.TensorProto.STRING, string_data=strings)
            return Weight(DataType.STRING, array.shape, None, proto)
        dtype = DataType.from_numpy(array.dtype)
        if dtype.bitwidth < 8:
            return Weight(dtype, array.shape, onnx.numpy_helper.from_array(array).raw_data)
        if spill is None or array.nbytes < _SPILLED:
            return Weight(dtype, array.shape, array.tobytes())
        return Weight(dtype, array.shape, spill.add(raw_blocks(array)))

    @property
    def kept_proto(self) -> onnx.TensorProto | None:
        """What is kept of the tensor's proto, for reading only: its typed fields and its notes."""
        return self._proto

    @property
    def nbytes(self) -> int:
        if self.dtype == DataType.STRING:
            return self.stored_bytes
        return tensor_bytes(self.dtype, self.size)

    @property
    def stored_bytes(self) -> int:
        """Return about how many bytes the data takes in a file."""
        if self.payload is not None:
            return len(self.payload)
        assert self._proto is not None
        return self._proto.ByteSize() - len(self._proto.name)

    def numpy(self) -> Array:
        """Return the values, for reading only. Strings come as bytes objects."""
        if self._array is not None:
            return self._array
        array: Array
        if self.payload is not None and self.dtype.bitwidth >= 8:
            array = np.frombuffer(spans.read(self.payload), self.dtype.numpy()).reshape(self.dims)
        elif self.dtype == DataType.STRING:
            array = np.array(list(self.to_proto().string_data), object).reshape(self.dims)
        else:
            array = onnx.numpy_helper.to_array(self.to_proto())
        if array.nbytes < markers.LARGE:
            self._array = array
        return array

    def raw(self) -> Payload:
        """Return the values as bytes that do not depend on how the file encoded them."""
        if self.payload is not None:
            return self.payload
        if self.dtype == DataType.STRING:
            return b"".join(len(item).to_bytes(8, "little") + item for item in self.numpy().flat)
        return onnx.numpy_helper.from_array(self.numpy()).raw_data

    @property
    def is_own_sample(self) -> bool:
        return self.nbytes <= _OWN_SAMPLE and self.dtype != DataType.STRING

    def sample(self) -> tuple[DataType, tuple[int, ...], bytes]:
        """Return a cheap key on which equal weights agree. Its bytes are whole elements."""
        raw = self.raw()
        if len(raw) <= _OWN_SAMPLE:
            return (self.dtype, self.dims, raw if isinstance(raw, bytes) else bytes(spans.read(raw)))
        if self._middle is None:  # not the start, as tables often start with a row of zeros
            offset = len(raw) // (2 * _SAMPLE) * _SAMPLE
            self._middle = bytes(spans.read(raw, offset, _SAMPLE))
        return (self.dtype, self.dims, self._middle)

    def digest(self) -> str:
        if self._digest is None:
            self._digest = spans.digest(self.raw())
        return self._digest

    def reshaped(self, dims: Sequence[int]) -> Weight:
        """Return the same bytes under other dims, without reading them."""
        return Weight(self.dtype, dims, self.payload, self._proto)

    def transposed(self) -> Weight | None:
        """Return the transpose of a large matrix on disk without reading it, and None for any other tensor."""
        if not isinstance(self.payload, Span) or len(self.dims) != 2 or min(self.dims) < LEAST_TILED:
            return None
        width = self.dtype.bitwidth / 8
        if width not in (1, 2, 4, 8):
            return None
        return Weight(self.dtype, self.dims[::-1], Transposed(self.payload, self.dims[0], int(width)))

    def is_transpose_of(self, other: Weight) -> bool:
        """Return whether this matrix of floats has the bits of another's transpose. It reads a strip at a time."""
        if (self.dtype, self.dims) != (other.dtype, other.dims[::-1]):
            return False
        (rows, columns), width = self.dims, self.dtype.bitwidth // 8
        ours, theirs = (raw if isinstance(raw, Span) else bytes(spans.read(raw)) for raw in (self.raw(), other.raw()))
        for start in range(0, columns, _STRIP):
            count = min(_STRIP, columns - start)
            strip = np.frombuffer(spans.read(theirs, start * rows * width, count * rows * width), f"u{width}")
            for row, expected in enumerate(strip.reshape(count, rows).T):
                if bytes(spans.read(ours, (row * columns + start) * width, count * width)) != expected.tobytes():
                    return False
        return True

    def to_proto(self) -> onnx.TensorProto:
        proto = onnx.TensorProto()
        self.write_into(proto, None)
        return proto

    def write_into(self, proto: onnx.TensorProto, payloads: list[Payload] | None) -> None:
        """Fill an empty proto. Large data becomes a marker into `payloads`, if those are given."""
        if self._proto is not None:
            proto.CopyFrom(self._proto)
            del proto.dims[:]
            proto.ClearField("name")
        proto.dims.extend(self.dims)
        proto.data_type = self.dtype.value
        if self.payload is not None:
            if payloads is not None and len(self.payload) >= markers.LARGE:
                proto.raw_data = markers.mark(self.payload, payloads)
            else:
                proto.raw_data = bytes(spans.read(self.payload))


def store_array(graph: onnx.GraphProto, name: str, array: npt.ArrayLike) -> None:
    """Add an initializer to a graph's proto."""
    tensor = graph.initializer.add()
    Weight.from_array(array).write_into(tensor, None)
    tensor.name = name


def tensor_bytes(dtype: DataType, size: int) -> int:
    return (size * dtype.bitwidth + 7) // 8


def _encoded(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    return str(item).encode()


def _damaged(proto: onnx.TensorProto, problem: str) -> TracefoldError:
    return TracefoldError(f"tensor {proto.name!r} {problem}", hint="Export the model again.")
