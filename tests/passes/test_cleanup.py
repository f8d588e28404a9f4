import os

import numpy as np
import onnx
import pytest

import tracefold
from support import FUNCTION, assert_same, counts, floats, layer, ops, parse, run, save, weights

X = floats(2, 3)


def names(infos):
    return [info.name for info in infos]


def chain():
    text = """(float[N,3] x, float[N,3] other) => (float[N,3] y, float[N,3] z) {
        [first] hidden = Tanh(x) scaled = Mul(hidden, w) y = Add(scaled, other) z = Sub(scaled, x) }"""
    return parse(text, w=(3,))


def optimize(model, **options):
    return tracefold.optimize(model, verify=True, **options)


def test_an_inner_value_is_kept():
    result = optimize(chain(), keep_output="hidden", inputs={"x": X, "other": X}).model
    onnx.checker.check_model(result, full_check=True)
    assert (names(result.graph.input), ops(result), weights(result)) == (["x"], counts("Tanh"), {})
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "N"


def test_an_inner_value_becomes_an_input():
    result = optimize(chain(), cut_input="hidden", keep_output="y").model
    assert (names(result.graph.input), ops(result)) == (["other", "hidden"], counts("Mul Add"))
    assert names(optimize(chain(), cut_input=["hidden", "x"]).model.graph.input) == ["x", "other", "hidden"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep-output", "hiden"], "Did you mean 'hidden'"),
        (["--keep-output", "first"], "That is a node, and its output is 'hidden'"),
        (["--cut-input", "hidden"], "the output 'z' also needs 'x'"),
        (["--cut-input", "scaled", "--keep-output", "hidden"], "no output that is kept depends on it"),
        (["--bake", "othr=1"], "Did you mean 'other'"),
        (["--bake", "w=[1,2]"], "'w' has the shape [2]"),
        (["--bake", "w=a,b,c"], "'w' has the shape []"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, flags, message):
    result = cli("optimize", save(chain(), "m.onnx"), *flags, status=1)
    assert message in " ".join(result.stderr.split())
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(("typed", "left"), [("sr=16000", "Sin"), ("sr = 8_000", "Cos"), ("sr=[16000]", "Sin")])
def test_a_baked_input_folds_its_branch_away(cli, typed, left):
    text = """(float[3] x, int64 sr) => (float[3] y) { wide = Equal(sr, rate) y = If(wide) <
        then_branch = a () => (float[3] p) { p = Sin(x) }, else_branch = b () => (float[3] q) { q = Cos(x) }> }"""
    cli("optimize", save(parse(text, rate=16000), "m.onnx"), "--bake", typed, "--verify", "-o", "out.onnx")
    assert (names(onnx.load("out.onnx").graph.input), ops(onnx.load("out.onnx"))) == (["x"], counts(left))


@pytest.mark.parametrize("output", ["back.onnx", "promoted.onnx"])
def test_baking_feeds_undoes_promotion(cli, report, output):
    tracefold.optimize(layer(w=2), "promoted.onnx", promote_input="w")
    cli("optimize", "promoted.onnx", "--bake", "promoted.feeds.npz", "--verify", "-o", output)
    assert_same(run(layer(w=2), {"x": X}), run(output, {"x": X}))
    assert report(output.replace(".onnx", ".report.json"))["models"][0]["feeds"] is None


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("outputs", ["float[N] y, float[M] kept", "float[N] p, float[M] y"])
def test_a_baked_branch_keeps_the_names_of_the_outputs(outputs, verify):
    first, second = (each.split()[1] for each in outputs.split(","))
    text = f"""(float[N] x, bool c) => (float[N] y, float[M] kept) {{ y, kept = If(c) <
        then_branch = t () => ({outputs}) {{ {second} = Constant<value = float[2] {{1, 2}}>() {first} = Relu(x) }},
        else_branch = e () => (float[N] a, float[M] b) {{ a = Neg(x) b = Tanh(x) }}> }}"""
    result = tracefold.optimize(parse(text), bake={"c": True}, verify=verify).model
    assert (names(result.graph.output), ops(result)) == (["y", "kept"], counts("Relu Identity"))
    assert_same([np.float32([0, 3]), np.float32([1, 2])], run(result, {"x": np.float32([-3, 3])}))


def test_a_constant_is_baked_in_every_branch_that_has_it():
    text = """(float[1] x, bool c) => (float[1] y) { y = If(c) <
        then_branch = t () => (float[1] a) { k = Constant<value = float {2}>() a = Mul(x, k) },
        else_branch = e () => (float[1] b) { k = Constant<value = float {2}>() b = Div(k, x) }> }"""
    result = optimize(parse(text), bake={"k": 10}).model
    assert [run(result, {"x": np.float32([1]), "c": np.array(c)})[0].item() for c in (True, False)] == [10, 10]


@pytest.mark.parametrize(
    ("typed", "texts"),
    [
        *((text, [text]) for text in ("1.10", "+49", "007", "1_0", "true", "inf", "None", "1,2", "[CLS]", " a", "'a'")),
        ("[1.10, 'true', -0]", ["1.10", "true", "-0"]),
    ],
)
def test_text_is_baked_as_it_was_typed(cli, typed, texts):
    path = save(parse("(string[N] s) => (string[N] t) { t = Identity(s) }"), "m.onnx")
    cli("optimize", path, "--bake", f"s={typed}", "-o", "out.onnx")
    assert run("out.onnx")[0].tolist() == texts


@pytest.mark.parametrize(("flag", "side"), [("keep_output", "output"), ("cut_input", "input")])
@pytest.mark.parametrize(
    "nodes",
    [
        """r = If(c) <then_branch = t () => (float[] a) { a = local.f(x) },
            else_branch = e () => (float[] b) { b = Relu(x) }>""",
        """r = Loop(n, , x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w) {
            on = Identity(go) w = Sin(v) }>""",
    ],
)
def test_a_cut_where_inference_knows_no_rank_gives_a_valid_model(nodes, flag, side):
    text = f"(float[N,8] x, bool c) => (float[N,8] y) {{ {nodes} y = Neg(r) }} {FUNCTION} f (a) => (b) {{ b = Abs(a) }}"
    result = optimize(parse(text, domains=["local"], n=2), **{flag: "r"}).model
    onnx.checker.check_model(result, full_check=True)
    [info] = getattr(result.graph, side)
    assert (info.name, len(info.type.tensor_type.shape.dim)) == ("r", 2)


def test_a_training_state_is_written_back():
    result = tracefold.optimize(chain(), "net.onnx", train=True, optimizer="adam")
    np.savez("state.npz", **result.state | {"w": np.float32([1, 2, 3])})
    assert weights(optimize("net.onnx", bake="state.npz").model)["w"].tolist() == [1, 2, 3]


def test_weights_listed_as_inputs(cli):
    model = parse("(float[2,3] x, float[3,3] w) => (float[2,3] y) { e = Exp(w) y = MatMul(x, e) }", w=(3, 3))
    assert "--bake-defaults" in cli("optimize", save(model, "m.onnx")).stderr
    result = optimize(model, bake_defaults=True)
    assert (names(result.model.graph.input), ops(result.model)) == (["x"], counts("MatMul"))
    assert result.report["suggestions"] == []


def test_metadata_goes_but_for_the_models_own():
    model = chain()
    model.graph.node[0].metadata_props.add(key="stack", value="File net.py\n" * 200)
    model.graph.input[0].doc_string = "File net.py"
    model.metadata_props.add(key="license", value="MIT")
    model.producer_version = "2.1"
    assert "--strip-metadata would save 2,4" in optimize(model).report["suggestions"][0]
    result = optimize(model, strip_metadata=True).model
    assert b"net.py" not in result.SerializeToString()
    assert (result.metadata_props, result.producer_version) == (model.metadata_props, "2.1")


def test_shapes_are_written():
    result = optimize(chain(), write_shapes=True).model
    onnx.checker.check_model(result, full_check=True)
    shapes = {info.name: onnx.helper.printable_type(info.type) for info in result.graph.value_info}
    assert shapes == {"hidden": "FLOAT, Nx3", "scaled": "FLOAT, Nx3"}


def test_external_data_both_ways():
    model = parse("(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=(64, 64))
    optimize(model, output="out/apart.onnx", external_data=True)
    optimize("out/apart.onnx", output="back/whole.onnx", external_data=False)
    assert ("apart.onnx.data" in os.listdir("out"), len(os.listdir("back"))) == (True, 2)


def test_no_log_keeps_the_summary(cli):
    result = cli("optimize", save(chain(), "m.onnx"), "--no-log")
    assert (result.stdout, "Verified" in result.stderr) == ("", True)


def test_the_summary_format(cli):
    lines = [
        " ".join(line.split())
        for line in cli("inspect", save(chain(), "m.onnx"), "--format", "summary").stdout.splitlines()
    ]
    assert {"opsets: ai.onnx 18 (IR version 10)", "other float[N,3]", "ops (4):", "Tanh 1", "w 12 [3]"} <= set(lines)


def test_the_jobs_combine_with_promotion(cli, report):
    paths = [
        save(
            parse("(float[2,3] x) => (float[2,3] y) { h = Mul(x, w) y = Tanh(h) }", 13, w=floats(3, seed=seed)),
            f"{seed}.onnx",
        )
        for seed in (1, 2)
    ]
    flags = ["--keep-output", "h", "--opset", 20, "--float16", "--dynamic-batch", "--write-shapes", "--strip-metadata"]
    cli("optimize", *paths, "--promote", *flags, "--verify", "-o", "out")
    first, second = report("out/report.json")["models"]
    feed = {"x": floats(5, 3)} | tracefold.load_feeds(f"out/{second['feeds']}")
    assert_same(feed["x"] * floats(3, seed=2), run(f"out/{first['output']}", feed)[0], 2e-3)
