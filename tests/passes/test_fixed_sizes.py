"""Fixing sizes that a model cannot take is an error, and what is declared afterwards is true."""

import os

import numpy as np
import onnx
import pytest

import tracefold
from support import entry, parse, save

CHOICE = """n = Size(x) big = Greater(n, one) y = If(big) <then_branch = t () => (float[?] r) { r = Add(x, four) },
    else_branch = e () => (float[?] s) { s = Neg(x) }>"""
CONSTANTS = {"one": 1, "five": 5, "four": (4,), "pairs": [-1, 2], "w": (4, 2), "kernel": (1, 1, 4), "first": [0]}
CONSTANTS |= {"scales": [1.0, 1, 2], "zero": 0}


def model_of(shape, nodes):
    return parse(f"(float[{shape}] x) => (float[?] y) {{ {nodes} }}", **CONSTANTS)


def declared(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("shape", "nodes", "good", "bad", "op"),
    [
        ("n", "y = Add(x, four)", 4, 3, "Add"),
        ("n", "y = Reshape(x, pairs)", 6, 7, "Reshape"),
        ("2,n", "y = MatMul(x, w)", 4, 3, "MatMul"),
        ("2,n", "y = Gemm(x, w)", 4, 3, "Gemm"),
        ("n,1", "y = Concat<axis=1>(x, w)", 4, 3, "Concat"),
        ("n,2", "y = Squeeze(x, first)", 1, 2, "Squeeze"),
        ("n", "y = Gather(x, five)", 6, 5, "Gather"),
        ("1,1,n", "y = Conv(x, kernel)", 4, 3, "Conv"),
        ("1,n,4", "y = Conv(x, kernel)", 1, 2, "Conv"),
        ("n", 'y = Einsum<equation="i,i->i">(x, four)', 1, 2, "Einsum"),
        ("1,1,n", "d = MaxPool<kernel_shape=[2], strides=[2]>(x) u = Resize(d, , scales) y = Add(x, u)", 8, 7, "Add"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"verify": False, "fold": False}])
def test_inference_refuses_sizes_that_cannot_work(shape, nodes, good, bad, op, options):
    model = model_of(shape, nodes)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert entry(tracefold.optimize(model, dim={"n": good}, **options))["verified"] in ("passed", "skipped")
    with pytest.raises(tracefold.TracefoldError, match=f"--dim n={bad}: at the {op} node that gives 'y'"):
        tracefold.optimize(model, "out.onnx", dim={"n": bad}, **options)
    assert os.listdir() == []


def test_the_command_names_the_flag_and_the_node(cli):
    save(model_of("n", "[shift] y = Add(x, four)"), "m.onnx")
    message = cli("optimize", "m.onnx", "--input-shape", "x=3", "--no-verify", status=1).stderr
    assert "--input-shape x=3: at the Add node 'shift', the sizes 3 and 4 do not broadcast" in message
    assert os.listdir() == ["m.onnx"]


def test_a_branch_counts_only_if_it_is_taken():
    assert entry(tracefold.optimize(model_of("n", CHOICE), dim={"n": 1}))["verified"] == "passed"
    with pytest.raises(tracefold.TracefoldError, match="--dim: at the Add node"):
        tracefold.optimize(model_of("n", CHOICE), dim={"n": 3}, verify=False)


def test_sizes_that_only_a_run_shows_to_be_wrong_fail_verification(cli):
    save(parse("(float[n] x) => (float[2] y) { y, i = TopK(x, k) }", k=[2]), "m.onnx")
    message = cli("optimize", "m.onnx", "--dim", "n=1", status=3).stderr
    assert "the original runs at other sizes, but not with 'x' as float[1]" in message
    assert not os.path.exists("m.opt.onnx")
    cli("optimize", "m.onnx", "--dim", "n=2", "--verify")


def test_fixed_sizes_are_not_blamed_for_inputs_that_cannot_be_guessed():
    model = parse("(float[n] x, int64[1] i) => (float[1] y) { j = Sub(i, far) y = Gather(x, j) }", far=1000)
    assert entry(tracefold.optimize(model, dim={"n": 3}))["verified"] == "not verified"


def test_fixed_sizes_are_not_blamed_for_given_inputs_that_fail():
    model = parse("(float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    given = {"x": np.zeros(3, "f"), "i": np.array([7])}
    assert entry(tracefold.optimize(model, dim={"n": 3}, inputs=given))["verified"] == "not verified"


def test_an_axis_that_only_bears_an_inputs_name_is_not_fixed_with_it():
    graph = """(float[n] x) => (float[n] same, float[n] twice, float[n] y) <float[n] kept> { same = Neg(x)
        twice = Concat<axis=0>(x, x) positive = Greater(x, zero) kept = Compress(x, positive) y = Neg(kept) }"""
    graph = tracefold.optimize(parse(graph, zero=0.0), dim={"n": 4}, fold=False).model.graph
    assert list(map(declared, [*graph.output, *graph.value_info])) == [[4], [8], ["n"], ["n"]]


def test_the_output_of_an_unknown_op_is_fixed_by_its_name():
    model = parse("(float[n] x) => (float[n] y) { y = vendor.Op(x) }", domains=["vendor"])
    new = tracefold.optimize(model, dim={"n": 4}, verify=False).model
    onnx.checker.check_model(new)
    assert declared(new.graph.output[0]) == [4]
