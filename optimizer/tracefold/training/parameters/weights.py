"""Tells weights from the other float constants: masks, epsilons, scales, tables and statistics."""

from __future__ import annotations

import re

from tracefold.autodiff.flow import data_inputs
from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.shapes.facts import FLOATS, PLAIN
from tracefold.training.parameters.non_weights import (
    is_mask,
    is_neutral_affine,
    is_open_mask,
    is_rotary_table,
    makes_angles,
    normalizes_input,
)
from tracefold.training.parameters.quantization import quantization_scales

_EVERY_INPUT = range(64)
_PRODUCTS = traits.FLOAT_PRODUCTS | {"Einsum"}
# Inputs where a float constant is a weight, whatever it holds.
_WEIGHT_INPUTS = {
    **dict.fromkeys(_PRODUCTS | {"DeformConv"}, _EVERY_INPUT),
    **dict.fromkeys([*traits.NORMALIZATIONS, "SimplifiedLayerNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND"], (0,)),
    **dict.fromkeys(traits.RECURRENT, (1, 2, 3, 7)),
    "Attention": (0, 1, 2),
}
# Ops that take weights and other constants alike, so that a constant's name and contents have to decide.
_AMBIGUOUS = traits.names("Add Sub Mul Div Sum Mean Concat Loop Scan")
# Inputs that are settings of an op, such as an exponent or a bound. No weight reaches its layer through them.
_SETTING_INPUTS = {
    **dict.fromkeys(["Pow", "Clip", "Pad", "Resize", "Upsample", "Dropout", "DequantizeLinear"], _EVERY_INPUT[1:]),
    **dict.fromkeys(["Sin", "Cos", "Range", "OneHot"], _EVERY_INPUT),
    "BatchNormalization": traits.STATISTICS,
}
_WEIGHT_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:\d+)?$", re.IGNORECASE)
_OTHER_NAME = re.compile(r"(^|[^a-z])(mean|std|var|variance|eps|epsilon|freqs?|cos|sin)([^a-z]|$)", re.IGNORECASE)
# PyTorch's exporter gives such a name to a scale or bias that it makes up, or merges that with a running statistic.
_MADE_UP_NAME = re.compile(r"val_\d+|.*running_(mean|var)")
_TRAINABLE = FLOATS & PLAIN  # An .npz file has to hold them.


def float_constants(model: Model, output: Value) -> list[Value]:
    """Return the float constants whose contents reach `output`."""
    nodes = ancestors([output], inputs=data_inputs)
    operands = dict.fromkeys([*(value for node in all_nodes(nodes) for value in data_inputs(node)), output])
    return [value for value in operands if _is_float_constant(value) and value not in model.pinned]


def _is_float_constant(value: Value) -> bool:
    weight = value.weight
    return weight is not None and weight.dtype in _TRAINABLE and weight.size > 0


def weights_among(model: Model, candidates: list[Value]) -> list[Value]:
    """Return the candidates that are used as weights, directly or through nodes that only constants feed."""
    uses = _ConstantUses(model)
    # An exporter that stores weights as initializers uses Constant nodes for everything else.
    has_initializers = any(value.producer is None and value in uses.at_weight_input for value in candidates)
    return [value for value in candidates if _is_weight(value, uses, has_initializers)]


class _ConstantUses:
    """Sorts the values that depend on no graph input by the kind of layer input that they reach.

    A layer is a node whose output depends on a graph input.
    """

    def __init__(self, model: Model) -> None:
        self.at_weight_input: set[Value] = set()
        self.unchanged_at_weight_input: set[Value] = set()  # those that get there through no arithmetic
        self.at_ambiguous_input: set[Value] = set(model.graph.outputs)
        nodes = list(all_nodes(model.graph))
        from_data, scales = _values_from_data(nodes), quantization_scales(nodes)
        for node in reversed(nodes):
            is_layer = not from_data.isdisjoint(node.outputs)
            for index, value in _operands(node):
                if value in from_data or value in scales:
                    continue
                if is_layer:
                    self._note_layer_input(node, index, value)
                else:
                    self._inherit_from_outputs(node, value)

    def _note_layer_input(self, node: Node, index: int, value: Value) -> None:
        op_type = _standard_op_type(node)
        if (index in _WEIGHT_INPUTS.get(op_type, ()) and not makes_angles(node)) or _is_bias(node, value):
            self.at_weight_input.add(value)
            self.unchanged_at_weight_input.add(value)
        elif node.domain or (op_type in _AMBIGUOUS and not normalizes_input(node) and not makes_angles(node)):
            self.at_ambiguous_input.add(value)

    def _inherit_from_outputs(self, node: Node, value: Value) -> None:
        """Note that the input of a node that only constants feed reaches whatever its outputs reach."""
        groups = [self.at_weight_input, self.at_ambiguous_input]
        if _standard_op_type(node) not in traits.BROADCASTING:
            groups.append(self.unchanged_at_weight_input)
        for group in groups:
            if not group.isdisjoint(node.outputs):
                group.add(value)


def _values_from_data(nodes: list[Node]) -> set[Value]:
    """Return the values that depend on the contents of a graph input without a default."""
    found = {value for node in nodes for value in data_inputs(node) if value.is_graph_input and value.weight is None}
    for node in nodes:
        if not found.isdisjoint(data_inputs(node)):
            found.update(node.outputs)
    return found


def _operands(node: Node) -> list[tuple[int, Value]]:
    """Return the inputs that a node computes with, by index: not its settings, nor those read for a shape."""
    data, settings = data_inputs(node), _SETTING_INPUTS.get(_standard_op_type(node), ())
    return [
        (index, value)
        for index, value in enumerate(node.inputs)
        if value is not None and value in data and index not in settings
    ]


def _standard_op_type(node: Node) -> str:
    """Return a node's op type, or "" for a custom op, so that no table matches it."""
    if node.domain:
        return ""
    return node.op_type


def _is_weight(value: Value, uses: _ConstantUses, has_initializers: bool) -> bool:
    weight, name = present(value.weight), value.name
    is_initializer = value.producer is None
    is_stray_constant = has_initializers and not is_initializer  # a Constant node, where weights are initializers
    has_made_up_name = is_initializer and _MADE_UP_NAME.fullmatch(name) is not None
    if (is_stray_constant or has_made_up_name) and is_neutral_affine(value, weight):
        return False
    if value in uses.unchanged_at_weight_input and (weight.dims or is_initializer):
        return weight.size > 1 or not is_stray_constant
    if value not in uses.at_weight_input and value not in uses.at_ambiguous_input:
        return False
    # Its place does not settle it, so its name and contents have to.
    if _WEIGHT_NAME.search(name):
        return not is_mask(weight, name)
    if weight.size == 1 or _OTHER_NAME.search(name) or is_stray_constant:
        return False
    return not (is_mask(weight, name) or is_open_mask(value, weight) or is_rotary_table(weight))


def _is_bias(node: Node, value: Value) -> bool:
    """Return whether a value is a vector added to a product. With more axes it could be an attention mask."""
    weight = value.weight
    if node.op_type != "Add" or weight is None:
        return False
    if len(weight.dims) != 1 or weight.dtype not in _TRAINABLE or is_mask(weight, value.name):
        return False
    producers = (operand.producer for operand in node.inputs if operand is not None)
    follows_product = any(producer is not None and producer.op_type in _PRODUCTS for producer in producers)
    return follows_product and not _OTHER_NAME.search(value.name)
