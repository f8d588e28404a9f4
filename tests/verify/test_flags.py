"""The flags that say how a model is verified."""

import os

import numpy as np
import pytest

import tracefold
from support import entry, floats, layer, save


def test_tolerances_can_be_set(cli, difference, pair):
    paths = pair("y = Identity(x)", "y = Mul(x, k)", k=1.001)
    difference(*paths)
    cli("verify", *paths, "--rtol", 0.002)
    cli("verify", *paths, "--atol", 0.01)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": floats(2, 3)}, "'X' is not an input of the model. Did you mean 'x'?"),
        ({}, "has no array for the input 'x' (float[N,3])"),
        ({"x": floats(2, 4)}, "has the shape [2, 4], and the model takes float[N,3]"),
        ({"x": np.full((2, 3), "a")}, "do not fit"),
        ({"x": np.array([None])}, "is not an .npz file of arrays"),
    ],
)
def test_bad_inputs_are_bad_input(cli, arrays, message):
    np.savez("in.npz", **arrays)
    assert message in cli("optimize", save(layer(), "m.onnx"), "--inputs", "in.npz", status=1).stderr


def test_given_inputs_are_converted_and_used(cli, pair):
    np.savez_compressed("in.npz", x=np.zeros((4, 3)))
    assert "on the given inputs" in cli("verify", *pair("y = Sin(x)", "y = Tan(x)"), "--inputs", "in.npz").stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--test-dim", "N=41"],
        ["--test-shape", "x=41,3"],
        ["--test-dim", "N=41", "--test-dim", "N=6"],
        ["--test-shape", "x=6,3", "--test-shape", "x=41,-1"],
    ],
)
def test_a_size_that_is_named_is_tried(difference, pair, flags):
    second = "n = Shape<end=1>(x) f = Cast<to=1>(n) d = Sub(f, k) s = Sign(d) a = Abs(s) y = Mul(x, a)"
    paths = pair("y = Identity(x)", second, k=41.0)
    assert "N=41" in difference(*paths, *flags)


@pytest.mark.parametrize(
    "options", [{"test_dim": {"N": 5000}}, {"test_dim": {"N": [7, 5000]}}, {"test_shape": {"x": [5000, 3]}}]
)
def test_named_sizes_add_to_the_others_and_leave_the_model_dynamic(options):
    result = tracefold.optimize(layer(), **options)
    assert "N 0 to 5000" in entry(result)["verification"]
    assert result.model.graph.input == layer().graph.input


@pytest.mark.parametrize("command", [["optimize", "m.onnx"], ["verify", "m.onnx", "m.onnx"]])
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--test-dim", "n=4"], 1, "--test-dim 'n' names no dynamic axis of an input. Did you mean 'N'?"),
        (["--test-shape", "X=4,3"], 1, "--test-shape 'X' names no input. Did you mean 'x'?"),
        (["--test-shape", "x=4"], 1, "the input is float[N,3], and cannot be [4]"),
        (["--test-shape", "x=4,5"], 1, "the input is float[N,3], and cannot be [4, 5]"),
        (["--test-dim", "N=many"], 2, "--test-dim"),
        (["--test-dim", "N=-2"], 2, "--test-dim"),
        (["--test-shape", "x"], 2, "--test-shape"),
        (["--custom-ops", "missing.so"], 1, "missing.so: is not a file"),
        (["--custom-ops", "m.onnx"], 1, "--custom-ops"),
    ],
)
def test_a_bad_value_is_refused(cli, command, flags, status, message):
    save(layer(), "m.onnx")
    assert message in cli(*command, *flags, status=status).stderr
    assert os.listdir() == ["m.onnx"]


def test_a_named_size_must_fit_those_that_are_fixed(cli):
    assert (
        "--test-shape"
        in cli("optimize", save(layer(), "m.onnx"), "--dim", "N=2", "--test-shape", "x=4,3", status=1).stderr
    )


def test_a_named_size_that_the_original_refuses_is_said(cli, pair):
    paths = pair("y = Reshape(x, s)", "y = Reshape(x, s)", s=[-1, 2])
    assert (
        "does not run with --test-dim N=7, so that was not checked" in cli("verify", *paths, "--test-dim", "N=7").stderr
    )


def test_a_named_size_that_is_too_large_does_not_cost_the_whole_check():
    model = entry(tracefold.optimize(layer(), test_dim={"N": 10**10}))
    assert model["verified"] == "passed"
    assert "--test-dim N=10000000000" in model["notes"][0]


def test_inputs_that_a_file_lacks_are_generated_to_fit(cli, difference, pair):
    interface = "(float[N,3] x, float[N,3] z) => (float[?,?] y)"
    np.savez("zeros.npz", x=np.zeros((19, 3)))
    np.savez("ones.npz", x=np.ones((19, 3)))
    paths = pair("y = Add(x, z)", "y = Sub(z, x)", interface)
    assert "on given and generated inputs" in cli("verify", *paths, "--inputs", "zeros.npz").stderr
    difference(*paths, "--inputs", "ones.npz")


@pytest.mark.parametrize("files", [("zeros.npz", "ones.npz"), ("ones.npz", "zeros.npz")])
def test_every_file_of_inputs_is_run(difference, pair, files):
    np.savez("zeros.npz", x=np.zeros((2, 3)))
    np.savez("ones.npz", x=np.ones((2, 3)))
    paths = pair("y = Sin(x)", "y = Tan(x)")
    assert "on the given inputs" in difference(*paths, "--inputs", files[0], "--inputs", files[1])


def test_the_library_takes_a_list_of_inputs():
    np.savez("in.npz", x=floats(2, 3))
    result = tracefold.optimize(layer(), inputs=["in.npz", {"x": floats(6, 3)}])
    assert entry(result)["verification"].startswith("on the given inputs (2 runs, N 2 to 6)")
