"""Steps load and run in OpenVINO where their models do. `make test-exports` runs these."""

import numpy as np
import openvino
import pytest

import families
import tracefold
from support import floats, parse, run

IMAGES = "(float[N,4,?,?] x) => (float[?,?,?,?] y)"
STEPS = "(float[T,N,2] x) => (float[?,?,?,?] y)"
MODELS = {
    "mask": (
        "(float[batch,seq,4] x, float[?,?,1] mask) => (float[batch,seq,4] y) { k = MatMul(x, w) y = Add(k, mask) }",
        {"w": (4, 4)},
        {"x": (1, 3, 4), "mask": (2, 1, 1)},
    ),
    "depthwise": (f"{IMAGES} {{ y = Conv<group=4>(x, w) }}", {"w": (4, 1, 3, 3)}, {"x": (2, 4, 5, 6)}),
    "patches": (f"{IMAGES} {{ y = Conv<strides=[8,8]>(x, w) }}", {"w": (2, 4, 8, 8)}, {"x": (2, 4, 16, 24)}),
    "resize": (
        f'{IMAGES} {{ c = Conv(x, w) r = Resize<mode="linear">(c, "", s) y = Conv(r, v) }}',
        {"w": (3, 4, 1, 1), "v": (2, 3, 2, 2), "s": [1, 1, 0.7, 0.7]},
        {"x": (2, 4, 12, 9)},
    ),
    "lstm": (f"{STEPS} {{ y = LSTM<hidden_size=2>(x, w, r) }}", {"w": (1, 8, 2), "r": (1, 8, 2)}, {"x": (3, 2, 2)}),
}


def assert_same_step(model, feed):
    result = tracefold.optimize(model, train=True, optimizer="none", keep_tied="*", verify=False)
    feed = feed | result.state | {"target": floats(*run(model, feed)[0].shape)}
    core = openvino.Core()
    step = core.compile_model(
        core.read_model(result.step.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    loss, *gradients = run(result.step, feed)
    got_loss, *got = step(feed).values()
    assert got_loss == pytest.approx(loss, rel=1e-4)
    largest = max(np.abs(gradient).max() for gradient in gradients)
    for name, want, actual in zip(result.state, gradients, got, strict=True):
        np.testing.assert_allclose(actual, want, atol=1e-3 * largest, err_msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_small_models(name):
    graph, constants, shapes = MODELS[name]
    assert_same_step(parse(graph, **constants), {name: floats(*shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_exported_models(family, dynamo, tmp_path):
    module, feeds = families.build(family)
    families.export(module, feeds, path := tmp_path / "model.onnx", dynamo=dynamo)
    assert_same_step(path, feeds[1])
