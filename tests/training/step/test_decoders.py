"""Decoders with a cache train on whole sequences, and then generate with the same weights."""

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, floats, parse, run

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


def test_a_quantized_decoder_with_fused_ops_and_a_cache_of_an_open_width():
    """It is laid out as onnxruntime-genai writes them."""
    text = """(int64[N,T] input_ids, int64[N,S] attention_mask, float[N,1,P,W] past_key, float[N,1,P,W] past_value)
        => (float[N,T,9] logits, float[N,1,S,W] present_key, float[N,1,S,W] present_value) {
        n = ReduceSum<keepdims=0>(attention_mask, ones) m = Sub(n, ones) last = Cast<to=6>(m)
        sizes = Shape(attention_mask) s = Gather(sizes, one) total = Cast<to=6>(s)
        e = com.microsoft.GatherBlockQuantized<block_size=16>(table, input_ids, scales) h = MatMul(e, w)
        a, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            h, "", "", past_key, past_value, last, total)
        z = com.microsoft.SkipSimplifiedLayerNormalization(a, e, gain) logits = MatMul(z, head) }"""
    table = {"table": np.random.default_rng(0).integers(0, 256, (9, 8), np.uint8), "scales": np.full((9, 1), 0.1, "f")}
    model = parse(text, domains=["com.microsoft"], one=1, ones=[1], w=(16, 32), gain=(16,), head=(16, 9), **table)
    step = tracefold.optimize(model, train=True, lora=2, shift_labels=True, verify=True)
    assert step.report["models"][0]["verification"].endswith("the expected loss and gradient")
    result = tracefold.train(model, {"input_ids": IDS}, lora=2, epochs=3)
    assert result.report["verification"].endswith("the expected loss and gradient")
    assert result.report["losses"][-1] < result.report["losses"][0]
