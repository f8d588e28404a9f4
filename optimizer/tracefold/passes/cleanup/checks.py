"""Checks a cut or a baked model: each output must be computed by the original's own nodes from what was asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tracefold.errors import TracefoldError, some
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_values
from tracefold.options import ArraysLike
from tracefold.passes.cleanup.baking import given_values, parsed
from tracefold.runtime.conversion import convert_value
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import flattened
from tracefold.verify.structure import ValueNumbers
from tracefold.verify.verdict import FAILED, PASSED, Verdict
from tracefold.weights.weight import Weight


def check_cut(comparison: Comparison, keep_outputs: Sequence[str], cut_inputs: Sequence[str]) -> Verdict:
    """Prove that the outputs are those asked for, and that the original's nodes compute them."""
    before, after, numbers = flattened(comparison.before), flattened(comparison.after), ValueNumbers()
    values = {value.name: value for value in all_values(before.graph) if value.graph is before.graph}
    outputs = [values[name] for name in dict.fromkeys(keep_outputs)] or list(before.graph.outputs)
    fed = {values[name]: numbers.of_input(name) for name in cut_inputs if not values[name].is_graph_input}
    fault = _output_fault(outputs, numbers.of_model(before, fed), after, numbers.of_model(after))
    return _verdict(fault, "the cut", "the cut keeps the original's nodes")


def check_baked(comparison: Comparison, sources: Sequence[ArraysLike]) -> Verdict:
    """Prove that the baked constants hold the given values, and that nothing else has changed."""
    before, after, numbers = flattened(comparison.before), flattened(comparison.after), ValueNumbers()
    given = {each.name: each.value for each in given_values(sources, {value.name for value in _bakeable(before)})}
    old = {value: numbers.of_input(value.name) for value in _bakeable(before) if value.name in given}
    new = {value: numbers.of_input(value.name) for value in _bakeable(after) if value.name in given}
    wrong = [value.name for value in new if value.is_graph_input or not _holds(value.weight, given[value.name])]
    fault = _output_fault(before.graph.outputs, numbers.of_model(before, old), after, numbers.of_model(after, new))
    if wrong:
        fault = f"{some(wrong)} does not have the value that was given"
    return _verdict(fault, "baking", "the baked values are those given")


def check_baked_defaults(comparison: Comparison) -> Verdict:
    """Prove that the result is the original with its inputs' defaults as constants."""
    before, after, numbers = flattened(comparison.before), flattened(comparison.after), ValueNumbers()
    defaults = {value: numbers.of_constant(value.weight) for value in before.graph.inputs if value.weight}
    fault = _output_fault(before.graph.outputs, numbers.of_model(before, defaults), after, numbers.of_model(after))
    return _verdict(fault, "baking the defaults", "the baked defaults are the original's")


def _bakeable(model: Model) -> list[Value]:
    """Return the inputs and the constants."""
    return [*model.graph.inputs, *(value for value in all_values(model.graph) if value.weight is not None)]


def _holds(weight: Weight | None, given: Any) -> bool:
    if weight is None:
        return False
    try:
        array = parsed(given, weight.dtype, "").reshape(weight.dims)
        expected = convert_value(array, "", onnx.helper.make_tensor_type_proto(weight.dtype, weight.dims))
    except (TracefoldError, ValueError):
        return False
    return Weight.from_array(expected).digest() == weight.digest()


def _output_fault(
    expected: Sequence[Value], old: Mapping[Value, int], result: Model, new: Mapping[Value, int]
) -> str | None:
    names = [value.name for value in result.graph.outputs]
    if names != [value.name for value in expected]:
        return f"the outputs are {some(names)}"
    pairs = zip(expected, result.graph.outputs, strict=True)
    wrong = [theirs.name for ours, theirs in pairs if old[ours] != new[theirs]]
    return f"{some(wrong)} is not computed as in the original" if wrong else None


def _verdict(fault: str | None, edit: str, claim: str) -> Verdict:
    return Verdict(FAILED, f"after {edit}, {fault}") if fault else Verdict(PASSED, claim)
