"""Decoders with a cache train on whole sequences, and then generate with the same weights."""

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, floats, parse, run, session

IDS = np.random.default_rng(0).integers(0, 9, (8, 5))
WEIGHTS = {"table": (9, 8), "w": (8, 8), "gain": np.ones(8, "f")}


def branch(name, past):
    """Return layers that sum what came before, as PyTorch exports them. `gain` stands for two equal weights."""
    return f"""{name} () => (float[N,T,9] l, float[N,?,8] p) {{
        second = Identity(gain) e = Gather(table, ids) ["/first/Mul"] a = Mul(e, gain) ["/mix/MatMul"] m = MatMul(a, w)
        s = CumSum(m, one) {past} h = Tanh(t) ["/second/Mul"] n = Mul(h, second)
        u = Transpose(table) l = MatMul(n, u) }}"""


def merged(is_shared):
    cached = branch("cached", "p = Concat<axis=1>(past, m) r = ReduceSum(past, ones) t = Add(s, r)")
    first = branch("first", "p = Identity(m) t = Identity(s)")
    text = f"""(int64[N,T] ids, float[N,P,8] past, bool[1] use_cache) => (float[N,T,9] logits, float[N,?,8] present) {{
        logits, present = If<then_branch = {cached}, else_branch = {first}>(use_cache) }}"""
    model = parse(text, one=1, ones=[1], **WEIGHTS)
    if not is_shared:
        for attribute in model.graph.node[0].attribute:
            attribute.g.initializer.extend(model.graph.initializer)
        del model.graph.initializer[:]
    return model


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(("options", "trained"), [({}, 4), ({"lora": 2}, 2)])
def test_both_branches_of_a_merged_decoder_get_the_trained_weights(is_shared, options, trained):
    feed = {"ids": IDS, "past": floats(8, 0, 8), "use_cache": np.array([False])}
    model, data = merged(is_shared), feed | {"target": IDS}
    result = tracefold.train(model, data, optimizer="adam", lr=0.05, epochs=3, batch_size=8, **options)
    onnx.checker.check_model(result.model)
    assert (len(result.report["parameters"]), result.report["notes"]) == (trained, [])
    assert result.report["losses"][-1] < result.report["losses"][0]
    whole, present = run(result.model, feed)
    assert np.abs(whole - run(model, feed)[0]).max() > 0.1
    last, _ = run(result.model, {"ids": IDS[:, 4:], "past": present[:, :4], "use_cache": np.array([True])})
    assert_same([whole[:, 4:]], [last], 1e-4)


def test_fused_attention_over_a_cache_of_an_open_width():
    text = """(float[N,T,32] x, float[N,1,P,width] k, float[N,1,P,width] v, int32[N] last, int32 total)
        => (float[N,T,16] y, float[N,1,?,width] keys, float[N,1,?,width] values) { h = MatMul(x, w)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(h, "", "", k, v, last, total) }
    """
    model, empty = parse(text, domains=["com.microsoft"], w=floats(32, 32) / 6), floats(2, 1, 0, 8)
    feed = {"x": floats(2, 3, 32), "k": empty, "v": empty, "last": np.int32([2, 1]), "total": np.array(3, np.int32)}
    result = tracefold.optimize(model, train=True, optimizer="none", verify=False)
    [loss] = session(result.step).run(["loss"], feed | result.state | {"target": np.zeros((2, 3, 16), "f")})
    assert loss == pytest.approx(np.mean(run(model, feed)[0] ** 2), 1e-5)
