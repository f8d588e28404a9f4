"""The facts that pass into and out of the subgraphs of If, Loop and Scan."""

from __future__ import annotations

from tracefold.shapes.dims import Dim, InvalidNodeError, Shape
from tracefold.shapes.facts import Facts, Op, UnknownError, known, normal_axis
from tracefold.shapes.fallback import Declared, OutputType

CONTROL_FLOW = frozenset(["If", "Loop", "Scan"])
_OLDEST_SCAN = 9  # Before this opset, a Scan had a batch axis.


def body_input_sizes(op: Op, index: int, declared: Declared) -> Shape | None:
    """Return the shape of an input of the op's subgraph. What a Loop carries may change shape on every trip."""
    if op.type == "Loop" and index == 0 and declared.shape == ():  # the number of the trip
        return ()
    if op.type != "Scan" or op.opset < _OLDEST_SCAN:
        return None
    try:
        shape = op.shape(index)
        if index < _state_count(op):
            return shape
        axis = _scan_axis(op, index)
    except (UnknownError, InvalidNodeError):
        return None
    return shape[:axis] + shape[axis + 1 :]


def control_flow_outputs(op: Op) -> list[OutputType]:
    if op.type == "If":
        first, second = op.node.subgraphs
        return list(map(_either, map(op.facts_of, first.outputs), map(op.facts_of, second.outputs)))
    results = list(map(op.facts_of, op.attr("body").outputs))
    if op.type == "Loop":  # Its body gives the condition first.
        return [OutputType(facts.dtype, None, facts.container) for facts in results[1:]]
    return [
        OutputType(facts.dtype, _scan_output(op, index, facts), facts.container) for index, facts in enumerate(results)
    ]


def _either(first: Facts, second: Facts) -> OutputType:
    """Return what holds whichever branch of an If is taken."""
    if first.container != second.container:
        return OutputType()
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return OutputType(first.dtype, None, first.container)
    sizes = [size if size == other else None for size, other in zip(first.shape, second.shape, strict=True)]
    return OutputType(first.dtype, sizes, first.container)


def _state_count(scan: Op) -> int:
    """Return how many inputs of a Scan are states. The scanned ones follow them."""
    scanned: int = scan.attr("num_scan_inputs")
    if not 0 < scanned <= len(scan.node.inputs):
        raise InvalidNodeError("num_scan_inputs does not fit the inputs")
    return len(scan.node.inputs) - scanned


def _scan_axis(scan: Op, index: int) -> int:
    """Return the axis along which one of a Scan's inputs is scanned."""
    axes = scan.attr("scan_input_axes") or [0] * len(scan.node.inputs)
    position = index - _state_count(scan)
    if position >= len(axes):
        raise InvalidNodeError("scan_input_axes is too short")
    return normal_axis(axes[position], scan.rank(index))


def _scan_output(scan: Op, index: int, result: Facts) -> list[Dim | None] | None:
    """Return the sizes of an output of a Scan, given the `result` of its body."""
    if scan.opset < _OLDEST_SCAN or scan.attr("scan_output_axes"):
        return None
    try:
        states = _state_count(scan)
        steps = scan.shape(states)[_scan_axis(scan, states)]
        sizes = scan.shape(index) if index < states else (steps, *known(result.shape))
    except (UnknownError, InvalidNodeError):
        return None
    # Sizes that arise inside the body mean nothing outside it.
    outer = {size for value in scan.inputs for size in scan.facts_of(value).shape or ()}
    return [size if isinstance(size, int) or size in outer else None for size in sizes]
