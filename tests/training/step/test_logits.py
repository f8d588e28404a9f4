"""A model that ends in the activation which its loss applies is trained on the logits before it."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run

X, W, LABELS = floats(8, 4), floats(4, 3, seed=1) * 3, np.arange(8) % 3
CONSTANTS = {"w": W, "spatial": [0, 3, 1, 1], "flat": [0, 3], "last": [-1]}


def classifier(ending, opset=18):
    return parse(f"(float[N,4] x) => (float[N,3] y) {{ z = MatMul(x, w) {ending} }}", opset, **CONSTANTS)


def train(model, target=LABELS, loss="cross-entropy"):
    return tracefold.train(model, {"x": X, "target": target}, loss=loss, epochs=3, lr=0.5)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Softmax(z)",
        "y = LogSoftmax<axis=1>(z)",
        "p = Softmax(z) y = Log(p)",
        "p = Softmax(z) d = Cast<to=11>(p) y = Cast<to=1>(d)",
        "r = Reshape(z, spatial) p = Softmax<axis=1>(r) y = Reshape(p, flat)",
        "r = Reshape(z, spatial) p = Softmax<axis=1>(r) t = Transpose<perm=[0,2,3,1]>(p) y = Flatten<axis=3>(t)",
    ],
)
def test_cross_entropy_reads_the_logits_before_a_softmax(ending, opset):
    plain, ended = train(classifier("y = Identity(z)")), train(classifier(ending, opset))
    np.testing.assert_allclose(ended.report["losses"], plain.report["losses"], 1e-5)
    assert ended.report["notes"] == []
    assert ended.report["verification"].endswith("gives the expected loss and gradient")
    [output] = run(ended.model, {"x": X})
    np.testing.assert_allclose((np.exp(output) if "Log" in ending else output).sum(1), 1, 1e-5)


@pytest.mark.parametrize("ending", ["y = Sigmoid(z)", "r = Reshape(z, spatial) p = Sigmoid(r) y = Flatten(p)"])
def test_bce_reads_the_logits_before_a_sigmoid(ending):
    target = floats(8, 3, seed=2) > 0
    plain, ended = (train(classifier(nodes), target, "bce").report for nodes in ("y = Identity(z)", ending))
    np.testing.assert_allclose(ended["losses"], plain["losses"], 1e-5)


def test_mse_keeps_the_softmax():
    model = classifier("y = Softmax(z)")
    assert train(model, run(model, {"x": X})[0], "mse").report["losses"][0] < 1e-10


@pytest.mark.parametrize(
    ("ending", "loss", "word"),
    [
        ("y = Sigmoid(z)", "cross-entropy", "another Sigmoid"),
        ("y = Softmax<axis=0>(z)", "cross-entropy", "a Softmax over the last axis"),
        ("y = Softmax(z)", "bce", "another Softmax"),
        ("e = Exp(z) s = ReduceSum(e, last) y = Div(e, s)", "cross-entropy", "holds probabilities"),
    ],
)
def test_probabilities_that_the_loss_cannot_undo_are_refused(ending, loss, word):
    with pytest.raises(tracefold.TracefoldError, match=word):
        tracefold.optimize(classifier(ending), train=True, loss=loss)
