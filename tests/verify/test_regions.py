"""What `optimize` checks: the changed regions, and the files as they were written."""

import os
from pathlib import Path

import numpy as np
import pytest

import tracefold
from calls import changed
from support import assert_same, entry, floats, ops, parse, run, save
from tracefold.passes.opset import changing
from tracefold.rewrite.rule import rule
from tracefold.storage import destination
from tracefold.storage.lazy_proto import LazyProto
from tracefold.verify.verdict import PASSED, Verdict


@rule("Tanh")
def drop_tanh(op, b):
    return op[0]


def dense(seed=0):
    graph = "(float[N,3] x) => (float[N,3] y) { s = Sinh(x) m = MatMul(s, w) a = Add(m, b) y = Softsign(a) }"
    return parse(graph, w=floats(3, 3, seed=seed), b=floats(3, seed=seed + 100))


def test_only_changed_regions_are_compared():
    assert "1 changed region compared, 2 nodes identical" in entry(tracefold.optimize(dense()))["verification"]


def test_the_largest_error_is_reported():
    graph = "(float[N,8,9] x) => (float[N,8,9] y) { c = Conv(x, w) y = Mul(c, scale) }"
    model = parse(graph, w=(8, 8, 1), scale=(8, 1))
    fused = entry(tracefold.optimize(model))
    assert 0 < fused["max_error"] < 1e-4
    assert f"largest error {fused['max_error']:.2g}" in fused["verification"]
    assert entry(tracefold.optimize(model, fold=False))["max_error"] == 0
    assert entry(tracefold.optimize(model, verify=False))["max_error"] is None


def test_a_wrong_region_shows_even_where_later_nodes_hide_it(add_rule):
    add_rule(drop_tanh)
    result = tracefold.optimize(
        parse("(float[N,3] x) => (float[N,3] y) { t = Tanh(x) m = Mul(t, k) y = Add(x, m) }", k=1e-9)
    )
    assert ops(result.model)["Tanh"] == 1


def rare_branch(nodes):
    """No generated input takes the then branch."""
    return parse(f"""(float[N,3] x) => (float[N,3] y) {{ s = ReduceSum<keepdims=0>(x) c = IsNaN(s)
        y = If(c) <then_branch = t () => (float[N,3] p) {{ {nodes} }},
        else_branch = e () => (float[N,3] q) {{ q = Neg(x) }}> }}""")


def test_a_changed_branch_that_no_input_takes_is_run_all_the_same():
    model = entry(tracefold.optimize(rare_branch("i = Identity(x) p = Abs(i)")))
    assert (model["verified"], model["notes"]) == ("passed", [])


def test_a_wrong_rewrite_is_caught_in_a_branch_that_no_input_takes(add_rule):
    add_rule(drop_tanh)
    result = tracefold.optimize(rare_branch("h = Tanh(x) p = Abs(h)"))
    [note] = entry(result)["notes"]
    assert "drop_tanh" in note
    assert "a condition negated" in note
    assert ops(result.model)["Tanh"] == 1


LOOPS = [
    "y = Loop(n, , x) <body = b (int64 i, bool go, float[N,3] v) => (bool on, float[N,3] w) { on = Identity(go) %s }>",
    "y = Scan(x) <num_scan_inputs=1, scan_output_directions=[1], body = b (float[3] v) => (float[3] w) { %s }>",
]


def rare_branch_in(loop, nodes):
    branch = f"""s = ReduceSum<keepdims=0>(v) c = IsNaN(s) w = If(c) <then_branch = t () => (float[] p) {{ {nodes} }},
        else_branch = e () => (float[] q) {{ q = Neg(v) }}>"""
    return parse(f"(float[N,3] x) => (float[N,3] y) {{ {loop % branch} }}", n=2)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_wrong_rewrite_is_caught_in_an_untaken_branch_inside_a_loop(add_rule, loop):
    add_rule(drop_tanh)
    result = tracefold.optimize(rare_branch_in(loop, "h = Tanh(v) i = Identity(h) p = Abs(i)"))
    [note] = entry(result)["notes"]
    assert "a condition negated" in note
    assert "changed region compared" in entry(result)["verification"]
    assert (ops(result.model)["Tanh"], entry(result)["verified"]) == (1, "passed")


