import os

import numpy as np
import pytest

import tracefold
from support import SAMPLES, assert_same, entry, floats, layer, parse, run, save, use_rules
from tracefold.rewrite.rule import RuleSet, rule
from tracefold.rules import STANDARD_RULES
from tracefold.verify.comparison import Tolerance, difference


def pair(first, second, interface="(float[N,3] x) => (float[?,?] y)", **constants):
    return [
        save(parse(f"{interface} {{ {nodes} }}", **constants), name)
        for nodes, name in ((first, "a.onnx"), (second, "b.onnx"))
    ]


def wrong(op, b):
    return op[0]


def test_a_wrong_rule_writes_no_model_and_exits_3(cli, report, monkeypatch):
    use_rules(monkeypatch, RuleSet([rule("LeakyRelu")(wrong)]))
    result = cli("optimize", save(layer(), "m.onnx"), "--history", "h.db", status=3)
    assert "verification failed: output 'y' has an error of" in result.stderr
    assert sorted(os.listdir()) == ["m.onnx", "m.opt.report.json"]
    [model] = report("m.opt.report.json")["models"]
    assert (model["verified"], model["output"]) == ("failed", None)


@pytest.mark.parametrize(
    ("graph", "arguments", "why"),
    [
        ("(float[2] x) => (float[2] y) { y = vendor.Op(x) }", {"domains": ["vendor"]}, "vendor:Op"),
        ("(float[2] x) => (float[2] y) { y = Neg(x) }", {"opset": 99}, "pset 99"),
        ("(float[N] x) => (float[?,?] y) { y = Reshape(x, s) }", {"s": [-1, 997]}, "pass --inputs"),
        ("(float[99999,99999] x) => (float[?,?] y) { y = Neg(x) }", {}, "past 1,024 MiB"),
    ],
)
def test_what_cannot_run_is_not_verified(cli, report, graph, arguments, why):
    path = save(parse(graph, **arguments), "m.onnx")
    assert why in cli("optimize", path, "--verify", status=3).stderr
    assert not os.path.exists("m.opt.onnx")
    for flags in ([], ["-q"]):
        assert "not verified" in cli("optimize", path, *flags).stderr
    [model] = report("m.opt.report.json")["models"]
    assert (model["verified"], why in model["verification"]) == ("not verified", True)
    assert "not verified" in cli("verify", path, "m.opt.onnx", status=3).stderr


def test_a_frozen_axis_shows_at_the_second_size(cli):
    assert (
        "does not run" in cli("verify", *pair("y = Neg(x)", "r = Reshape(x, s) y = Neg(r)", s=[2, 3]), status=3).stderr
    )


def test_images_get_sizes_that_they_can_take():
    graph = "(float[N,1,H,W] x) => (float[?,?,?,?] y) { y = Conv(x, w) }"
    assert (
        entry(tracefold.optimize(parse(graph, w=(1, 1, 20, 20))))["verification"] == "on generated inputs at two sizes"
    )


@pytest.mark.parametrize("shape", ["N,T", "N,1,T"])
def test_waveforms_get_lengths_that_they_can_take(shape):
    graph = f"(float[{shape}] x) => (float[?,?,?] y) {{ r = Reshape(x, s) y = Conv<strides=[320]>(r, w) }}"
    result = tracefold.optimize(parse(graph, s=[0, 1, -1], w=(2, 1, 400)))
    assert entry(result)["verification"] == "on generated inputs at two sizes"


def chaotic(path, last=1.0):
    """A model that turns the last bit of a fusable layer into its whole output."""
    graph = """(float[N,8,9] x) => (float[N,8,9] y) { n = Neg(w) c = Conv(x, n) m = Mul(c, scale)
        a = Mul(m, gain) s = Sin(a) y = Add(s, last) }"""
    return save(parse(graph, w=(8, 8, 1), scale=(8, 1), gain=1e7, last=last), path)


@pytest.mark.parametrize("flags", [[], ["--verify"], ["--train", "--trainable", "last"], ["--history", "h.db"]])
def test_a_model_that_amplifies_rounding_is_folded_exactly(cli, report, flags):
    result = cli("optimize", chaotic("m.onnx"), "-o", "new/m.onnx", "-q", *flags)
    assert "verification failed with fuse_channelwise, so rules that change rounding were skipped" in result.stderr
    [model] = report("new/m.report.json")["models"]
    assert (model["verified"], model["rules"]) == ("passed", {"constant_folding": 1})
    assert_same(*(run(path, {"x": floats(5, 8, 9)}) for path in ("m.onnx", "new/m.onnx")))
    assert [name for name in os.listdir("new") if name.startswith(".")] == []


