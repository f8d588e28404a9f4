"""`evaluate` against figures that are worked out here."""

import json

import numpy as np
import pytest

import tracefold
from support import floats, parse, save

X, W, LABELS = floats(10, 3), floats(3, 4, seed=1), np.arange(10) % 4
Y = X @ W
LOSS = (np.log(np.exp(Y).sum(1)) - Y[range(10), LABELS]).mean()


def net(last="Identity", batch="N"):
    return parse(f"(float[{batch},3] x) => (float[{batch},4] y) {{ z = MatMul(x, w) y = {last}(z) }}", w=W)


@pytest.mark.parametrize("last", ["Identity", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("target", [LABELS, LABELS[:, None], np.eye(4, dtype=int)[LABELS]])
def test_a_classifier(last, batch, target):
    figures = tracefold.evaluate(net(last, batch), {"x": X, "label": target}, loss="cross-entropy")
    assert (figures["examples"], figures["accuracy"]) == (10, (Y.argmax(1) == LABELS).mean())
    assert figures["loss"] == pytest.approx(LOSS, 1e-5)


def test_a_regression_has_no_accuracy():
    figures = tracefold.evaluate(net(), {"x": X, "target": Y + 2}, batch_size=3)
    assert figures["loss"] == pytest.approx(4)
    assert not figures.keys() & {"accuracy", "perplexity", "confusion"}


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_several_labels_for_each_example(last):
    target = floats(10, 4, seed=2) > 0
    figures = tracefold.evaluate(net(last), {"x": X, "target": target}, loss="bce")
    assert figures["loss"] == pytest.approx((np.logaddexp(0, Y) - Y * target).mean(), 1e-4)
    assert figures["accuracy"] == (target == (Y > 0)).mean()


def test_the_command_keeps_names_as_text(cli):
    np.savez("d.npz", x=X, target=np.array(["[bold]a", "b\x1b[2J", "c", "d"])[LABELS])
    result = cli("evaluate", save(net(), "m.onnx"), "--data", "d.npz", "--json")
    assert json.loads(result.stdout)["loss"] == pytest.approx(LOSS, 1e-5)
    assert result.stderr.count("[bold]a") >= 2
    assert "\x1b" not in result.stderr


def test_outputs_that_are_not_finite_are_an_error():
    with pytest.raises(tracefold.TracefoldError, match="NaN or infinite"):
        tracefold.evaluate(net("Log"), {"x": X, "target": LABELS})
