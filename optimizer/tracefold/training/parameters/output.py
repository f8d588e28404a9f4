"""Chooses the output that the loss reads."""

from __future__ import annotations

import shlex

from tracefold.errors import TracefoldError, some, suggest
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.ir.order import ancestors
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS


def chosen_output(model: Model, name: str | None) -> Value:
    """Return the output of that name, or else the first float tensor. A classifier may give its label before that."""
    outputs, floats = {value.name: value for value in model.graph.outputs}, _float_outputs(model)
    name = name or next(iter(floats or outputs), "")
    if name not in outputs:
        raise TracefoldError(f"it has no output {name!r}", file=model.label, hint=suggest(name, outputs))
    if name not in floats:
        raise TracefoldError(f"the output {name!r} is not a float tensor", file=model.label, hint=_advice(model))
    return outputs[name]


def _float_outputs(model: Model) -> list[str]:
    shapes = ShapeAnalysis(model)
    declared = {value.name: shapes.declared(value) for value in model.graph.outputs}
    return [name for name, each in declared.items() if each.dtype in FLOATS and each.container is None]


def _advice(model: Model) -> str:
    """Return the flags that give a float output: the probabilities before a ZipMap, or the scores before a label."""
    if floats := _float_outputs(model):
        return f"Pick a float output with --output-name: {some(floats)}."
    for node in reversed(ancestors(model.graph.outputs)):
        if node.op_type in ("ZipMap", "ArgMax", "TopK") and (scores := node.inputs[0]):
            names = [*(value.name for value in model.graph.outputs), scores.name]
            flags = " ".join(f"--keep-output {shlex.quote(name)}" for name in names)
            return f"Add what its {node.op_type} reads to the outputs, and train that: pass {flags}."
    return "Make an output of an inner float value with --keep-output."
