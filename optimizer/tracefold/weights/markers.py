"""Markers: short placeholders for large tensors' bytes inside a proto.

A marker indexes a list of payloads that travels beside the proto.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from tracefold.weights.spans import Payload

LARGE = 1024  # Smaller tensors are not worth a reference.
MAGIC = os.urandom(16)  # New in each process, so that no file can hold a marker.
_INDEX_BYTES = 4
_MARKER_LENGTH = len(MAGIC) + _INDEX_BYTES


def mark(payload: Payload, payloads: list[Payload]) -> bytes:
    """Add a payload to the list and return the marker that stands for it."""
    payloads.append(payload)
    return MAGIC + (len(payloads) - 1).to_bytes(_INDEX_BYTES, "little")


def is_marker(raw_data: bytes) -> bool:
    return len(raw_data) == _MARKER_LENGTH and raw_data.startswith(MAGIC)


def resolve(raw_data: bytes, payloads: list[Payload]) -> Payload:
    """Return the payload that `raw_data` marks, or `raw_data` itself."""
    if is_marker(raw_data):
        return payloads[int.from_bytes(raw_data[-_INDEX_BYTES:], "little")]
    return raw_data


def substitute(data: bytes, payloads: list[Payload], describe: Callable[[Payload], bytes]) -> bytes:
    """Swap each marker in a serialized message for a description of its payload, which is fit for hashing."""
    first, *rest = data.split(MAGIC)
    pieces = [first]
    for part in rest:
        index = int.from_bytes(part[:_INDEX_BYTES], "little")
        pieces += [describe(payloads[index]), part[_INDEX_BYTES:]]
    return b"".join(pieces)
