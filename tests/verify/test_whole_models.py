"""`tracefold verify A B`, which knows nothing of how B was made."""

import os
import re

import numpy as np
import pytest

import tracefold
from support import SAMPLES, entry, floats, layer, parse, save


@pytest.mark.parametrize(
    ("graph", "arguments", "why"),
    [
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


def test_the_first_value_that_differs_is_named(difference, pair):
    nodes = "a = Sin(x) b = {}(a) c = Exp(b) y = Neg(c)"
    assert "they first differ at 'b', the result of Cos" in difference(*pair(nodes.format("Cos"), nodes.format("Abs")))


def test_a_pass_states_the_sizes_and_the_largest_error(cli, pair):
    assert re.search(r"runs, N 0 to \d+\); largest error 0$", cli("verify", *pair("y = Neg(x)", "y = Neg(x)")).stderr)


@pytest.mark.parametrize(
    ("second", "fault"),
    [
        ("(float[N,3] x, float k) => (float[?,?] z) { z = Mul(x, k) }", "the outputs are ['z'], expected ['y']"),
        ("(float[N,3] u, float k) => (float[?,?] y) { y = Mul(u, k) }", "the input 'x' (float[N,3]) is missing"),
        ("(float[N,3] x) => (float[?,?] y) { y = Mul(x, k) }", "the input 'k' (float[]) is missing"),
        (
            "(double[N,3] x, float k) => (float[?,?] y) { f = Cast<to=1>(x) y = Mul(f, k) }",
            "is double[N,3], expected float[N,3]",
        ),
        ("(float[2,3] x, float k) => (float[?,?] y) { y = Mul(x, k) }", "is float[2,3], expected float[N,3]"),
        ("(float[N,3] x, float k) => (float[2,3] y) { y = Mul(x, k) }", "'y' is declared as float[2,3]"),
    ],
)
def test_interfaces_are_compared(difference, second, fault):
    first = save(parse("(float[N,3] x, float k) => (float[?,?] y) { y = Mul(x, k) }", k=2.0), "a.onnx")
    assert fault in difference(first, save(parse(second, k=2.0), "b.onnx"))


@pytest.mark.parametrize("flags", [["--test-dim", "N=4"], ["--test-shape", "x=4,3"], ["--inputs", "in.npz"]])
def test_a_fixed_size_passes_once_it_is_named(cli, difference, flags):
    np.savez("in.npz", x=floats(4, 3))
    cli("optimize", save(layer(), "m.onnx"), "--dim", "N=4")
    assert "--test-dim or --test-shape" in difference("m.onnx", "m.opt.onnx")
    cli("verify", "m.onnx", "m.opt.onnx", *flags)


def test_naming_another_size_than_the_fixed_one_does_not_pass(cli):
    cli("optimize", save(layer(), "m.onnx"), "--dim", "N=4")
    assert (
        "cannot be tried at the size 9" in cli("verify", "m.onnx", "m.opt.onnx", "--test-dim", "N=9", status=3).stderr
    )


def test_a_branch_that_never_ran_is_named(cli, pair):
    nodes = """s = ReduceSum<keepdims=0>(x) c = IsNaN(s) y = If(c) <
        then_branch = t () => (float[?,?] p) { p = Abs(x) }, else_branch = e () => (float[?,?] q) { q = Neg(x) }>"""
    paths = pair(nodes, nodes)
    assert "the then branch of the If 'y' never ran" in cli("verify", *paths, "-q").stderr
    np.savez("nan.npz", x=np.full((1, 3), np.nan))
    np.savez("plain.npz", x=floats(1, 3))
    assert cli("verify", *paths, "-q", "--inputs", "nan.npz", "--inputs", "plain.npz").stderr == ""


def test_random_nodes_are_seeded_alike_even_where_they_decide_a_length():
    graph = """(float[N] x) => (float[?] y) { dead = RandomNormalLike(x) u = RandomUniformLike(x) i = Identity(u)
        k = Less(i, half) y = Compress(u, k) }"""
    assert entry(tracefold.optimize(parse(graph, half=0.5)))["verified"] == "passed"


@pytest.mark.parametrize("second", ["a = RandomNormalLike(x) y = Sub(a, a)", "y = Sub(x, x)"])
def test_merged_or_frozen_random_nodes_are_caught(difference, pair, second):
    difference(*pair("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", second))


def test_random_nodes_that_cannot_be_paired_are_compared_by_type_and_rank(cli, pair):
    paths = pair("y = RandomNormalLike(x)", "u = RandomUniformLike(x) y = Log(u)")
    assert "only type and rank compared for 'y'" in cli("verify", *paths).stderr


def test_feeds_are_needed_and_checked(cli, difference):
    cli("optimize", SAMPLES / "update_1.onnx", "--promote-input", "lr", "-o", "p.onnx")
    assert "--feeds" in cli("verify", SAMPLES / "update_1.onnx", "p.onnx", status=1).stderr
    cli("verify", SAMPLES / "update_1.onnx", "p.onnx", "--feeds", "p.feeds.npz")
    assert "output 'w_next'" in difference(SAMPLES / "update_2.onnx", "p.onnx", "--feeds", "p.feeds.npz")
