"""Puts made-up values in place of custom ops, so that the nodes around them can run."""

from __future__ import annotations

from collections.abc import Iterable

from tracefold.ir.attributes import make_attribute
from tracefold.ir.edit import remove_node
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import HARMLESS
from tracefold.shapes.fallback import Declared, read_type
from tracefold.weights.datatypes import DataType

_BUILT_IN = HARMLESS | {"com.microsoft.nchwc", "com.microsoft.experimental", "com.ms.internal.nhwc"}


def is_custom(node: Node) -> bool:
    return node.domain not in _BUILT_IN


def replace_custom_ops(model: Model, nodes: Iterable[Node]) -> list[str]:
    """Return the ops that were replaced.

    An output whose shape is declared becomes an input. Any other is taken to be like the node's first input.
    """
    custom = [node for node in all_nodes(nodes) if is_custom(node)]
    for node in custom:
        assert node.graph is not None
        node.graph.insert_before(node, [_stand_in(model, node, value) for value in node.outputs if value.name])
        remove_node(node)
    return sorted({f"{node.domain}:{node.op_type}" for node in custom})


def _stand_in(model: Model, node: Node, output: Value) -> Node:
    info = model.declared.get(output)
    dtype, shape, _ = Declared() if info is None or node.graph is not model.graph else read_type(info.type)
    source = next(filter(None, node.inputs), None)
    if source is None or (shape is not None and None not in shape):
        source = model.declare(Value(model.fresh_name(output.name)), dtype or DataType.FLOAT, shape)
        model.graph.add_input(source)
    if dtype == DataType.UNDEFINED:
        return Node("Identity", [source], [output])
    return Node("Cast", [source], [output], [make_attribute("to", dtype)])
