"""Switches a model that was exported for training to inference."""

from __future__ import annotations

from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.attributes import attr
from tracefold.ir.edit import remove_dead, remove_node
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import OpSemantics
from tracefold.training.tuning.layers import is_stored


def uses_batch_statistics(node: Node) -> bool:
    """Return whether a node is a BatchNormalization in training mode. Before opset 14, its outputs say so."""
    if node.op_id != ("", "BatchNormalization", ""):
        return False
    return bool(attr(node, "training_mode", 0)) or any(value.name for value in node.outputs[1:])


def switch_to_inference(model: Model) -> None:
    """Turn off each Dropout whose mode is not an input's to decide, and make BatchNormalization use its statistics."""
    for node in list(all_nodes(model.graph)):
        if uses_batch_statistics(node):
            use_stored_statistics(node)
        elif node.op_id == ("", "Dropout", "") and len(node.inputs) > 2 and is_stored(node.inputs[2]):
            _replace(node, [Node(node.op_type, node.inputs[:2], node.outputs, name=node.name)])
    remove_dead(model, OpSemantics(model), model.graph)


def use_stored_statistics(node: Node) -> None:
    """Put a BatchNormalization in inference mode. Its further outputs, means and variances, give the stored ones."""
    result, *further = node.outputs
    attributes = [each for name, each in node.attributes.items() if name != "training_mode"]
    stored: list[Value | None] = [node.inputs[index] for index in traits.STATISTICS] * 2
    passed = [Node("Identity", [given], [value]) for given, value in zip(stored, further, strict=False) if value.name]
    _replace(node, [Node(node.op_type, node.inputs, [result], attributes, name=node.name), *passed])


def _replace(node: Node, nodes: list[Node]) -> None:
    present(node.graph).insert_before(node, nodes)
    remove_node(node)
