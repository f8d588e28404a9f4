"""Puts trained weights back into a model."""

from __future__ import annotations

from collections.abc import Mapping

from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


def with_trained_weights(lazy: LazyProto, weights: Mapping[str, Array]) -> LazyProto:
    model = decode(lazy)
    for name, array in weights.items():
        model.graph.initializers[name].weight = Weight.from_array(array, model.spill)
    return encode(model)
