import numpy as np
import pytest

import tracefold
from support import floats, ops, parse, run, save, weights

X = floats(5, 3)
TOKENS = np.array([[1, 2, 3, 0], [0, 0, 4, 5], [6, 7, 8, 9]])
MASK = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]])


def with_head(model, **options):
    result = tracefold.optimize(model, train=True, verify=True, **options)
    assert [info.name for info in result.model.graph.output] == ["logits"]
    stored = weights(result.model)
    return result, lambda features: features @ stored["head.weight"].T + stored["head.bias"]


def encoder():
    text = """(int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,L,8] y) {
        e = Gather(table, input_ids) y = Tanh(e) }"""
    return parse(text, table=(10, 8))


@pytest.mark.parametrize(
    "ending",
    [
        "y = Gemm(h, w, b)",
        "p = MatMul(h, w) s = Add(b, p) y = Softmax(s)",
        "t = Transpose(v) p = MatMul(h, t) y = LogSoftmax(p)",
        "d = DequantizeLinear(q, scale) y = MatMul(h, d)",
        """i, s, z = DynamicQuantizeLinear(h) p = MatMulInteger(i, q, z) c = Cast<to=1>(p) k = Mul(s, scale)
           m = Mul(c, k) y = Add(m, b)""",
    ],
)
def test_a_final_linear_layer_is_replaced(ending):
    text = f"(float[N,3] x) => (float[N,2] y) {{ h = Tanh(x) {ending} }}"
    result, head = with_head(parse(text, w=(3, 2), v=(2, 3), b=(2,), q=np.ones((3, 2), np.int8), scale=0.5), head=7)
    assert ops(result.model) == {"Tanh": 1, "Gemm": 1}
    np.testing.assert_allclose(run(result.model, {"x": X})[0], head(np.tanh(X)), 1e-5, 1e-6)


@pytest.mark.parametrize(("options", "features"), [({}, np.sin(np.tanh(X))), ({"head_at": "logits"}, np.tanh(X))])
def test_otherwise_it_goes_on_top(options, features):
    model = parse("(float[N,3] x) => (float[N,3] y) { logits = Tanh(x) y = Sin(logits) }")
    result, head = with_head(model, head=2, **options)
    np.testing.assert_allclose(run(result.model, {"x": X})[0], head(features), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("pool", "positions"),
    [("first", [[0], [2], [0]]), ("last", [[2], [3], [3]]), ("mean", [[0, 1, 2], [2, 3], [0, 1, 2, 3]])],
)
def test_pooling_respects_padding_on_either_side(pool, positions):
    result, head = with_head(encoder(), head=3, pool=pool)
    states = np.tanh(weights(encoder())["table"][TOKENS])
    expected = head(np.array([row[taken].mean(0) for row, taken in zip(states, positions, strict=True)]))
    np.testing.assert_allclose(
        run(result.model, {"input_ids": TOKENS, "attention_mask": MASK})[0], expected, 1e-5, 1e-6
    )


def test_a_feature_map_is_pooled_over_its_pixels():
    model, image = (
        parse("(float[N,2,H,W] x) => (float[N,4,?,?] y) { y = Conv(x, w) }", w=(4, 2, 3, 3)),
        floats(2, 2, 5, 6),
    )
    result, head = with_head(model, head=3, pool="mean")
    expected = head(run(model, {"x": image})[0].mean((2, 3)))
    np.testing.assert_allclose(run(result.model, {"x": image})[0], expected, 1e-4, 1e-5)
    for options, message in [({}, "Pass --pool mean"), ({"pool": "last"}, "does not suit"), ({"head_at": "yy"}, "'y'")]:
        with pytest.raises(tracefold.TracefoldError, match=message):
            with_head(model, head=3, **options)


def test_inspect_shows_the_head(cli):
    assert (
        "head.weight"
        in cli("inspect", save(encoder(), "m.onnx"), "--train", "--head", 3, "--pool", "mean", "-v").stdout
    )


@pytest.mark.parametrize(
    ("target", "options", "flag"),
    [
        (np.array([0, 2, 1]), {}, "--head 3 --pool mean"),
        (np.array([0, 2, 1]), {"head": 3}, "--pool mean"),
        (np.array([0, 4, 1]), {"head": 3, "pool": "mean"}, "--head 5"),
        (TOKENS % 8, {"loss": "mse"}, "--loss cross-entropy"),
        (floats(3, 4), {"head": 4, "pool": "mean"}, "--loss mse"),
    ],
)
def test_an_error_names_the_flag_that_solves_it(target, options, flag):
    with pytest.raises(tracefold.TracefoldError, match=flag):
        tracefold.train(encoder(), {"input_ids": TOKENS, "attention_mask": MASK, "target": target}, **options)


def wide(*, random=False):
    text = "(float[N,100] x) => (float[N,100] y) { p = MatMul(x, w) d = Dropout(p, ratio, on) y = Tanh(d) }"
    return parse(text, w=floats(100, 100) / 10, ratio=0.5, on=random)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_frozen_part_runs_once_for_each_example(monkeypatch, shards):
    data = [{"x": floats(21, 100, seed=seed), "target": np.arange(21) % 3} for seed in range(shards)]
    settings = {"head": 3, "trainable": "head.*", "epochs": 4, "batch_size": 8, "validation": data[0]}
    runs, frozen_part = [], tracefold.training.trainer.Trainer._frozen_part

    def counted(trainer):
        frozen = frozen_part(trainer)
        return lambda batch: runs.append(batch) or frozen(batch)

    monkeypatch.setattr("tracefold.training.trainer.Trainer._frozen_part", counted)
    kept = tracefold.train(wide(), data, **settings).report
    assert len(runs) == 2 + 3 * (shards + 1)  # two trials, and the batches of each shard and of the validation data
    tracefold.train(wide(random=True), data, **settings)
    monkeypatch.setattr("tracefold.training.trainer.can_be_kept", lambda *_: False)
    np.testing.assert_allclose(kept["losses"], tracefold.train(wide(), data, **settings).report["losses"], 1e-5)


def test_features_that_depend_on_their_batch_are_not_kept(monkeypatch):
    model = parse("(float[N,100] x) => (float[N,100] y) { p = MatMul(x, w) y = Softmax<axis=0>(p) }", w=(100, 100))
    monkeypatch.setattr("tracefold.training.trainer.FeatureCache", None)
    tracefold.train(model, {"x": floats(9, 100), "target": np.arange(9) % 3}, head=3, trainable="head.*")


def test_a_tuned_classifier_is_trained_again():
    data = {"input_ids": TOKENS, "attention_mask": MASK, "target": np.arange(3)}
    settings = {"head": 3, "pool": "mean"}
    first = tracefold.train(encoder(), data, **settings).model
    again = tracefold.train(first, data, **settings)
    replaced, pooling = again.report["notes"]
    assert "starts a new one" in replaced and "--pool has no effect" in pooling
    assert ops(again.model) == ops(first)


@pytest.mark.parametrize(("options", "warns"), [({}, 1), ({"trainable": "head.*"}, 0), ({"freeze": "head.*"}, 0)])
def test_lora_says_that_an_earlier_head_stays_frozen(options, warns):
    data = {"x": floats(4, 100), "target": np.arange(4) % 3}
    first = tracefold.train(wide(), data, head=3, lora=2).model
    report = tracefold.train(first, data, lora=2, loss="cross-entropy", **options).report
    assert sum("--trainable 'head.*'" in note for note in report["notes"]) == warns
    assert ("head.weight" in report["parameters"]) == ("trainable" in options)
