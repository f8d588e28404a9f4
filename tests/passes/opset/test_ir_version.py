"""The IR version, as --opset lowers it and as --ir-version sets it."""

import onnx
import pytest

import tracefold
from support import FUNCTION, entry, ops, parse

RELU = "(float[N,8] x) => (float[N,8] y) { y = Relu(x) }"


def annotated(key="namespace"):
    model = parse(RELU)
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0]):
        part.metadata_props.add(key=key, value="kept")
    return model


@pytest.mark.parametrize(("opset", "version"), [(7, 4), (11, 6), (15, 8), (18, 8), (20, 9), (21, 10), (23, 11)])
def test_it_follows_the_opset(opset, version):
    assert tracefold.optimize(parse(RELU), opset=opset).model.ir_version == version


@pytest.mark.parametrize("options", [{"opset": 15}, {"ir_version": 8}])
def test_fields_that_it_lacks_go(options):
    result = tracefold.optimize(annotated(), **options).model
    assert (result.ir_version, result.SerializeToString().count(b"kept"), len(result.metadata_props)) == (8, 1, 1)


@pytest.mark.parametrize(("key", "options"), [("namespace", {"keep_metadata": True}), ("layer_ann", {})])
def test_metadata_that_must_stay_keeps_it_up(key, options):
    result = tracefold.optimize(annotated(key), opset=15, **options).model
    assert (result.ir_version, len(result.graph.node[0].metadata_props)) == (10, 1)
    with pytest.raises(tracefold.TracefoldError, match=r"cannot have IR version 9: the .* needs 10"):
        tracefold.optimize(annotated(key), ir_version=9, **options)


def test_it_is_checked():
    result = tracefold.optimize(parse(RELU), ir_version=9, verify=True)
    assert "the same at IR version 9" in entry(result)["verification"]


def test_functions_are_inlined_for_a_version_without_them():
    function = FUNCTION.replace("18", "13") + "f (a) => (b) { t = Sin(a) b = Cos(t) }"
    model = parse(f"(float[2] x) => (float[2] y) {{ h = local.f(x) y = local.f(h) }} {function}", 13, 8, ["local"])
    result = tracefold.optimize(model, ir_version=7, fold=False, verify=True).model
    onnx.checker.check_model(result, full_check=True)
    assert (result.ir_version, len(result.functions), ops(result)["Sin"]) == (7, 0, 2)


@pytest.mark.parametrize(
    ("model", "version", "cause"),
    [
        (parse(RELU, 21), 9, "opset 21 of ai.onnx needs 10. Lower the opset too"),
        (parse("(int4[2] x) => (float[2] y) { y = my.Op(x) }", domains=["my"]), 9, "the type INT4 of 'x' needs 10"),
        (parse(RELU), 99, "ir.version"),
    ],
)
def test_what_needs_a_newer_one_is_named(model, version, cause):
    with pytest.raises(tracefold.TracefoldError, match=cause):
        tracefold.optimize(model, ir_version=version)


def test_a_training_step_gets_it_too():
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }", w=(3,))
    tracefold.optimize(model, "net.onnx", train=True, ir_version=8)
    assert onnx.load("net.step.onnx").ir_version == 8
