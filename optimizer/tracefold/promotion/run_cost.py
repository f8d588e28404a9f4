"""Tells when promotion will slow each run, and which flag would help."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from tracefold.dump.events import Event
from tracefold.errors import counted, some
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.ir.query import constant
from tracefold.limits import KIB
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.weights.weight import Weight

# The input of each op that a backend packs once, if it is a constant.
_WEIGHT_INPUTS = {
    **dict.fromkeys(traits.PRODUCTS | {"MatMulNBits"}, (1,)),
    **dict.fromkeys(traits.RECURRENT, (1, 2)),
    **dict.fromkeys(traits.QLINEAR_PRODUCTS, (3,)),
}
_ON_THE_WAY = traits.KEEPS_ELEMENTS | {"Cast", "DequantizeLinear"}
_NEVER_FOLDED = traits.QUANTIZATION | traits.RANDOM | {"ConstantOfShape", "Expand", "Tile"}
_MOST_WEIGHTS = (
    "most of the weights became inputs, which a backend cannot pack in advance, so each run may take 1.3 to 1.6 times "
    "as long. If each model runs more than a few dozen times, optimize it without promotion"
)
_LEAST_SLOWING = 8 * KIB  # Fewer bytes of weights are packed in no time.


def is_multiplied(weight: Value) -> bool:
    """Return whether a value is the weight of a matrix product, a convolution or the like."""
    pending = [weight]
    for value in pending:
        for node, index in value.uses():
            if index in _WEIGHT_INPUTS.get(node.op_type, ()):
                return True
            if index == 0 and node.op_type in _ON_THE_WAY:
                pending.append(node.outputs[0])
    return False


@compiler_pass("RunCostPass", when=lambda options: options.promotes and not options.train, keeps_shapes=True)
def judge_run_cost(context: PassContext) -> list[Event]:
    model, options = context.model, context.options
    fed = {value: context.feeds[value.name] for value in model.graph.inputs if value.name in context.feeds}
    if scales := [value for value in fed if _is_quantization_parameter(value)]:
        context.notes.append(_int8_warning(scales))
    if _is_most_of_the_weights(model, fed):
        context.notes.append(_MOST_WEIGHTS if options.base else f"{_MOST_WEIGHTS}, or pass --base for LoRA fine-tunes")
    foldable = [value for value in fed if value.name not in context.kept_feeds and _has_fixed_shape(model, value)]
    if options.fold and not options.fold_feeds and (count := _foldable_nodes(model, foldable)):
        context.suggestions.append(f"--fold-feeds would spare each run about {counted(count, 'node')}")
    return []


def _int8_warning(scales: Sequence[Value]) -> str:
    return (
        f"quantization parameters became inputs ({some([value.name for value in scales])}), so onnxruntime may lose "
        "its int8 kernels there, and each run may take several times as long. Optimize each model without promotion, "
        "or quantize with QuantFormat.QOperator, whose ops take their scales as inputs"
    )


def _has_fixed_shape(model: Model, value: Value) -> bool:
    return all(dim.HasField("dim_value") for dim in model.declared[value].type.tensor_type.shape.dim)


def _is_most_of_the_weights(model: Model, fed: Mapping[Value, Weight]) -> bool:
    """The factors of --base, whose rank is dynamic, stand beside weights that stay."""
    promoted = sum(fed[value].nbytes for value in fed if is_multiplied(value) and _has_fixed_shape(model, value))
    if promoted <= _LEAST_SLOWING:
        return False
    stored = ((value, value.weight) for value in all_values(model.graph))
    return promoted > sum(weight.nbytes for value, weight in stored if weight and is_multiplied(value))


def _is_quantization_parameter(value: Value) -> bool:
    """Return whether it is a scale or a zero point that a backend needs as a constant to choose int8 kernels."""
    dequantizers = [node for node, index in value.uses() if index > 0 and node.op_type == "DequantizeLinear"]
    return any(_stands_for_int8_op(reader) for node in dequantizers for reader in node.outputs[0].readers())


def _stands_for_int8_op(node: Node) -> bool:
    """Of a node that reads a dequantized value."""
    readers = (reader for output in node.outputs for reader in output.readers())
    return node.op_type in _WEIGHT_INPUTS or any(reader.op_type == "QuantizeLinear" for reader in readers)


def _foldable_nodes(model: Model, fed: Collection[Value]) -> int:
    """Count the nodes that --fold-feeds is likely to remove."""
    decided, count = set(fed), 0

    def are_decided(values: Iterable[Value | None]) -> bool:
        given = [value for value in values if value is not None]
        return not decided.isdisjoint(given) and all(value in decided or constant(model, value) for value in given)

    for node in all_nodes(model.graph):
        if node.domain or node.subgraphs or node.op_type in _NEVER_FOLDED:
            continue
        if are_decided(node.inputs):
            decided.update(node.outputs)
            count += 1
        elif (layer := _layer_before(node)) and are_decided([*layer.inputs[1:], *node.inputs[1:]]):
            count += 1
    return count


def _layer_before(node: Node) -> Node | None:
    """Return the layer that a BatchNormalization could become part of."""
    source = node.inputs[0] if node.op_type == "BatchNormalization" and node.inputs else None
    if source is None or source.use_count != 1 or source.producer is None:
        return None
    return source.producer if source.producer.op_type in ("Conv", "ConvTranspose", "Gemm") else None
