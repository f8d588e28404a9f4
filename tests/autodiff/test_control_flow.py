"""What the table of gradients does not show of If and Loop: training, and the loops that are refused."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run

STEP = "m = MatMul(s, w) t = Tanh(m)"


def loop(body, condition="d = Identity(c)", count="n"):
    text = f"""(float[N,4] x) => (float[N,?] y) {{ y, flag = Loop<body = b (int64 i, bool c, float[] s, bool f)
        => (bool d, float[] t, bool g) {{ {condition} {body} g = Not(f) }}>({count}, on, x, on) }}"""
    return parse(text, w=floats(4, 4) / 2, n=3, on=True)


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_a_weight_that_a_loop_reads_is_trained(options):
    data = {"x": floats(16, 4), "target": floats(16, 4) / 4}
    result = tracefold.train(loop(STEP), data, validation=data, optimizer="adam", lr=0.03, epochs=9, **options)
    loss = np.mean((run(result.model, {"x": data["x"]})[0] - data["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)
    assert loss < 0.9 * result.report["losses"][0]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (loop(STEP, condition="d = Less(i, n)", count='""'), "a condition decides when it stops"),
        (loop(STEP, condition="d = Not(f)"), "a condition decides when it stops"),
        (loop("m = MatMul(s, w) t = Concat<axis=1>(s, m)"), "a value that it carries changes"),
        (loop("m = MatMul(s, w) r = RandomNormalLike(m) t = Add(m, r)"), "RandomNormalLike.* it is random"),
        (loop("a = Det(w) t = Mul(s, a)"), "Det.* inside it has none"),
    ],
)
def test_a_loop_without_a_gradient_is_named_with_the_cause(model, cause):
    with pytest.raises(tracefold.TracefoldError, match=f"Loop.* has no gradient: .*{cause}"):
        tracefold.optimize(model, train=True, trainable="w", verify=False)
