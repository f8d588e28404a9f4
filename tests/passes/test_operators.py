"""The onnx package's operator tests, as they are and with their inputs turned into initializers."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tracefold
from support import is_valid, ops
from tracefold.runtime import sandbox
from tracefold.runtime.tolerance import Tolerance, compare

QUICK_STRIDE = 12


@cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def outputs(model, feed):
    data = model.SerializeToString()
    with sandbox.session(data, len(data), threads=1) as session:
        return list(session.run(feed).values())


def runs(model, feed):
    try:
        outputs(model, feed)
    except sandbox.RunError:
        return False
    return True


def runnable(case):
    """Return the case's model, feed and results if onnxruntime runs it and gets what the case expects."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, 11)
    given, expected = ([as_array(value) for value in side] for side in case.data_sets[0])
    feed = dict(zip((info.name for info in model.graph.input), given, strict=True))
    try:
        results = outputs(model, feed)
    except sandbox.RunError:
        return None
    wrong = any(compare(a, b, Tolerance(1e-3, 1e-6)).problem for a, b in zip(expected, results, strict=True))
    return None if wrong else (model, feed, results)


def with_constants(model, feed):
    constant = onnx.ModelProto()
    constant.CopyFrom(model)
    constant.ir_version = max(constant.ir_version, 4)
    del constant.graph.input[:]
    for info in model.graph.input:
        if info.type.HasField("tensor_type"):
            constant.graph.initializer.append(onnx.numpy_helper.from_array(feed[info.name], info.name))
        else:
            constant.graph.input.append(info)
    return constant, {info.name: feed[info.name] for info in constant.graph.input}


def check(selection):
    """Return the faults, and for each case with constant inputs whether it folded away."""
    faults, gone = [], {}
    for case in selection:
        if (found := runnable(case)) is None:
            tracefold.optimize(case.model, verify=False)  # It must not crash all the same.
            continue
        model, feed, expected = found
        for kind, (variant, given) in {"as it is": (model, feed), "constant": with_constants(model, feed)}.items():
            if not runs(variant, given):
                continue
            try:
                new = tracefold.optimize(variant, verify=False).model
                assert is_valid(new) or not is_valid(variant), "is invalid"
                for want, got in zip(expected, outputs(new, given), strict=True):
                    is_half = getattr(want, "dtype", None) == np.float16  # Its last bit may change.
                    assert not (fault := compare(want, got, Tolerance(2**-10 if is_half else 1e-4)).problem), fault
            except Exception as error:
                faults.append(f"{case.name} ({kind}): {error!r}")
            else:
                gone[case.name] = not ops(new)
    return faults, gone


@pytest.mark.parametrize("stride", [QUICK_STRIDE, pytest.param(1, marks=pytest.mark.slow)])
def test_operator_cases_stay_right_and_mostly_fold_away(stride):
    faults, gone = check(cases()[::stride])
    print(f"{len(gone)} cases run, {sum(gone.values())} fold away")
    assert faults == []
    assert len(gone) > 800 // stride
    assert sum(gone.values()) >= 0.85 * len(gone), [name for name, folded in gone.items() if not folded]
