"""Just enough of protobuf's wire format to take weights out of a model and put them back.

A large `raw_data` is swapped for a short marker that indexes a list of payloads. Protobuf parses all the
rest, so its rules for repeated, merged and unknown fields apply unchanged.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tracefold.weights.markers import LARGE, MAGIC, mark, resolve
from tracefold.weights.spans import Payload, Source, Span

# Message -> field number -> message, for every path from a model to a tensor.
_PATHS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_SINGULAR_TENSORS = {("attribute", 5), ("sparse", 1), ("sparse", 2)}
_DATA_TYPE, _RAW_DATA = 2, 9
_DATA_FIELDS = {4, 5, 6, 7, 9, 10, 11}
# Packed float_data and double_data hold the very bytes of raw_data: field -> the dtypes that use it.
_PACKED_AS_RAW = {4: (b"\x01", b"\x0e"), 10: (b"\x0b", b"\x0f")}
_VARINT, _FIXED64, _DELIMITED, _GROUP, _GROUP_END, _FIXED32 = range(6)
_MOST_NESTED = 100  # protobuf's own limit


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class Field(NamedTuple):
    number: int
    kind: int
    start: int  # of the tag
    body: int
    end: int


Read = Callable[[int, int], bytes]


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def header(number: int, length: int) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position + shift // 7
    raise WireError("a number is cut short")


def _fields(read: Read, position: int, end: int, least: int = 0) -> Iterator[Field]:
    """Yield a message's fields. Those shorter than `least` may be left out."""
    groups = 0  # Fields inside an unknown group are not the message's own.
    while position < end:
        head = read(position, min(position + 20, end))
        if least and len(head) > 2 and 8 < head[0] < 0x80 and head[0] & 7 == _DELIMITED:  # as every node is
            length = 2 + head[1] if head[1] < 0x80 else 3 + (head[1] & 0x7F | head[2] << 7)
            if length < least and position + length <= end:
                position += length
                continue
        tag, used = _read_varint(head, 0)
        kind, length = tag & 7, 0
        if kind == _DELIMITED:
            length, used = _read_varint(head, used)
        elif kind == _VARINT:
            length = _read_varint(head, used)[1] - used
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        elif kind in (_GROUP, _GROUP_END):
            groups += 1 if kind == _GROUP else -1
        if tag < 8 or kind > _FIXED32 or groups < 0:
            raise WireError("a field has an impossible tag")
        stop = position + used + length
        if stop > end:
            raise WireError("a field runs past the end of the file or of its message")
        if not groups:
            yield Field(tag >> 3, kind, position, position + used, stop)
        position = stop


def strip(source: Source) -> tuple[bytes, list[Payload]]:
    """Return a model file's bytes with its large tensors marked, and the spans that the markers index."""
    stripper = _Stripper(source)
    return stripper.message("model", 0, source.size, 0), stripper.payloads


class _Stripper:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.payloads: list[Payload] = []
        self._window, self._window_start = b"", 0

    def read(self, start: int, end: int) -> bytes:
        offset = start - self._window_start
        if offset < 0 or end - self._window_start > len(self._window):
            length = min(max(end - start, 1 << 15), self.source.size - start)
            self._window, self._window_start, offset = self.source.read(start, length).tobytes(), start, 0
        return self._window[offset : offset + end - start]

    def message(self, kind: str, start: int, end: int, depth: int, whole: bool = True) -> bytes:
        """`whole` is false for a message that protobuf will merge with another."""
        if depth > _MOST_NESTED:
            raise WireError("its graphs are nested too deeply")
        fields = list(_fields(self.read, start, end, LARGE if kind == "graph" else 0))
        packed = self._packed_as_raw(fields) if kind == "tensor" and whole else None
        parts, copied = [], start
        for field in fields:
            if field.kind != _DELIMITED or field.end - field.body < LARGE:
                continue
            number = field.number
            if kind == "tensor" and (number == _RAW_DATA or field is packed):
                number = _RAW_DATA
                body = mark(Span(self.source, field.body, field.end - field.body), self.payloads)
            elif (inner := _PATHS[kind].get(number)) and not (inner == "node" and self._is_plain(field)):
                merged = (kind, number) in _SINGULAR_TENSORS and sum(f.number == number for f in fields) > 1
                body = self.message(inner, field.body, field.end, depth + 1, not merged and kind != "sparse")
            else:
                continue
            parts += [self.read(copied, field.start), header(number, len(body)), body]
            copied = field.end
        return b"".join([*parts, self.read(copied, end)])

    def _is_plain(self, node: Field) -> bool:
        """Some exporters give every node kilobytes of stack trace, which are not worth walking through."""
        return node.end - node.body < 8 * LARGE and b"Constant" not in self.read(node.body, node.end)

    def _packed_as_raw(self, fields: list[Field]) -> Field | None:
        data = [field for field in fields if field.number in _DATA_FIELDS]
        dtypes = [self.read(f.body, f.end) for f in fields if f.number == _DATA_TYPE and f.kind == _VARINT]
        return data[0] if len(data) == 1 and dtypes and dtypes[-1] in _PACKED_AS_RAW.get(data[0].number, ()) else None


def inline(payload: Payload) -> list[Payload]:
    """Return the tensor field that holds a payload in the model file itself."""
    return [header(_RAW_DATA, len(payload)), payload]


def splice(data: bytes, payloads: list[Payload], place: Callable[[Payload], list[Payload]]) -> list[Payload]:
    """Return the pieces of a model file: `data`, with each marker's field swapped for what `place` gives."""
    markers = [data.find(MAGIC)]
    while markers[-1] >= 0:
        markers.append(data.find(MAGIC, markers[-1] + 1))
    markers[-1] = len(data)

    def message(kind: str, start: int, end: int) -> list[Payload]:
        pieces: list[Payload] = []
        marker = markers[bisect_left(markers, start)]
        for field in _fields(lambda a, b: data[a:b], start, end) if marker < end else ():
            if marker >= field.end:
                continue
            pieces.append(data[start : field.start])
            if kind == "tensor":
                pieces += place(resolve(data[field.body : field.end], payloads))
            else:
                inner = message(_PATHS[kind][field.number], field.body, field.end)
                pieces += [header(field.number, sum(map(len, inner))), *inner]
            start = field.end
            marker = markers[bisect_left(markers, start)]
            if marker >= end:
                break
        return [*pieces, data[start:end]]

    return message("model", 0, len(data))
