"""A model's outline, which a history stores: enough to tell what changed since, and none of its weights."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from typing import NamedTuple

# The roles of a constant: it is free to be promoted, or `WHY_FIXED` says why not.
FREE, SHAPE, UNFEEDABLE, IN_FUNCTION, PINNED = "free", "shape", "type", "function", "pinned"
WHY_FIXED = {
    SHAPE: "decides a shape",
    UNFEEDABLE: "cannot be fed from an .npz file",
    IN_FUNCTION: "is inside a function",
    PINNED: "is named by the model's annotations",
}


class Constant(NamedTuple):
    """The outline of one constant."""

    name: str
    dtype: str
    dims: list[int]
    role: str  # FREE if it can be promoted
    digest: str
    preview: str  # of a scalar or a short shape; otherwise empty


class NodeOutline(NamedTuple):
    """The outline of one node, with its attributes as text."""

    label: str
    op: str
    attributes: dict[str, str]


@dataclass
class Outline:
    """A model's digests, interface, constants and nodes. The names of its fields are a stored format.

    Constants and nodes are in canonical order, so two outlines with the same `frame` line up entry by entry.
    """

    structure: str  # the fingerprint
    frame: str  # a digest of the ops and their wiring alone
    family: str  # a digest of the names of the inputs and outputs
    opsets: dict[str, int]
    interface: list[list[str]]  # "input" or "output", name, type
    constants: list[Constant]
    nodes: list[NodeOutline]

    def share_with(self, other: Outline) -> None:
        """Hold what is equal in the two only once, so that many models take little more memory than one."""
        if self.frame != other.frame:
            return
        if self.nodes == other.nodes:
            self.nodes = other.nodes
        for slot, theirs in enumerate(other.constants):
            if self.constants[slot] == theirs:
                self.constants[slot] = theirs

    def pack(self) -> bytes:
        return zlib.compress(json.dumps(vars(self)).encode())

    @staticmethod
    def unpack(data: bytes) -> Outline:
        outline = Outline(**json.loads(zlib.decompress(data)))
        outline.constants = [Constant(*entry) for entry in outline.constants]
        outline.nodes = [NodeOutline(*entry) for entry in outline.nodes]
        return outline


def cannot_promote(name: str, role: str) -> str:
    return f"`{name}` {WHY_FIXED[role]}, so it cannot be promoted"