@pytest.mark.parametrize("loop", LOOPS)
def test_an_untaken_branch_inside_a_loop_is_named(cli, loop):
    path = save(rare_branch_in(loop, "p = Abs(v)"), "m.onnx")
    assert "the then branch of the If 'w' never ran" in cli("verify", path, path).stderr


def damage_written_models(monkeypatch, damage):
    write = LazyProto.write

    def write_badly(self, path, *arguments):
        files = write(self, path, *arguments)
        Path(path).write_bytes(damage(Path(path).read_bytes()))
        return files

    monkeypatch.setattr(LazyProto, "write", write_badly)


TABLE = floats(5000, 4)
DAMAGES = {
    "one weight": lambda data: data.replace(TABLE[2345].tobytes(), TABLE[2346].tobytes()),
    "an op": lambda data: data.replace(b"Sinh", b"Cosh"),
    "cut short": lambda data: data[:-100],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_file_that_was_written_wrongly_is_not_delivered(cli, report, monkeypatch, damage):
    graph = "(int64[1] ids) => (float[1,4] y) { g = Gather(table, ids) i = Identity(g) y = Sinh(i) }"
    path = save(parse(graph, table=TABLE), "m.onnx")
    damage_written_models(monkeypatch, DAMAGES[damage])
    message = cli("optimize", path, "--history", "h.db", status=3).stderr
    assert "verification failed" in message
    assert "the rule" not in message
    assert sorted(os.listdir()) == ["m.onnx", "m.opt.report.json"]
    [model] = report("m.opt.report.json")["models"]
    assert (model["verified"], model["output"]) == ("failed", None)


def variants():
    return [save(dense(seed), f"v{seed}.onnx") for seed in range(4)]


def test_each_variant_of_a_program_is_run_with_its_own_feeds(cli, report):
    diverged = changed(dense(0), w=np.nan)
    cli("optimize", *variants(), save(diverged, "nan.onnx"), "--promote", "-o", "out")
    models = report("out/report.json")["models"]
    assert len({model["program"] for model in models}) == 1
    assert [model["verified"] for model in models] == ["passed"] * 4 + ["not verified"]


@pytest.mark.parametrize("damage", ["changed", "missing", "cut short"])
def test_the_feeds_of_every_variant_are_compared_with_its_source(cli, monkeypatch, damage):
    write = destination.write_arrays

    def write_badly(path, arrays, feeds_format):
        if not path.name.startswith("v2"):
            write(path, arrays)
        elif damage == "changed":
            write(path, {**arrays, "b": floats(3)})
        elif damage == "missing":
            write(path, {"w": arrays["w"]})
        else:
            write(path, arrays)
            path.write_bytes(path.read_bytes()[:-50])

    monkeypatch.setattr(destination, "write_arrays", write_badly)
    message = cli("optimize", *variants(), "--promote", "-o", "out", status=3).stderr
    assert "v2.onnx" in message
    assert "feeds file" in message
    assert os.listdir("out") == ["report.json"]


def custom(declared=""):
    graph = f"""(float[N,3] x) => (float[N,3] y) {declared} {{ i = Identity(x) v = vendor.Op(i)
        m = MatMul(v, w) a = Add(m, b) t = Tanh(a) y = Neg(t) }}"""
    return parse(graph, domains=["vendor"], w=(3, 3), b=(3,))


@pytest.mark.parametrize("declared", ["", "<float[N,3] v>"])
def test_regions_around_a_custom_op_run_on_made_up_values(add_rule, declared):
    model = entry(tracefold.optimize(custom(declared), verify=True))
    assert "made-up values in place of 'vendor:Op'" in model["verification"]
    add_rule(drop_tanh)
    result = tracefold.optimize(custom(declared))
    assert "drop_tanh" in entry(result)["notes"][0]
    assert ops(result.model)["Tanh"] == 1


def test_whole_models_with_a_custom_op_need_its_library(cli):
    path = save(custom(), "m.onnx")
    message = cli("verify", path, path, status=3).stderr
    assert "not verified" in message
    assert "vendor:Op" in message
    assert "--custom-ops" in message


@pytest.mark.parametrize("flags", [["--dim", "N=2"], []])
def test_a_result_that_differs_in_a_default_session_is_not_written(cli, report, flags):
    """onnxruntime fuses Conv and Mul where their weights are constants, and so not in the result."""
    graph = """(float[N,8,9] x) => (float[N,8,9] y) { c = Conv(x, w) m = Mul(c, scale)
        a = Add(m, m) g = Mul(a, gain) y = Sin(g) }"""
    path = save(parse(graph, w=(8, 8, 1), scale=(8, 1), gain=1e7), "m.onnx")
    assert "as in a default session" in cli("optimize", path, "--promote-input", "scale", *flags, status=3).stderr
    assert report("m.opt.report.json")["models"][0]["verified"] == "failed"
    assert not os.path.exists("m.opt.onnx")


def test_a_rewrite_that_differs_only_in_a_default_session_is_undone():
    """Once the divisor follows from constants, onnxruntime fuses it into the MatMul, which rounds differently."""
    graph = """(float[N,600] x, float[600,8] k) => (float[N,8] y) { p = MatMul(x, k) s = Shape(x) n = Gather(s, last)
        f = Cast<to=1>(n) r = Sqrt(f) d = Div(p, r) a = Abs(d) g = Mul(a, gain) y = Sin(g) }"""
    original = parse(graph, last=1, gain=1e6)
    result = tracefold.optimize(original)
    assert entry(result)["verified"] == "passed"
    assert "as in a default session" in entry(result)["notes"][0]
    feed = {"x": floats(5, 600), "k": floats(600, 8)}
    assert_same(*(run(model, feed, optimized=True) for model in (original, result.model)))


def test_a_change_of_method_is_in_the_verdict():
    graph = """(float[N] x, bool c) => (float[N] y) { y = If(c) <
        then_branch = t () => (float[N] p) { p = RandomNormalLike(x) },
        else_branch = e () => (float[N] q) { q = Neg(x) }> }"""
    model = entry(tracefold.optimize(parse(graph), verify=True))
    assert "compared whole and not by regions, as their random" in model["verification"]


def test_a_result_that_agrees_in_a_default_session_gets_none():
    assert entry(tracefold.optimize(dense(), dim={"N": 2}))["notes"] == []


def test_joined_checks_report_the_larger_error():
    small, large = Verdict(PASSED, "a", max_error=1e-7), Verdict(PASSED, "b", max_error=1e-5)
    assert small.joined(large).max_error == large.joined(small).max_error == 1e-5


def test_a_gelu_that_is_mostly_near_zero_is_no_false_alarm():
    graph = """(float[N,4096] x) => (float[N,8] y) { t = Tanh(x) h = Add(t, bias) d = Div(h, root) e = Erf(d)
        a = Add(e, one) m = Mul(a, half) g = Mul(h, m) p = MatMul(g, w) y = Add(p, one) }"""
    model = parse(graph, 20, bias=floats(4096) / 4 - 4.5, root=2**0.5, one=1.0, half=0.5, w=(4096, 8))
    result = tracefold.optimize(model, verify=True)
    assert (ops(result.model)["Gelu"], entry(result)["notes"]) == (1, [])


def test_another_opset_is_checked_once_while_a_wrong_rewrite_is_looked_for(add_rule, monkeypatch):
    add_rule(drop_tanh)
    checks, check = [], changing.verify_models
    monkeypatch.setattr(changing, "verify_models", lambda *a, **k: checks.append(None) or check(*a, **k))
    model = parse("(float[N,3] x) => (float[N,3] y) { i = Identity(x) t = Tanh(i) y = Sin(t) }")
    assert ops(tracefold.optimize(model, opset=20).model)["Tanh"] == 1
    assert len(checks) == 1
