"""The pass behind --dynamic-batch."""

from __future__ import annotations

from collections.abc import Mapping

from tracefold.batching.place import Place
from tracefold.dump.events import Changed
from tracefold.errors import TracefoldError, some, suggest
from tracefold.ir.edit import remove_dead
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, unused_name
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.passes.fold import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import CONTROL_FLOW_RULES, STATIC_SIZE_RULES
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.dims import static
from tracefold.shapes.fallback import read_type
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.verify.sampling import only_size_taken


@compiler_pass("TracedBatchPass", when=lambda options: options.dynamic_batch, edits=True)
def fix_traced_batch(context: PassContext) -> list[Changed]:
    size = declare_traced_batch(context.model, context.options.batch_axis)
    return [] if size is None else [Changed(f"batch axis that only takes the size {size}", 1)]


def declare_traced_batch(model: Model, named: Mapping[str, int]) -> int | None:
    """Declare a batch axis as fixed if it is dynamic in name only, so that it can be freed. Return its size, if so."""
    axes = _candidate_axes(model, named)
    labels = {value: _sizes(model, value)[axis] for value, axis in axes.items()}
    label = next(iter(labels.values()), 0)
    if isinstance(label, int):
        return None
    batch = {value: axis for value, axis in axes.items() if labels[value] == label}
    size = only_size_taken(ModelFile(encode(model), model.label), [(value.name, axis) for value, axis in batch.items()])
    if size is None:
        return None
    for value in list(model.declared):
        for axis, each in enumerate(_sizes(model, value)):
            if batch.get(value) == axis or (label is not None and each == label):
                dim = model.edit_declaration(value).type.tensor_type.shape.dim[axis]
                if value.is_graph_input:
                    dim.dim_value = size
                else:
                    dim.Clear()
    return size


@compiler_pass("DynamicBatchPass", when=lambda options: options.dynamic_batch, edits=True)
def free_batch_axis(context: PassContext) -> list[Changed]:
    from tracefold.batching.engine import follow_batch  # Most runs need no batch rules.

    model = context.model
    axes, fixed = _batch_axes(model, context.options.batch_axis)
    if not axes:
        advice = "if the model still holds the size at which it was traced, give that size with --dim"
        context.notes.append(f"--dynamic-batch changed nothing, as no input has a fixed batch size; {advice}")
        return []
    if others := [value.name for value in _required(model) if value not in axes and _sizes(model, value)]:
        context.notes.append(f"all examples share {some(others)}; if that has a batch axis, pass --batch-axis")
    shapes = _simplified(model, keeps_weights=context.options.train)
    places = follow_batch(shapes, axes, fixed)
    _declare(shapes, places)
    remove_dead(model, shapes.semantics, model.graph)
    return [Changed("inputs with a dynamic batch", len(axes))]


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
