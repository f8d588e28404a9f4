"""`verify` on a second model that has float16 weights."""

import numpy as np
import pytest

from support import floats, parse, save

W = floats(16, 32) / 4


@pytest.fixture
def verify(cli, tmp_path):
    def compare(output, body, changed=None, w=W, other=None, status=0, **constants):
        text = "(float[512,16] x) => (%s y) { %s }"
        first = parse(text % (output, f"s = MatMul(x, w) {body}"), w=w, **constants)
        halved = (w if other is None else other).astype(np.float16)
        second = parse(text % (output, f"v = Cast<to=1>(w) s = MatMul(x, v) {changed or body}"), w=halved, **constants)
        result = cli("verify", save(first, tmp_path / "a.onnx"), save(second, tmp_path / "b.onnx"), status=status)
        return result.stdout + result.stderr

    return compare


def test_it_says_that_a_model_computes_in_float16(verify):
    assert "b.onnx computes in float16" in verify("float[512,32]", "y = Tanh(s)")


def test_a_near_tie_may_break_either_way(verify):
    twins = np.concatenate([W[:, :16], W[:, :16] * np.float32(1.0001)], axis=1)
    verify("int64[512,1]", "y = ArgMax<axis=1>(s)", w=twins)
    verify("float[512,4,3]", "t, i = TopK(s, k) y = Gather(table, i)", w=twins, k=[4], table=(32, 3))


def test_scores_and_what_follows_them_are_still_compared(verify):
    body = "y = ArgMax<axis=1>(s)"
    assert "input 0 of the ArgMax for y" in verify("int64[512,1]", body, other=W * 1.2, status=3)
    assert "'y' differs" in verify("int64[512,1]", body, "n = Neg(s) y = ArgMin<axis=1>(s)", status=3)
    body = "i = ArgMax<axis=1>(s) y = Add(i, one)"
    assert "'y' differs" in verify("int64[512,1]", body, body.replace("Add", "Sub"), status=3, one=1)


def test_an_offset_does_not_hide_wrong_scores(verify):
    body = "t = Add(s, offset) y = ArgMax<axis=1>(t)"
    assert "ArgMax" in verify("int64[512,1]", body, other=-W, status=3, offset=1e4)


def test_only_probabilities_are_held_to_an_absolute_error(verify):
    verify("float[512,32]", "t = Sub(s, c) y = Sigmoid(t)", other=W * 1.05, c=14.0)
    assert "has an error" in verify("float[512,32]", "t = Sub(s, c) y = Exp(t)", other=W * 1.05, c=14.0, status=3)


def test_boxes_do_not_hide_the_probabilities_beside_them(verify):
    body = "p = Sigmoid(s) b = Mul(x, c) y = Concat<axis=1>(b, p)"
    assert "'p in y' has an error" in verify("float[512,48]", body, other=W * 1.2, c=640.0, status=3)
