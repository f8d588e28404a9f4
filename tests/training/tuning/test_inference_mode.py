import numpy as np
import onnx
import pytest

import tracefold
from support import floats, parse, run, weights

X = floats(8, 4) + 2
DATA = {"x": X, "target": floats(8, 4, seed=1)}
CONSTANTS = {"w": (4, 4), "s": (4,), "b": (4,), "mean": (4,), "var": np.full(4, 2, "f"), "half": 0.5, "on": True}


def in_branch(nodes):
    branch = f"g () => (float[N,4] inner) {{ {nodes.replace('$', 'inner')} }}"
    other = "g () => (float[N,4] same) { same = Identity(x) }"
    return f"n = Size(x) any = Cast<to=9>(n) h = If<then_branch={branch}, else_branch={other}>(any)"


def tuned(nodes, opset=18, **options):
    model = parse(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} y = MatMul(h, w) }}", opset, **CONSTANTS)
    result = tracefold.train(model, DATA, validation=DATA, optimizer="sgd", **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result, run(result.model, {"x": X})[0]


@pytest.mark.parametrize("nodes", ["h = Dropout(x, half, on)", in_branch("$ = Dropout(x, half, on)")])
@pytest.mark.parametrize("lora", [None, 1])
def test_dropout_is_off(nodes, lora):
    result, y = tuned(nodes, lora=lora)
    np.testing.assert_allclose(y, X @ weights(result.model)["w"], atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("h, m, v = BatchNormalization<training_mode=1>(x, s, b, mean, var)", 18),
        ("h, m, v, m2, v2 = BatchNormalization(x, s, b, mean, var)", 12),
    ],
)
def test_batch_normalization_in_training_mode_learns_its_statistics_and_then_uses_them(nodes, opset):
    result, y = tuned(nodes, opset)
    new = weights(result.model)
    np.testing.assert_allclose(new["mean"], 0.9 * floats(4, seed=3) + 0.1 * X.mean(0), 1e-5)
    normalized = (X - new["mean"]) / np.sqrt(new["var"] + 1e-5) * new["s"] + new["b"]
    np.testing.assert_allclose(y, normalized @ new["w"], atol=1e-4)
    assert result.report["epochs"][-1]["validation_loss"] == pytest.approx(np.mean((y - DATA["target"]) ** 2), 1e-4)


def test_batch_normalization_in_a_subgraph_uses_its_stored_statistics():
    result, y = tuned(in_branch("$, m, v = BatchNormalization<training_mode=1>(x, s, b, mean, var)"), trainable="w")
    new = weights(result.model)
    normalized = (X - new["mean"]) / np.sqrt(new["var"] + 1e-5) * new["s"] + new["b"]
    np.testing.assert_allclose(y, normalized @ new["w"], atol=1e-4)
    assert result.report["epochs"][-1]["validation_loss"] == pytest.approx(np.mean((y - DATA["target"]) ** 2), 1e-4)
