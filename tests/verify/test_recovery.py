"""What `optimize` gives up when verification fails."""

import os

import pytest

import tracefold
from support import assert_same, entry, floats, layer, ops, parse, run, save
from tracefold.rewrite.rule import rule


@rule("LeakyRelu")
def drop_leaky_relu(op, b):
    """Right only where the input is not negative."""
    return op[0]


@rule("Sin")
def drop_sin(op, b):
    return op[0]


def test_a_wrong_rewrite_is_named_and_no_other_is_undone(cli, report, add_rule):
    add_rule(drop_leaky_relu)
    graph = """(float[N,3] x) => (float[N,3] y) { e = Abs(x) right = LeakyRelu(e)
        m = MatMul(right, w) a = Add(m, b) wrong = LeakyRelu(a) y = Neg(wrong) }"""
    original = parse(graph, w=(3, 3), b=(3,))
    original.graph.node[4].name = "second"
    message = cli("optimize", save(original, "m.onnx"), "-q").stderr
    assert "the rule drop_leaky_relu failed verification at the LeakyRelu node 'second'" in message
    assert "That rewrite was undone" in message
    [model] = report("m.opt.report.json")["models"]
    assert (model["verified"], model["rules"]) == ("passed", {"drop_leaky_relu": 1, "gemm_bias": 1})
    assert_same(*(run(path, {"x": floats(5, 3)}) for path in ("m.onnx", "m.opt.onnx")), rtol=1e-5)


@rule("Flatten")
def baked_batch(op, b):
    return b.Reshape(op[0], [1, 6])


@rule("Transpose", early=True)
def reshape_for_transpose(op, b):
    return b.Reshape(op[0], list(op.shape(0))[::-1])


@pytest.mark.parametrize(
    ("wrong", "nodes"),
    [
        (baked_batch, "f = Flatten<axis=0>(x) y = Neg(f)"),
        (reshape_for_transpose, "t = Transpose(w) y = MatMul(x, t)"),
        (drop_sin, "s = Sin(w) t = Transpose(s) y = MatMul(x, t)"),
        (
            drop_sin,
            """y = Scan<num_scan_inputs=1, body = b (float[3] r) => (float[3] o) { s = Sin(r) o = Neg(s) }>(x)""",
        ),
    ],
)
def test_wrong_rules_of_other_kinds_are_named(add_rule, wrong, nodes):
    add_rule(wrong)
    original = parse(f"(float[N,3] x) => (float[?,?] y) {{ {nodes} }}", w=(4, 3))
    result = tracefold.optimize(original)
    [note] = entry(result)["notes"]
    assert f"the rule {wrong.name} failed verification" in note
    assert_same(*(run(model, {"x": floats(5, 3)}) for model in (original, result.model)), rtol=1e-5)


def test_a_rule_that_is_wrong_again_and_again_is_skipped(add_rule):
    add_rule(drop_sin)
    layers = " ".join(f"s{index} = Sin(x{index}) x{index + 1} = Cos(s{index})" for index in range(9))
    result = tracefold.optimize(parse(f"(float[N,3] x0) => (float[N,3] x9) {{ {layers} }}"))
    assert entry(result)["notes"][-1].endswith("The rule was skipped")
    assert ops(result.model)["Sin"] == 9


def test_variants_still_share_a_program_after_a_rewrite_was_undone(cli, report, add_rule):
    add_rule(drop_leaky_relu)
    cli("optimize", save(layer(2.0), "a.onnx"), save(layer(3.0), "b.onnx"), "--promote", "-o", "out")
    a, b = report("out/report.json")["models"]
    assert (a["program"], a["verified"], b["verified"]) == (b["program"], "passed", "passed")
    assert "drop_leaky_relu" in b["notes"][0]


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


def test_a_wrong_rule_is_told_from_one_that_rounds(add_rule):
    add_rule(drop_sin)
    result = tracefold.optimize(chaotic("m.onnx"))
    assert "the rule drop_sin failed verification" in entry(result)["notes"][0]
    assert_same(*(run(model, {"x": floats(5, 8, 9)}) for model in ("m.onnx", result.model)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_can_be_mended_is_not_blamed_beside_one_that_cannot(cli, add_rule, order):
    add_rule(drop_leaky_relu)
    models = [chaotic("hopeless.onnx"), save(layer(2.0), "mendable.onnx")][::order]
    errors = cli("optimize", *models, "--rtol", 1e-3, "-o", "out", "-q", status=3).stderr
    assert "hopeless.onnx: verification failed" in errors
    assert "mendable.onnx: verification failed" not in errors
