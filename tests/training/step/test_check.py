"""A step's loss and gradient are checked before it is written or trained with."""

import os

import numpy as np
import pytest

import tracefold
from support import entry, floats, parse
from tracefold.autodiff.registry import RULES
from tracefold.training.step import losses

DATA = {"x": floats(16, 3), "target": floats(16, 3, seed=1)}


def model(nodes, **constants):
    return parse(f"(float[N,3] x) => (float[N,3] y) {{ h = MatMul(x, w) {nodes} }}", w=(3, 3), **constants)


def train(model, **options):
    return tracefold.train(model, DATA, "t.onnx", **options).report


def optimize(model, **options):
    return entry(tracefold.optimize(model, train=True, **options))


def test_train_refuses_a_step_with_a_wrong_loss(monkeypatch):
    monkeypatch.setattr(
        losses, "mean_squared_error", lambda b, y, target: b.ReduceSum(b.Abs(b.Sub(y, target)), keepdims=0)
    )
    with pytest.raises(tracefold.CheckError, match="the training step gives a loss of"):
        train(model("y = Tanh(h)"))
    assert os.listdir() == []


@pytest.mark.parametrize("command", [train, optimize])
@pytest.mark.parametrize("factor", [0.8, 2.0, -1.0])
@pytest.mark.parametrize("options", [{}, {"optimizer": "adamw", "clip_norm": 0.01}])
def test_a_wrong_gradient_is_refused(monkeypatch, command, factor, options):
    right, inputs = RULES["Tanh"]
    monkeypatch.setitem(RULES, "Tanh", (lambda op, b, g, i: b.Mul(right(op, b, g, i), factor), inputs))
    with pytest.raises(tracefold.CheckError, match="has a wrong gradient"):
        command(model("y = Tanh(h)"), **options)


def test_the_gradient_is_checked_under_dropout_too(monkeypatch):
    random = model("t = Tanh(h) y = Dropout(t, half, on)", half=0.5, on=True)
    assert train(random)["verification"].endswith("its gradient fits its loss")
    monkeypatch.setitem(RULES, "Tanh", (lambda op, b, g, i: g, (0,)))
    with pytest.raises(tracefold.CheckError, match="has a wrong gradient"):
        train(random)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("a = Mul(h, many) r = Round(a) d = Div(r, many) y = Add(h, d)", {"many": 1e5}),
        ("a = Mul(h, weight) y = Relu(a)", {"weight": [0.0, 0, 1]}),
        ("a = Add(h, b1) y = Add(a, b2)", {"b1": (3,), "b2": (3,)}),
    ],
)
def test_jumps_kinks_and_equal_gradients_are_no_false_alarm(nodes, constants):
    report = train(model(nodes, **constants))
    assert (report["verified"], report["notes"]) == ("passed", [])


@pytest.mark.parametrize("command", [train, optimize])
@pytest.mark.parametrize(
    "nodes", ["r = Round(h) gap = Sub(r, h) a = Add(h, gap)", "z = Mul(h, zero) a = Add(z, x)", "a = Sub(h, h)"]
)
def test_a_gradient_that_is_always_zero_is_reported(command, nodes):
    [note] = command(model(f"{nodes} y = Add(a, bias)", zero=0.0, bias=(3,)))["notes"]
    assert note.startswith("the gradient of 'w' is always zero")


def test_a_gradient_that_only_starts_at_zero_is_not():
    assert train(model("a = MatMul(h, up) y = Add(x, a)", up=np.zeros((3, 3), "f")))["notes"] == []
