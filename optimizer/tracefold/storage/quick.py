"""onnx-ir's nodes, values and attributes, with fields that are read from their slots and not through a property.

That is eight times as fast, and passes read them a million times on a large graph. A field that some release of
onnx-ir keeps in no slot of its name stays a property.
"""

from __future__ import annotations

from typing import TypeGuard

import onnx_ir as ir


class Node(ir.Node):
    __slots__ = ()


class Value(ir.Value):
    __slots__ = ()


class Attr(ir.Attr):
    __slots__ = ()


def is_value(item: object) -> TypeGuard[ir.Value]:
    """`isinstance` takes ten times as long, since the class is a protocol."""
    return ir.Value in type(item).__mro__


def _read_directly(cls: type, fields: str) -> None:
    for name in fields.split():
        setattr(cls, name, getattr(cls, f"_{name}", getattr(cls, name)))


_read_directly(Node, "op_type domain overload name inputs outputs attributes graph")
_read_directly(Value, "const_value")
_read_directly(Attr, "name type value ref_attr_name")