def test_only_the_sensitive_structure_gives_up_its_fusions(cli, report):
    plain = save(
        parse("(float[N,3] x) => (float[N,3] y) { m = MatMul(x, w) y = Add(m, b) }", w=(3, 3), b=(3,)), "p.onnx"
    )
    cli("optimize", chaotic("a.onnx"), plain, chaotic("b.onnx", 2.0), "--promote", "-o", "out")
    a, other, b = report("out/report.json")["models"]
    assert (a["program"], len(a["notes"]), b["verified"]) == (b["program"], 1, "passed")
    assert (other["rules"], other["notes"]) == ({"gemm_bias": 1}, [])


@pytest.mark.parametrize("flag", ["--rtol", "--atol"])
def test_a_tolerance_that_the_user_set_is_final(cli, flag):
    assert "pass --skip-rule fuse_channelwise." in cli("optimize", chaotic("m.onnx"), flag, 1e-3, status=3).stderr
    assert not os.path.exists("m.opt.onnx")
    cli("optimize", "m.onnx", flag, 1e-3, "--skip-rule", "fuse_channelwise")


def test_a_wrong_rule_still_fails_beside_one_that_rounds(cli, monkeypatch):
    use_rules(monkeypatch, STANDARD_RULES + RuleSet([rule("Sin")(wrong)]))
    assert "--skip-rule" not in cli("optimize", chaotic("m.onnx"), status=3).stderr
    assert sorted(os.listdir()) == ["m.onnx", "m.opt.report.json"]


def test_tolerances_can_be_set(cli):
    paths = pair("y = Identity(x)", "y = Mul(x, k)", k=1.001)
    cli("verify", *paths, status=3)
    cli("verify", *paths, "--rtol", 0.002)
    cli("verify", *paths, "--atol", 0.01)


@pytest.mark.parametrize(
    ("want", "got", "agree"),
    [
        (np.float32([100, 0]), np.float32([100, 0.009]), True),
        (np.float32([100, 0]), np.float32([100, 0.011]), False),
        (np.float16([1]), np.float16([1.005]), True),
        (np.float64([1]), np.float64([1 + 1e-8]), False),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, -0.0]), True),
        (np.float32([np.inf, 1]), np.float32([np.inf, 2]), False),
        (np.float32([1, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.int64([10**9]), np.int64([10**9 + 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.float32([1]), np.float64([1]), False),
        ([np.float32([1])], [], False),
        ([{"a": 0.5}], [{"a": 0.6}], False),
    ],
)
def test_what_counts_as_equal(want, got, agree):
    assert (difference(want, got, Tolerance()) is None) == agree


def test_random_nodes_are_seeded_alike_even_where_they_decide_a_length():
    graph = """(float[N] x) => (float[?] y) { dead = RandomNormalLike(x) u = RandomUniformLike(x) i = Identity(u)
        k = Less(i, half) y = Compress(u, k) }"""
    assert entry(tracefold.optimize(parse(graph, half=0.5)))["verification"].endswith("random nodes seeded alike")


@pytest.mark.parametrize("second", ["a = RandomNormalLike(x) y = Sub(a, a)", "y = Sub(x, x)"])
def test_merged_or_frozen_random_nodes_are_caught(cli, second):
    cli("verify", *pair("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", second), status=3)


def test_random_nodes_that_cannot_be_paired_are_compared_by_type_and_rank(cli):
    paths = pair("y = RandomNormalLike(x)", "u = RandomUniformLike(x) y = Log(u)")
    assert "only type and rank compared for 'y'" in cli("verify", *paths).stderr


def test_feeds_are_needed_and_checked(cli):
    cli("optimize", SAMPLES / "update_1.onnx", "--promote-input", "lr", "-o", "p.onnx")
    assert "--feeds" in cli("verify", SAMPLES / "update_1.onnx", "p.onnx", status=1).stderr
    cli("verify", SAMPLES / "update_1.onnx", "p.onnx", "--feeds", "p.feeds.npz")
    assert (
        "output 'w_next'"
        in cli("verify", SAMPLES / "update_2.onnx", "p.onnx", "--feeds", "p.feeds.npz", status=3).stderr
    )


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


def test_given_inputs_are_converted_and_used(cli):
    np.savez_compressed("in.npz", x=np.zeros((4, 3)))
    assert "on the given inputs" in cli("verify", *pair("y = Sin(x)", "y = Tan(x)"), "--inputs", "in.npz").stderr
