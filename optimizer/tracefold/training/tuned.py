"""Puts trained weights back into a model."""

from __future__ import annotations

from collections.abc import Mapping

from tracefold.ir.edit import lift_constant
from tracefold.ir.model import all_values
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training.tuning.inference_mode import switch_to_inference
from tracefold.training.tuning.lora import merge_adapters
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


def with_trained_weights(lazy: LazyProto, weights: Mapping[str, Array]) -> LazyProto:
    """Return a model with these weights, in inference mode."""
    model = decode(lazy)
    constants = {value.name: value for value in all_values(model.graph) if value.weight} | model.graph.initializers
    for name, array in weights.items():
        lift_constant(model, constants[name])
        constants[name].weight = Weight.from_array(array, model.spill)
    switch_to_inference(model)
    return encode(model)


def with_adapters_merged(lazy: LazyProto, scale: float) -> tuple[LazyProto, list[str]]:
    """Also return notes."""
    model = decode(lazy)
    notes = merge_adapters(model, scale)
    return encode(model), notes
