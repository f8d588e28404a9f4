import os

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, entry, floats, parse, run, save
from tracefold.passes.batching.builder import BatchBuilder
from tracefold.passes.batching.place import Place
from tracefold.passes.batching.rules import RULES


def classifier(batch=2):
    text = f"(float[{batch},3,4] x) => (float[{batch},5] y) {{ f = Reshape(x, k) y = MatMul(f, w) }}"
    return parse(text, k=[batch, 12], w=(12, 5))


def test_the_command_frees_declares_and_verifies(cli, report):
    result = cli("optimize", save(classifier(), "m.onnx"), "--dynamic-batch", "--verify", "-o", "out.onnx")
    [written] = report("out.report.json")["models"]
    assert written["dynamic_axes"] == {"x": {"0": "batch"}}
    assert "agree with the original's slices" in " ".join(result.stderr.split())
    assert onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    x = {"x": floats(7, 3, 4)}
    assert_same(run(classifier(7), x), run("out.onnx", x), 1e-6)


def test_a_refusal_names_the_node_and_writes_nothing(cli):
    model = parse("(float[2,3] x) => (float[2,3] y) { [across] y = Softmax<axis=0>(x) }")
    result = cli("optimize", save(model, "m.onnx"), "--dynamic-batch", status=1)
    assert "the Softmax node 'across' mixes the examples" in " ".join(result.stderr.split())
    assert os.listdir() == ["m.onnx"]


def test_the_slices_catch_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", lambda op, b: Place(0))
    for batch in (1, 2):
        model = parse(f"(float[{batch},3] x) => (float[{batch},3] y) {{ y = Softmax<axis=0>(x) }}")
        with pytest.raises(tracefold.CheckError, match="with a dynamic batch, output 'y'"):
            tracefold.optimize(model, dynamic_batch=True, inputs={"x": floats(batch, 3)})


def test_another_axis_and_a_shared_input():
    text = "(float[5,2,3] x, float[3] gain) => (float[2,3] y) { m = ReduceSum<keepdims=0>(x, a) y = Mul(m, gain) }"
    result = tracefold.optimize(parse(text, a=[0]), dynamic_batch=True, batch_axis={"x": 1}, verify=True)
    assert entry(result)["dynamic_axes"] == {"x": {"1": "batch"}}
    assert "all examples share 'gain'" in entry(result)["notes"][0]
    x, gain = floats(5, 4, 3), floats(3)
    np.testing.assert_allclose(run(result.model, {"x": x, "gain": gain})[0], x.sum(0) * gain, 1e-5)


@pytest.mark.parametrize("traced", [1, 2, 4])
@pytest.mark.parametrize("name", ["batch", "N", ""])
def test_a_batch_that_is_dynamic_in_name_only_is_freed(traced, name):
    model = classifier(traced)
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_param = name
    result = tracefold.optimize(model, dynamic_batch=True, verify=True)
    assert "agree with the original's slices" in entry(result)["verification"]
    assert result.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    x = {"x": floats(3, 3, 4)}
    assert_same(run(classifier(3), x), run(result.model, x), 1e-6)


def test_a_traced_batch_is_found_beside_a_dynamic_length():
    text = "(float[N,T,4] x) => (float[N,T,4] y) { r = Reshape(x, k) s = Softmax(r) y = Add(x, s) }"
    result = tracefold.optimize(parse(text, k=[1, -1, 4]), dynamic_batch=True, verify=True)
    x = {"x": floats(3, 5, 4)}
    assert_same(run(parse(text, k=[3, -1, 4]), x), run(result.model, x), 1e-6)


def test_a_batch_that_is_dynamic_already_stays():
    model = parse("(float[N,3] x) => (float[N,3] y) { y = Softmax<axis=0>(x) }")
    result = tracefold.optimize(model, dynamic_batch=True)
    assert "changed nothing" in entry(result)["notes"][0]
    assert result.model.graph.input == model.graph.input


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_result_that_is_still_tied_to_its_batch_fails(monkeypatch, batch, is_given):
    def reshape(b, value, shape):
        return b.Reshape(value, [size if isinstance(size, int) else batch for size in shape])

    monkeypatch.setattr(BatchBuilder, "reshape", reshape)
    options = {"inputs": {"x": floats(batch, 3, 4)}} if is_given else {}
    with pytest.raises(tracefold.CheckError, match="with a dynamic batch, the result does not run"):
        tracefold.optimize(classifier(batch), dynamic_batch=True, **options)


@pytest.mark.parametrize(("axes", "message"), [({"z": 0}, "names no input"), ({"x": 3}, "has 3 declared axes")])
def test_a_wrong_batch_axis(axes, message):
    with pytest.raises(tracefold.TracefoldError, match=message):
        tracefold.optimize(classifier(), dynamic_batch=True, batch_axis=axes)
