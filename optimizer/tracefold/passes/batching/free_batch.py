"""The pass behind --dynamic-batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tracefold.errors import TracefoldError, suggest
from tracefold.events import Changed, Event, Note
from tracefold.ir.edit import remove_dead
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, unused_name
from tracefold.passes.batching.engine import follow_batch
from tracefold.passes.batching.place import Place
from tracefold.program.program import Program
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import CONTROL_FLOW_RULES, STATIC_SIZE_RULES
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static
from tracefold.shapes.fallback import read_type
from tracefold.verify.comparison import Comparison
from tracefold.verify.sampling import only_size_taken
from tracefold.verify.slices import verify_by_slices
from tracefold.verify.verdict import Verdict


class BatchNotFixed(Note):
    template = (
        "--dynamic-batch changed nothing, as no input has a fixed batch size; "
        "if the model still holds the size at which it was traced, give that size with --dim"
    )


class InputsWithoutBatch(Note):
    names: list[str]
    template = "all examples share {names}; if that has a batch axis, pass --batch-axis"


def fix_traced_batch(program: Program, named: Mapping[str, int]) -> Iterator[Event]:
    """Declare a batch axis as fixed if it is dynamic in name only, so that it can be freed."""
    model = program.model
    axes = _candidate_axes(model, named)
    labels = {value: _sizes(model, value)[axis] for value, axis in axes.items()}
    label = next(iter(labels.values()), 0)
    if isinstance(label, int):
        return
    batch = {value: axis for value, axis in axes.items() if labels[value] == label}
    size = only_size_taken(program.snapshot().file, [(value.name, axis) for value, axis in batch.items()])
    if size is None:
        return
    for value in list(model.declared):
        for axis, each in enumerate(_sizes(model, value)):
            if batch.get(value) == axis or (label is not None and each == label):
                dim = model.edit_declaration(value).type.tensor_type.shape.dim[axis]
                if value.is_graph_input:
                    dim.dim_value = size
                else:
                    dim.Clear()
    yield Changed(f"batch axis that only takes the size {size}", 1)


def free_batch_axis(program: Program, named: Mapping[str, int], keeps_weights: bool) -> Iterator[Event]:
    """Make the batch dynamic. `named` has the axes that the user gave."""
    model = program.model
    axes, fixed = _batch_axes(model, named)
    if not axes:
        yield BatchNotFixed()
        return
    if others := [value.name for value in _required(model) if value not in axes and _sizes(model, value)]:
        yield InputsWithoutBatch(others)
    shapes = _simplified(model, keeps_weights)
    _declare(shapes, follow_batch(shapes, axes, fixed))
    remove_dead(model, shapes.semantics, model.graph)
    yield Changed("inputs with a dynamic batch", len(axes))


def check_batches(comparison: Comparison) -> Verdict | None:
    """Compare the result at several batch sizes with the original, which is run on one slice of a batch at a time."""
    return verify_by_slices(comparison.before, comparison.after, comparison.request)


def _required(model: Model) -> list[Value]:
    return [value for value in model.graph.inputs if not value.is_initializer]


def _sizes(model: Model, value: Value) -> tuple[int | str | None, ...]:
    return read_type(model.declared[value].type).shape or ()


def _candidate_axes(model: Model, named: Mapping[str, int]) -> dict[Value, int]:
    """Return the axis of each input that may be the batch: those that the user names, then the others' first."""
    inputs = {value.name: value for value in _required(model)}
    axes = {}
    for name, axis in named.items():
        if name not in inputs:
            raise TracefoldError(f"--batch-axis {name!r} names no input", file=model.label, hint=suggest(name, inputs))
        rank = len(_sizes(model, inputs[name]))
        if not -rank <= axis < rank:
            cause = f"--batch-axis {name}={axis}: that input has {rank} declared axes"
            raise TracefoldError(cause, file=model.label, hint="Count the axes from 0.")
        axes[inputs[name]] = axis % rank
    return axes | {value: 0 for value in inputs.values() if value not in axes and _sizes(model, value)}


def _batch_axes(model: Model, named: Mapping[str, int]) -> tuple[dict[Value, int], int]:
    """Return the inputs that hold examples, with their axis, and the batch size, which the first candidate gives."""
    axes = _candidate_axes(model, named)
    sizes = {value: _sizes(model, value)[axis] for value, axis in axes.items()}
    fixed = next(iter(sizes.values()), None)
    if not isinstance(fixed, int) or fixed < 1:
        return {}, 0
    for value, size in sizes.items():
        if value.name in named and size != fixed:
            cause = f"--batch-axis names axes of the sizes {fixed} and {size}"
            raise TracefoldError(cause, file=model.label, hint="Name the batch axis of each input.")
    return {value: axis for value, axis in axes.items() if sizes[value] == fixed}, fixed


def _simplified(model: Model, keeps_weights: bool) -> ShapeAnalysis:
    """Remove the control flow that fixed sizes decide. Constants are computed only if some shape needs that."""
    inline_all(model)
    shapes = fold(ModelRewrite(model), CONTROL_FLOW_RULES)
    has_static_inputs = all(static(shapes[value].shape) is not None for value in model.graph.inputs)
    results = [value for node in model.graph for value in node.outputs if value.use_count]
    if has_static_inputs and not keeps_weights and any(static(shapes[value].shape) is None for value in results):
        return fold(ModelRewrite(model), CONTROL_FLOW_RULES + STATIC_SIZE_RULES)
    return shapes


def _declare(shapes: ShapeAnalysis, places: Mapping[Value, Place]) -> None:
    model = shapes.model
    taken = {size for value in model.declared for size in _sizes(model, value) if isinstance(size, str)}
    name = unused_name("batch", taken)
    for value in [value for value in model.declared if value in places]:
        tensor_type = model.edit_declaration(value).type.tensor_type
        if not (value.is_graph_input or value.is_graph_output):
            tensor_type.ClearField("shape")
            continue
        while len(tensor_type.shape.dim) < len(shapes[value].shape or ()):
            tensor_type.shape.dim.add()
        axis, _, inner = places[value]
        tensor_type.shape.dim[axis].dim_param = name if inner == 1 else f"{inner}*{name}"
