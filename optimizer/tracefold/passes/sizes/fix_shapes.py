"""Fixes dynamic axes of a model's interface on request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from tracefold.errors import TracefoldError, suggest
from tracefold.events import Changed
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.ir.query import describe
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type


def fix_shapes(program: Program, input_shapes: Mapping[str, Sequence[int]], axes: Mapping[str, int]) -> list[Changed]:
    """Declare fixed sizes. A named axis that is fixed on one input is fixed everywhere; -1 leaves an axis as it is."""
    model = program.model
    _require_known_axes(model, axes)
    inputs = {value.name: value for value in model.graph.inputs}
    sizes = dict(axes)
    for name, wanted in input_shapes.items():
        if name not in inputs:
            cause = f"--input-shape {name!r} names no input"
            raise TracefoldError(cause, file=model.label, hint=suggest(name, inputs))
        _fix_input(model, inputs[name], list(wanted), sizes)
    for value in inputs.values():
        _fix_named_axes(model, value, sizes)
        _require_default_fits(model, value)
    shapes = ShapeAnalysis(model).infer_all()
    _require_no_conflict(shapes, _as_flags(input_shapes, axes))
    for value in list(model.declared):
        _fix_named_axes(model, value, _confirmed_sizes(shapes, value, sizes))
    return [Changed("shapes and named axes fixed", len(input_shapes) + len(axes))]


def _declared_sizes(model: Model, value: Value) -> tuple[int | str | None, ...]:
    return read_type(model.declared[value].type).shape or ()


def _require_known_axes(model: Model, axes: Mapping[str, int]) -> None:
    named = [size for value in model.graph.inputs for size in _declared_sizes(model, value) if isinstance(size, str)]
    unknown = [axis for axis in axes if axis not in named]
    if not unknown:
        return
    hint = "Its inputs have no named axes; use --input-shape."
    if named:
        hint = suggest(unknown[0], named)
    raise TracefoldError(f"--dim {unknown[0]!r} names no axis of an input", file=model.label, hint=hint)


def _require_default_fits(model: Model, value: Value) -> None:
    default = value.weight
    if default is None:
        return
    pairs = zip(_declared_sizes(model, value), default.dims, strict=False)
    if any(isinstance(declared, int) and declared != stored for declared, stored in pairs):
        cause = f"input {value.name!r} has a default of shape {list(default.dims)}, which the fixed sizes do not fit"
        raise TracefoldError(cause, file=model.label, hint="Leave that axis dynamic.")


def _fix_named_axes(model: Model, value: Value, sizes: Mapping[str, int]) -> None:
    if any(dim.dim_param in sizes for dim in model.declared[value].type.tensor_type.shape.dim):
        for dim in _own_shape(model, value).dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]


def _confirmed_sizes(shapes: ShapeAnalysis, value: Value, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return those of the fixed sizes that a value has. Its axes may bear an input's names without its sizes.

    An output of which nothing can be inferred is taken at its word.
    """
    inferred, declared = shapes[value].shape, shapes.declared(value).shape or ()
    if inferred is None and value.is_graph_output and value.graph is shapes.model.graph:
        return dict(sizes)
    if inferred is None or len(inferred) != len(declared):
        return {}
    doubtful = {name for name, size in zip(declared, inferred, strict=True) if size != sizes.get(str(name))}
    return {name: size for name, size in sizes.items() if name not in doubtful}


def _as_flags(input_shapes: Mapping[str, Sequence[int]], axes: Mapping[str, int]) -> str:
    flags = [f"--input-shape {name}={','.join(map(str, shape))}" for name, shape in input_shapes.items()]
    flags += [f"--dim {name}={size}" for name, size in axes.items()]
    return " ".join(flags)


def _require_no_conflict(shapes: ShapeAnalysis, flags: str) -> None:
    conflict = shapes.find_conflict()
    if conflict is None:
        return
    node = conflict.node
    cause = f"cannot run with {flags}: at {describe(node)}, {conflict.reason}"
    hint = "Choose sizes that the model takes, or leave those axes dynamic."
    raise TracefoldError(cause, file=shapes.model.label, hint=hint)


def _own_shape(model: Model, value: Value) -> onnx.TensorShapeProto:
    """Return a value's declared shape, in a copy that is safe to change."""
    return model.edit_declaration(value).type.tensor_type.shape


def _fix_input(model: Model, value: Value, wanted: list[int], sizes: dict[str, int]) -> None:
    def refuse(problem: str, hint: str) -> TracefoldError:
        return TracefoldError(f"--input-shape {value.name!r}: {problem}", file=model.label, hint=hint)

    declared = read_type(model.declared[value].type)
    if declared.container is not None:
        raise refuse("that input is not a tensor", "Name another input.")
    shape = declared.shape
    if shape is None:
        shape = (None,) * len(wanted)
    shown = "[" + ",".join("?" if size is None else str(size) for size in shape) + "]"
    if len(shape) != len(wanted):
        raise refuse(f"the input {shown} has rank {len(shape)}, not {len(wanted)}", "Give one size for each axis.")
    proto = _own_shape(model, value)
    proto.SetInParent()
    while len(proto.dim) < len(wanted):  # It declared no rank.
        proto.dim.add()
    for axis, (old, new) in enumerate(zip(shape, wanted, strict=True)):
        if new == -1:
            continue
        if not 0 <= new < 2**62:
            raise refuse(f"{new} is not a size", "Use -1 for an axis that stays dynamic.")
        if isinstance(old, int) and old != new:
            raise refuse(f"axis {axis} of {shown} is fixed at {old}, not {new}", "Only dynamic axes can be set.")
        if isinstance(old, str) and shape.count(old) == 1 and sizes.setdefault(old, new) != new:
            raise refuse(f"axis {old!r} is set to both {sizes[old]} and {new}", "Give it one size.")
        proto.dim[axis].dim_value = new


def declare_fixed_outputs(program: Program) -> list[Changed]:
    """Declare the output sizes that have become static. Folding may also have shown that the fixed ones cannot work."""
    shapes = program.shapes()
    _require_no_conflict(shapes, "the sizes from --input-shape or --dim")
    fixed = sum(_declare_static_sizes(shapes, value) for value in shapes.model.graph.outputs)
    if fixed == 0:
        return []
    return [Changed("output axes fixed", fixed)]


def _declare_static_sizes(shapes: ShapeAnalysis, value: Value) -> int:
    """Return the number of axes whose declaration changed."""
    inferred, declared = shapes[value].shape, shapes.declared(value).shape
    if inferred is None or declared is None or len(inferred) != len(declared):
        return 0
    changed = 0
    for dim, old, new in zip(_own_shape(shapes.model, value).dim, declared, inferred, strict=True):
        if isinstance(new, int) and new != old:
            dim.dim_value = new
            changed += 1
    return changed
