"""Puts trained weights back into a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tracefold.events import Note
from tracefold.ir.edit import lift_constant
from tracefold.ir.model import Model, all_values
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.training.tuning.inference_mode import switch_to_inference
from tracefold.training.tuning.lora import merge_adapters
from tracefold.verify.request import Request
from tracefold.verify.rewritten import RewriteCheck
from tracefold.verify.verdict import FAILED
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


class FactorsNotMerged(Note):
    fault: str
    template = "the factors stay beside their matrices, as merging changes the result: {fault}"


def put_in_weights(model: Model, weights: Mapping[str, Array]) -> None:
    """Give a model these weights, and switch it to inference."""
    constants = {value.name: value for value in all_values(model.graph) if value.weight} | model.graph.initializers
    for name, array in weights.items():
        lift_constant(model, constants[name])
        constants[name].weight = Weight.from_array(array, model.spill)
    switch_to_inference(model)


def merged_if_same(model: Model, scale: float, request: Request | None) -> tuple[Model, list[Note]]:
    """Return a model with its LoRA factors merged, unless that fails the check that is requested, and notes."""
    before = ModelFile(encode(model), model.label)
    merged = decode(before.lazy, model.label)
    notes = merge_adapters(merged, scale)
    if request is not None:
        after, request = ModelFile(encode(merged), model.label), replace(request, trusts_names=False)
        verdict = RewriteCheck(before, after, request, {}, fixes_sizes=False).verdict()
        if verdict.status == FAILED:
            return model, [FactorsNotMerged(verdict.detail)]
    return merged, notes
