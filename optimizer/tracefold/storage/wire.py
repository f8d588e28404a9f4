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
_FIXED_WIDTHS = {_FIXED32: 4, _FIXED64: 8}
_GROUP_DEPTH_CHANGES = {_GROUP: 1, _GROUP_END: -1}
_LONGEST_HEADER = 20  # bytes of a tag and a length
_WINDOW = 1 << 15  # The file is read in pieces of at least this size.
_MOST_NESTED = 100  # protobuf's own limit


class WireError(ValueError):
    """An error for bytes that are not a protobuf message."""


class Field(NamedTuple):
    """One field of a serialized message, with its offsets."""

    number: int
    wire_type: int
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
    """Return a number, and the position after it."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position + shift // 7
    raise WireError("a number is cut short")


def _fields(read: Read, position: int, end: int, least: int = 0) -> Iterator[Field]:
    """Yield a message's fields. Those shorter than `least` may be left out."""
    open_groups = 0  # Fields inside an unknown group are not the message's own.
    while position < end:
        head = read(position, min(position + _LONGEST_HEADER, end))
        # Nearly every node has a tag of one byte and a length of one or two. Skip it without a call.
        if least and len(head) > 2 and 8 < head[0] < 0x80 and head[0] & 7 == _DELIMITED:
            size = 2 + head[1] if head[1] < 0x80 else 3 + (head[1] & 0x7F | head[2] << 7)
            if size < least and position + size <= end:
                position += size
                continue
        tag, header_size = _read_varint(head, 0)
        wire_type, length = tag & 7, 0
        if wire_type == _DELIMITED:
            length, header_size = _read_varint(head, header_size)
        elif wire_type == _VARINT:
            _, value_end = _read_varint(head, header_size)
            length = value_end - header_size
        elif wire_type in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[wire_type]
        elif wire_type in _GROUP_DEPTH_CHANGES:
            open_groups += _GROUP_DEPTH_CHANGES[wire_type]
        if tag < 8 or wire_type > _FIXED32 or open_groups < 0:
            raise WireError("a field has an impossible tag")
        stop = position + header_size + length
        if stop > end:
            raise WireError("a field runs past the end of the file or of its message")
        if not open_groups:
            yield Field(tag >> 3, wire_type, position, position + header_size, stop)
        position = stop


def strip(source: Source) -> tuple[bytes, list[Payload]]:
    """Return a model file's bytes with its large tensors marked, and the spans that the markers index."""
    stripper = _Stripper(source)
    return stripper.message("model", 0, source.size, 0), stripper.payloads


class _Stripper:
    """A walker of a model file that puts a marker in place of each large tensor."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.payloads: list[Payload] = []
        self._window, self._window_start = b"", 0

    def read(self, start: int, end: int) -> bytes:
        offset = start - self._window_start
        if offset < 0 or end - self._window_start > len(self._window):
            length = min(max(end - start, _WINDOW), self.source.size - start)
            self._window = self.source.read(start, length).tobytes()
            self._window_start, offset = start, 0
        return self._window[offset : offset + end - start]

    def message(self, kind: str, start: int, end: int, depth: int, whole: bool = True) -> bytes:
        """Return a message with its large tensors marked. `whole` is false if protobuf will merge it with another."""
        if depth > _MOST_NESTED:
            raise WireError("its graphs are nested too deeply")
        fields = list(_fields(self.read, start, end, least=LARGE if kind == "graph" else 0))
        packed = None
        if kind == "tensor" and whole:
            packed = self._packed_as_raw(fields)
        parts, copied = [], start
        for field in fields:
            if field.wire_type != _DELIMITED or field.end - field.body < LARGE:
                continue
            number = field.number
            inner = _PATHS[kind].get(number)
            if kind == "tensor" and (number == _RAW_DATA or field is packed):
                number = _RAW_DATA
                body = mark(Span(self.source, field.body, field.end - field.body), self.payloads)
            elif inner is None or (inner == "node" and self._is_only_annotated(field)):
                continue
            else:
                body = self.message(inner, field.body, field.end, depth + 1, _is_whole(kind, number, fields))
            parts += [self.read(copied, field.start), header(number, len(body)), body]
            copied = field.end
        return b"".join([*parts, self.read(copied, end)])

    def _is_only_annotated(self, node: Field) -> bool:
        """Return whether a large node can hold no large tensor, as with kilobytes of stack trace."""
        return node.end - node.body < 8 * LARGE and b"Constant" not in self.read(node.body, node.end)

    def _packed_as_raw(self, fields: list[Field]) -> Field | None:
        """Return a tensor's only data field, if its bytes are those that `raw_data` would hold."""
        data = [field for field in fields if field.number in _DATA_FIELDS]
        types = [field for field in fields if field.number == _DATA_TYPE and field.wire_type == _VARINT]
        if len(data) != 1 or not types:
            return None
        dtype = self.read(types[-1].body, types[-1].end)  # The last one counts.
        if dtype in _PACKED_AS_RAW.get(data[0].number, ()):
            return data[0]
        return None


def _is_whole(kind: str, number: int, fields: list[Field]) -> bool:
    """Return whether the message in field `number` stands alone. Protobuf merges a singular field that repeats."""
    if kind == "sparse":  # It may itself be merged with another.
        return False
    if (kind, number) in _SINGULAR_TENSORS:
        return [field.number for field in fields].count(number) == 1
    return True


def inline(payload: Payload) -> list[Payload]:
    """Return the tensor field that holds a payload in the model file itself."""
    return [header(_RAW_DATA, len(payload)), payload]


def splice(data: bytes, payloads: list[Payload], place: Callable[[Payload], list[Payload]]) -> list[Payload]:
    """Return the pieces of a model file: `data`, with each marker's field swapped for what `place` gives."""
    positions = [*_marker_positions(data), len(data)]

    def read(start: int, end: int) -> bytes:
        return data[start:end]

    def message(kind: str, start: int, end: int) -> list[Payload]:
        next_marker = positions[bisect_left(positions, start)]
        if next_marker >= end:
            return [data[start:end]]
        pieces: list[Payload] = []
        for field in _fields(read, start, end):
            if next_marker >= field.end:
                continue
            pieces.append(data[start : field.start])
            if kind == "tensor":
                pieces += place(resolve(data[field.body : field.end], payloads))
            else:
                inner = message(_PATHS[kind][field.number], field.body, field.end)
                pieces += [header(field.number, sum(map(len, inner))), *inner]
            start = field.end
            next_marker = positions[bisect_left(positions, start)]
            if next_marker >= end:
                break
        return [*pieces, data[start:end]]

    return message("model", 0, len(data))


def _marker_positions(data: bytes) -> Iterator[int]:
    position = data.find(MAGIC)
    while position >= 0:
        yield position
        position = data.find(MAGIC, position + 1)
