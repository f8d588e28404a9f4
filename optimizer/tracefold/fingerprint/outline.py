"""A model's outline, which a history stores: enough to tell what changed since, and none of its weights."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field, fields
from typing import NamedTuple

# The roles of a constant: it is free to be promoted, or `WHY_FIXED` says why not.
FREE, SHAPE, UNFEEDABLE, IN_FUNCTION, PINNED = "free", "shape", "type", "function", "pinned"
_STORED_KEYS = {"topology_hash": "frame", "io_names_hash": "family"}  # as a history spells them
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


class Vertex(NamedTuple):
    """Where a node is and what it reads. Inputs, outputs and functions are vertices too, with ops like `<input>`."""

    op: str
    name: str
    module: str
    scope: str  # its subgraph or function, in words
    reads: dict[str, tuple[int, int]]  # port -> a vertex, and which of its outputs
    constants: dict[str, int]  # port -> slot


@dataclass
class Outline:
    """A model's digests, interface, constants and nodes. The names of its fields are a stored format.

    Constants and nodes are in canonical order, so two outlines with one `topology_hash` line up entry by entry.
    """

    structure: str  # the fingerprint
    topology_hash: str  # a digest of the ops and their wiring alone
    io_names_hash: str  # a digest of the names of the inputs and outputs
    opsets: dict[str, int]
    interface: list[list[str]]  # "input" or "output", name, type
    constants: list[Constant]
    nodes: list[NodeOutline]
    # A history may lack these two. The vertices are the nodes, then the interface, then the rest.
    vertices: list[Vertex] = field(default_factory=list)
    parts: dict[str, str] = field(default_factory=dict)  # the digests of what has no vertex, by its description

    def share_with(self, other: Outline) -> None:
        """Hold what is equal in the two only once, so that many models take little more memory than one."""
        if self.topology_hash != other.topology_hash:
            return
        if self.nodes == other.nodes:
            self.nodes = other.nodes
        if self.vertices == other.vertices:
            self.vertices = other.vertices
        for slot, theirs in enumerate(other.constants):
            if self.constants[slot] == theirs:
                self.constants[slot] = theirs

    def pack(self) -> bytes:
        stored = {_STORED_KEYS.get(key, key): item for key, item in vars(self).items()}
        return zlib.compress(json.dumps(stored).encode())

    @staticmethod
    def unpack(data: bytes) -> Outline:
        stored = json.loads(zlib.decompress(data))
        keys = {each.name: _STORED_KEYS.get(each.name, each.name) for each in fields(Outline)}
        outline = Outline(**{name: stored[key] for name, key in keys.items() if key in stored})
        outline.constants = [Constant(*entry) for entry in outline.constants]
        outline.nodes = [NodeOutline(*entry) for entry in outline.nodes]
        outline.vertices = [Vertex(*entry) for entry in outline.vertices]
        for vertex in outline.vertices:
            vertex.reads.update({port: (source, output) for port, (source, output) in vertex.reads.items()})
        return outline
