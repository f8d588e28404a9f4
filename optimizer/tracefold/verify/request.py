"""What the user asks of a check: inputs, sizes and a tolerance, fitted to each model."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from tracefold.errors import TracefoldError, suggest
from tracefold.options.values import array_sets
from tracefold.runtime import sandbox
from tracefold.runtime.feeds import Feed, conform, conform_to, required
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.fallback import read_type
from tracefold.shapes.text import type_text
from tracefold.storage.arrays import UNNAMED, read_arrays
from tracefold.storage.reader import ModelFile
from tracefold.verify.isolated.memo import Memo
from tracefold.verify.options import VerifyOptions


@dataclass(frozen=True, kw_only=True)
class Request:
    """The inputs, sizes and tolerance that the user gave for the check of one model."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    given: Sequence[Feed] = ()  # Inputs that one of these lacks are generated.
    test_shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # by input
    test_dims: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by the name of an axis
    custom_ops: Path | None = None  # a library for onnxruntime
    needs_outputs: bool = False  # whether a later check needs the original's outputs, so that it must run whole
    memo: Memo = field(default_factory=Memo, compare=False)
    trusts_names: bool = True  # whether inner values of one name are meant to be equal in the two models

    @property
    def names_sizes(self) -> bool:
        return bool(self.given or self.test_shapes or self.test_dims)


class Requests:
    """The source of each model's `Request`. It reads the files of --inputs once for all of them."""

    def __init__(self, options: VerifyOptions) -> None:
        self._options = options
        self._given = [(source, read_arrays(source)) for source in array_sets(options.inputs)]
        self._library = None if options.custom_ops is None else Path(options.custom_ops)
        if self._library is not None:
            _check_library(self._library)

    def _fitted_inputs(self, graph: onnx.GraphProto, ignored: Collection[str]) -> list[Feed]:
        given = []
        for source, arrays in self._given:
            kept = {name: array for name, array in arrays.items() if name not in ignored}
            if kept or not arrays:
                given.append(_fitted(graph, kept, source if isinstance(source, str | os.PathLike) else None))
        return given

    def for_model(self, graph: onnx.GraphProto, label: str, ignored: Collection[str] = ()) -> Request:
        options, given = self._options, self._fitted_inputs(graph, ignored)
        request = Request(
            tolerance=Tolerance(options.rtol, options.atol),
            given=given,
            test_shapes=options.test_shapes,
            test_dims=options.test_dims,
            custom_ops=self._library,
        )
        _check_test_sizes(request, graph, label)
        return request

    def for_part_of_model(self, graph: onnx.GraphProto) -> Request:
        """Return the request for a graph that a pass is working on, which may lack some inputs or named axes."""
        names = {info.name for info in graph.input}
        ignored = {name for _, arrays in self._given for name in arrays if name not in names and name != UNNAMED}
        given = self._fitted_inputs(graph, ignored)
        return Request(given=given, custom_ops=self._library)


def fitting_part(request: Request, graph: onnx.GraphProto) -> Request:
    """Return a request without the sizes that an earlier form of the model does not take."""
    given = []
    for feed in request.given:
        with suppress(TracefoldError):
            given.append(conform(feed, graph.input, (), None))
    return Request(tolerance=request.tolerance, given=given, custom_ops=request.custom_ops, memo=request.memo)


def check_fits_fixed_sizes(request: Request, original: ModelFile, result: onnx.GraphProto) -> None:
    for feed in request.given:
        conform(feed, result.input, (), "--inputs")
    if problem := refused_size(request, original.lazy.proto.graph, result):
        hint = "Make --test-dim and --test-shape agree with --dim and --input-shape."
        raise TracefoldError(problem, file=original.label, hint=hint)


def refused_size(request: Request, original: onnx.GraphProto, result: onnx.GraphProto) -> str | None:
    """Return a size that the user wants tried, and that an input of the result is fixed against."""
    theirs = {info.name: info.type for info in result.input}
    for info in original.input:
        if info.name not in theirs:
            continue
        fixed = read_type(theirs[info.name]).shape or ()
        for index, (axis, size) in enumerate(zip(read_type(info.type).shape or (), fixed, strict=False)):
            wanted = {
                *request.test_dims.get(str(axis), ()),
                *(s[index] for s in request.test_shapes.get(info.name, ())),
            }
            if isinstance(size, int) and (others := wanted - {size, -1}):
                taken = type_text(theirs[info.name])
                return f"the input {info.name!r} is {taken}, so it cannot be tried at the size {min(others)}"
    return None


def _check_library(path: Path) -> None:
    hint = "Give --custom-ops a shared library that registers ops with onnxruntime."
    if not path.is_file():
        raise TracefoldError("is not a file", file=path, hint=hint)
    try:
        sandbox.load_library(path)
    except sandbox.RunError as error:
        raise TracefoldError(f"cannot be loaded: {error}", file=path, hint=hint) from error


def _fitted(graph: onnx.GraphProto, arrays: Feed, source: object) -> Feed:
    """Return a file's arrays with the types of a graph's inputs. It may give only some inputs, but not none."""
    if not arrays or UNNAMED in arrays:
        return conform_to(graph, arrays, source)
    return conform(arrays, graph.input, (), source)


def _check_test_sizes(request: Request, graph: onnx.GraphProto, label: str) -> None:
    types = {info.name: info.type for info in required(graph)}
    axes = [size for kind in types.values() for size in read_type(kind).shape or () if isinstance(size, str)]
    for axis in request.test_dims:
        if axis not in axes:
            hint = suggest(axis, axes) if axes else "Its inputs have no named axes; use --test-shape."
            raise TracefoldError(f"--test-dim {axis!r} names no dynamic axis of an input", file=label, hint=hint)
    for name, shapes in request.test_shapes.items():
        if name not in types:
            raise TracefoldError(f"--test-shape {name!r} names no input", file=label, hint=suggest(name, types))
        for shape in shapes:
            if not _can_be(read_type(types[name]).shape, shape):
                cause = f"--test-shape {name!r}: the input is {type_text(types[name])}, and cannot be {list(shape)}"
                raise TracefoldError(cause, file=label, hint="Give one size for each axis; only dynamic ones can vary.")


def _can_be(declared: Sequence[int | str | None] | None, shape: Sequence[int]) -> bool:
    if declared is None:
        return True
    if len(declared) != len(shape):
        return False
    return all(size in (fixed, -1) for fixed, size in zip(declared, shape, strict=True) if isinstance(fixed, int))
