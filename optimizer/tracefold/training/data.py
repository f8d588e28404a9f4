"""Training data: checked against a step's inputs before the first step, then cut into batches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import xxhash

from tracefold.errors import TracefoldError
from tracefold.graph.shapes.fallback import read_type
from tracefold.runtime import inputs
from tracefold.storage.arrays import ArraysLike, read_arrays
from tracefold.storage.blocks import Array
from tracefold.training.losses import IGNORED
from tracefold.training.step import Step


class Data:
    """Examples lie along each array's first axis, or along the one whose name has `batch` in it."""

    def __init__(self, source: ArraysLike, step: Step) -> None:
        self.label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the data"
        graph, arrays = step.skeleton.proto.graph, read_arrays(source)
        ours = {*step.state, *step.noise, step.names["learning_rate"]}
        infos = {info.name: info for info in graph.input if info.name not in ours}
        shapes = {name: read_type(info.type).shape for name, info in infos.items()}
        self.axes = _example_axes(shapes, arrays)
        needed = [info.name for info in inputs.required(graph) if info.name in infos]
        loosened = [_any_count(info, self.axes.get(name)) for name, info in infos.items()]
        self.arrays: dict[str, Array] = inputs.conform(arrays, loosened, needed, self.label)
        self.count = self._check_sizes(shapes)
        declared = (shape[axis] for name, axis in self.axes.items() if (shape := shapes[name]))
        self.fixed_batch = next((size for size in declared if isinstance(size, int)), None)
        self._check_values(step)

    def _refuse(self, cause: str, hint: str) -> TracefoldError:
        return TracefoldError(cause, file=self.label, hint=hint)

    def _check_sizes(self, shapes: Mapping[str, Sequence[int | str | None] | None]) -> int:
        seen: dict[str | None, tuple[str, int]] = {}  # axis name, or None for the examples -> who has which size
        for name, array in self.arrays.items():
            shape = shapes[name] or (None,) * array.ndim
            for axis, (label, size) in enumerate(zip(shape, array.shape, strict=True)):
                if axis == self.axes.get(name) or (isinstance(label, str) and shape.count(label) == 1):
                    key = None if axis == self.axes.get(name) else str(label)
                    other, expected = seen.setdefault(key, (name, size))
                    if size != expected:
                        what = "examples" if key is None else f"entries on the axis {key!r}"
                        raise self._refuse(
                            f"{name!r} has {size:,} {what}, and {other!r} has {expected:,}", "Match them."
                        )
        if not seen.get(None, ("", 0))[1]:
            raise self._refuse("has no examples", "Put them along the first axis of each array.")
        return seen[None][1]

    def _check_values(self, step: Step) -> None:
        for name, limit in inputs.index_limits(step.skeleton.proto.graph).items():
            if name in self.arrays and self.arrays[name].size and self.arrays[name].dtype.kind in "iu":
                low, high = int(self.arrays[name].min()), int(self.arrays[name].max())
                if high >= limit or low < -limit:
                    cause = f"{name!r} holds {high if high >= limit else low}, and indexes a table of {limit:,} rows"
                    raise self._refuse(cause, "Use the model's own vocabulary.")
        name = step.names["target"]
        if name is None:
            return
        target, kind = self.arrays[name], step.options.loss
        if kind == "cross-entropy":
            wrong = target[((target < 0) & (target != IGNORED)) | (target >= (step.classes or np.inf))]
            allowed = f"0 to {step.classes - 1}" if step.classes else "0 and up"
            hint = f"Classes are {allowed}, and {IGNORED} is ignored."
        else:
            wrong = target[~((target >= 0) & (target <= 1)) if kind == "bce" else ~np.isfinite(target)]
            hint = "Targets for bce lie between 0 and 1." if kind == "bce" else "Remove NaN and infinite targets."
        if wrong.size:
            raise self._refuse(f"{name!r} holds the label {wrong[0]}, which is out of range", hint)

    def digest(self) -> str:
        state = xxhash.xxh3_128()
        for name, array in sorted(self.arrays.items()):
            state.update(f"{name}{array.shape}".encode())
            state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return state.hexdigest()

    def batch_count(self, size: int) -> int:
        """A model with a fixed batch size cannot take the last, smaller batch."""
        return self.count // size if self.fixed_batch else -(-self.count // size)

    def batches(self, size: int, order: Array, first: int = 0) -> Iterator[dict[str, Array]]:
        for index in range(first, self.batch_count(size)):
            rows = order[index * size : (index + 1) * size]
            yield {name: a.take(rows, self.axes[name]) if name in self.axes else a for name, a in self.arrays.items()}


def _example_axes(
    shapes: Mapping[str, Sequence[int | str | None] | None], arrays: Mapping[str, Array]
) -> dict[str, int]:
    """Leave out the arrays that every batch gets whole: those that fit a static input and do not count examples."""
    axes = {
        name: next((axis for axis, size in enumerate(shape or ()) if "batch" in str(size).lower()), 0)
        for name, shape in shapes.items()
        if name in arrays and arrays[name].ndim and shape != ()
    }
    counted = {name: axis for name, axis in axes.items() if shapes[name] != arrays[name].shape}
    return counted or {name: axis for name, axis in axes.items() if len(arrays[name]) == len(arrays[list(axes)[-1]])}


def _any_count(info: onnx.ValueInfoProto, axis: int | None) -> onnx.ValueInfoProto:
    copy = onnx.ValueInfoProto()
    copy.CopyFrom(info)
    if axis is not None and copy.type.HasField("tensor_type") and copy.type.tensor_type.shape.dim:
        dim = copy.type.tensor_type.shape.dim[axis]
        dim.dim_param = dim.dim_param or "examples"
    return copy
