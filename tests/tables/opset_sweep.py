"""Converts the onnx package's operator tests to other opsets, and judges the results by the standard."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import tracefold
from support import nodes_of, ops, run

TARGETS = (11, 13, 17, 21, 23)
# What onnx.reference gets wrong. If it fails a result that has one of these ops, onnxruntime is the judge.
WRONG_IN_REFERENCE = {
    "BatchNormalization": "before opset 14 it mixes the batch's statistics in",
    "DequantizeLinear": "it has no version before opset 19",
    "RoiAlign": "it shifts boxes by half a pixel before opset 16 too",
    "Scan": "it scans only forwards, along the first axis",
    "Unsqueeze": "it takes only sorted axes before opset 13",
}
# It cannot judge these at any opset, so they must stay as they are: the first is random, the second needs Pillow,
# and it adds an axis to the optional that the third gives.
NOT_IN_REFERENCE = ("test_bernoulli", "test_image_decoder", "test_if_opt")


class Outcome(NamedTuple):
    case: str
    op: str
    target: int
    is_baked: bool
    is_down: bool
    status: str  # "reference" or "onnxruntime" for the judge that passed it, "checker", "refused", "no types", "wrong"
    detail: str = ""


@cache
def cases():
    """Return the tests of the default domain, without those that only repeat another with its function expanded."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = sorted(collect_testcases(None), key=lambda case: case.name)
    return [each for each in found if "_expanded" not in each.name and not any(n.domain for n in each.model.graph.node)]


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def forms(case):
    """Yield a test's model and feed as they are, and with all inputs but the first as constants."""
    feed = {
        info.name: as_array(value) for info, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    }
    yield False, case.model, feed
    baked = onnx.ModelProto()
    baked.CopyFrom(case.model)
    baked.ir_version = max(baked.ir_version, 4)
    for info in case.model.graph.input[1:]:
        if info.type.HasField("tensor_type"):
            baked.graph.initializer.append(onnx.numpy_helper.from_array(feed[info.name], info.name))
            baked.graph.input.remove(info)
    if len(baked.graph.input) < len(feed):
        yield True, baked, {info.name: feed[info.name] for info in baked.graph.input}


def assert_close(want, got, case):
    if isinstance(want, list):
        for a, b in zip(want, got, strict=True):
            assert_close(as_array(a), b, case)
    elif want is None:
        assert got is None
    else:
        got = np.asarray(got)
        assert want.shape == got.shape, f"shape {got.shape}, and not {want.shape}"
        if want.dtype.kind in "OUS":
            assert want.tolist() == got.tolist()
            return
        assert want.dtype == got.dtype, f"type {got.dtype}, and not {want.dtype}"
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:  # A node that is spelled out rounds after each step.
            rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(want.dtype.name, 0)
            want, got = want.astype(np.float64), got.astype(np.float64)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, case.rtol, case.atol + max(rounding, 1e-6) * scale)


def in_reference(model, feed):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def fault_of(judge, model, feed, case):
    try:
        assert_close(list(case.data_sets[0][1]), judge(model, feed), case)
    except Exception as error:
        return " ".join(repr(error).split())[:300]
    return ""


@cache
def types_of(opset):
    """Return the types that some op of an opset takes or gives."""
    names = {schema.name for schema in onnx.defs.get_all_schemas() if onnx.defs.has(schema.name, opset)}
    constraints = [each for name in names for each in onnx.defs.get_schema(name, opset).type_constraints]
    return {name for each in constraints for name in each.allowed_type_strs}


def has_types_for(model, opset):
    """Return whether an opset has the types of a model's inputs and outputs."""
    for info in (*model.graph.input, *model.graph.output):
        if info.type.HasField("optional_type") and opset < 15:
            return False
        name = onnx.TensorProto.DataType.Name(info.type.tensor_type.elem_type or 1).lower()
        if f"tensor({name})" not in types_of(opset):
            return False
    return True


def checker_fault(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return ""


def judge(case, model, feed, target):
    """Return the status of one conversion, and what went wrong."""
    try:
        result = tracefold.optimize(model, opset=target, verify=False).model
    except tracefold.TracefoldError as error:
        if not any(f"the {node.op_type} node" in error.cause for node in nodes_of(model.graph)):
            return "wrong", f"refused without the op's name: {error}"
        return "refused" if has_types_for(model, target) else "no types", error.cause
    assert result.opset_import[0].version == target
    # onnx's checker cannot read the constant int32 axes of a valid Pad, in the original either.
    if (fault := checker_fault(result)) and not ("ParseData type mismatch" in fault and checker_fault(model)):
        return "wrong", fault
    if not (fault := fault_of(in_reference, result, feed, case)):
        return "reference", ""
    if case.name.startswith(NOT_IN_REFERENCE) and ops(result) == ops(model):
        return "checker", ""
    if WRONG_IN_REFERENCE.keys() & ops(result) and not (fault := fault_of(run, result, feed, case)):
        return "onnxruntime", ""
    return "wrong", fault


def sweep(selection, targets=TARGETS):
    """Yield the outcome of each test, in each form, at each opset but its own."""
    for case in selection:
        op, source = case.model.graph.node[-1].op_type, case.model.opset_import[0].version
        for is_baked, model, feed in forms(case):
            for target in targets:
                if target != source:
                    yield Outcome(case.name, op, target, is_baked, target < source, *judge(case, model, feed, target))
