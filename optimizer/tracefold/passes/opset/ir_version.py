"""The pass that sets a model's IR version, and its check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx

from tracefold.errors import TracefoldError
from tracefold.events import Changed
from tracefold.ir.functions import inline_all
from tracefold.ir.model import Model, all_graphs, all_nodes, all_values
from tracefold.options import check_range
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.annotations import PLACEMENT_KEY, drop_metadata_props, metadata_keys
from tracefold.storage.encode import encode
from tracefold.verify.comparison import Comparison
from tracefold.verify.rewritten import RewriteCheck
from tracefold.verify.verdict import FAILED, PASSED, Verdict
from tracefold.weights.datatypes import DataType

OLDEST = 4  # Before it, every weight had to be an input.
_WITH_METADATA = 10  # on nodes, values and graphs
# A part of a type's name -> the IR version that brought the type. The first that matches counts.
_TYPES_SINCE = {"FLOAT6": 14, "INT2": 13, "E8M0": 12, "FLOAT4": 11, "INT4": 10, "FLOAT8": 9}


def ir_version_for(opsets: Mapping[str, int]) -> int:
    """Return the IR version of the first release of ONNX that had these opsets."""
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), OLDEST)


def lower_ir_version(program: Program, keeps_metadata: bool) -> Iterator[Changed]:
    """Give a model the oldest IR version that can hold it."""
    version = max(_needs(program, keeps_metadata))[0]
    if version < program.model.header.ir_version:
        yield _write_as(program.model, version)


def set_ir_version(program: Program, version: int, keeps_metadata: bool) -> Iterator[Changed]:
    """Give a model an IR version, or raise an error that says what needs a newer one."""
    model = program.model
    check_range("ir_version", version, OLDEST, onnx.IR_VERSION)
    if any(needed > version for needed, _ in _needs_of_functions(model)):
        inline_all(model)
        program.analyses.pop(ShapeAnalysis, None)
    needed, cause = max(_needs(program, keeps_metadata))
    if needed > version:
        hint = "Lower the opset too, with --opset." if cause.startswith("opset") else f"Pass --ir-version {needed}."
        raise TracefoldError(f"cannot have IR version {version}: {cause} needs {needed}", file=model.label, hint=hint)
    yield _write_as(model, version)


def _write_as(model: Model, version: int) -> Changed:
    if version < _WITH_METADATA:
        drop_metadata_props(model)
        bodies = model.roots()[1:]  # Functions had no declarations either.
        model.declared = {value: info for value, info in model.declared.items() if value.graph not in bodies}
    model.header.ir_version = version
    return Changed("IR version", version)


def _needs(program: Program, keeps_metadata: bool) -> Iterator[tuple[int, str]]:
    """Yield the IR versions that parts of a model need, each with that part."""
    model, shapes = program.model, program.shapes()
    yield OLDEST, "it"
    for domain, version in model.opsets.items():
        yield ir_version_for({domain: version}), f"opset {version} of {domain or 'ai.onnx'}"
    yield from _needs_of_functions(model)
    for root in model.roots():
        for value in all_values(root):
            dtypes = [shapes[value].dtype]
            if value in model.declared:
                dtypes += _element_types(model.declared[value].type)
                if (kind := model.declared[value].type.WhichOneof("value")) in ("optional_type", "sparse_tensor_type"):
                    yield 8, f"the {kind.replace('_', ' ')} of {value.name!r}"
            for dtype in dtypes:
                since = next((since for part, since in _TYPES_SINCE.items() if part in dtype.name), OLDEST)
                yield since, f"the type {dtype} of {value.name!r}"
        if any(node.proto is not None and node.proto.device_configurations for node in all_nodes(root)):
            yield 11, "its configuration of devices"
        headers = [model.graph_headers[graph] for graph in all_graphs(root) if graph in model.graph_headers]
        if any(header.quantization_annotation for header in headers):
            yield 5, "its quantization annotation"
    if model.sparse:
        yield 6, "a sparse weight"
    if model.header.training_info:
        yield 7, "its training information"
    if model.header.configuration:
        yield 11, "its configuration of devices"
    keys = metadata_keys(encode(model).proto)
    if PLACEMENT_KEY in keys:
        yield _WITH_METADATA, "the placement of its nodes on devices"
    elif keys and keeps_metadata:
        yield _WITH_METADATA, "the metadata that --keep-metadata keeps"


def _needs_of_functions(model: Model) -> Iterator[tuple[int, str]]:
    for function in model.functions.values():
        yield 10 if function.overload else 9 if function.attributes else 8, f"the function {function.name!r}"


def _element_types(proto: onnx.TypeProto) -> list[DataType]:
    for kind in ("sequence_type", "optional_type"):
        if proto.HasField(kind):
            return _element_types(getattr(proto, kind).elem_type)
    return [DataType.of(proto.tensor_type.elem_type)]


def check_ir_version(comparison: Comparison, version: int) -> Verdict | None:
    """Check that a model has the IR version and no newer metadata, and that it loads and computes the same."""
    before, after = comparison.before, comparison.after
    if after.lazy.proto.ir_version != version:
        return Verdict(FAILED, f"the model is not at IR version {version}")
    if version < _WITH_METADATA and metadata_keys(after.lazy.proto):
        return Verdict(FAILED, f"the model has metadata that IR version {version} lacks")
    request = replace(comparison.request_for(before), trusts_names=False)
    verdict = RewriteCheck(before, after, request, comparison.feeds, fixes_sizes=False).verdict()
    if verdict.status == PASSED:
        return Verdict(PASSED, f"it is the same at IR version {version}")
    return replace(verdict, detail=f"at IR version {version}, {verdict.detail}")
