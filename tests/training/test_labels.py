import numpy as np
import pytest

import tracefold
from support import floats, parse, run, weights

TOKENS = np.random.default_rng(0).integers(0, 7, (6, 5))
TABLE, MAP = floats(7, 7), floats(6, 2, 3, 5)


def log_softmax(logits, axis=-1):
    return logits - np.logaddexp.reduce(logits, axis, keepdims=True)


def language_model():
    return parse("(int64[N,L] input_ids) => (float[N,L,7] y) { y = Gather(table, input_ids) }", table=TABLE)


def segmenter(ending="y = Identity(c)"):
    return parse(f"(float[N,2,3,5] x) => (float[N,4,3,5] y) {{ c = Conv(x, w) {ending} }}", w=(4, 2, 1, 1))


def first_epoch(model, data, **options):
    report = tracefold.train(model, data, lr=0, validation=data, **options).report
    assert report["verified"] == "passed"
    assert report["losses"][0] == pytest.approx(report["epochs"][-1]["validation_loss"], 1e-5)
    return report["losses"][0], report["epochs"][-1]["validation_accuracy"]


def test_shifted_labels():
    target = np.where(np.arange(5) < 4, TOKENS, -100)
    logits, following = TABLE[TOKENS[:, :3]], TOKENS[:, 1:4]
    loss = -np.take_along_axis(log_softmax(logits), following[..., None], -1).mean()
    got = first_epoch(language_model(), {"input_ids": TOKENS, "target": target}, shift_labels=True)
    assert got == pytest.approx((loss, (logits.argmax(-1) == following).mean()), 1e-5)


def test_a_target_that_equals_the_tokens_is_shifted():
    def report(target, **options):
        return tracefold.train(language_model(), {"input_ids": TOKENS, "target": target}, **options).report

    labels = np.where(TOKENS > 1, TOKENS, -100)
    assert report(labels)["losses"] == report(labels, shift_labels=True)["losses"]
    assert not report(labels, loss="cross-entropy", shift_labels=False)["shift_labels"]
    assert not report(np.roll(TOKENS, 1), loss="cross-entropy")["shift_labels"]


@pytest.mark.parametrize("ending", ["y = Identity(c)", "y = Softmax<axis=1>(c)"])
@pytest.mark.parametrize("soft", [False, True])
def test_classes_on_another_axis(ending, soft):
    [logits], labels = run(segmenter(), {"x": MAP}), np.arange(90).reshape(6, 3, 5) % 4
    shares = np.moveaxis(np.eye(4)[labels], -1, 1) * (0.8 if soft else 1) + (0.05 if soft else 0)
    got = first_epoch(segmenter(ending), {"x": MAP, "target": shares if soft else labels}, class_axis=1)
    expected = -(log_softmax(logits, 1) * shares).sum(1).mean(), (logits.argmax(1) == labels).mean()
    assert got == pytest.approx(expected, 1e-5)


def test_the_error_names_the_class_axis():
    with pytest.raises(tracefold.TracefoldError, match="--class-axis 1"):
        tracefold.train(segmenter(), {"x": MAP, "target": np.zeros((6, 3, 5), int)}, loss="cross-entropy")


def test_class_indices_saved_as_floats_stay_indices():
    data = {"input_ids": TOKENS, "target": np.roll(TOKENS, 1)}
    as_floats = data | {"target": data["target"].astype(float)}
    losses = [first_epoch(language_model(), each, loss="cross-entropy") for each in (data, as_floats)]
    assert losses[0] == losses[1]


def test_statistics_follow_the_batches():
    text = "(float[N,2,3,5] x) => (float[N,2,3,5] y) { y = BatchNormalization(x, ones, zeros, zeros, ones) }"
    model = parse(text, ones=np.ones(2, np.float32), zeros=np.zeros(2, np.float32))
    x = 3 * MAP + 1
    data = {"x": x, "target": np.zeros_like(x)}
    result = tracefold.train(model, data, lr=0, epochs=2, update_statistics=True, validation=data)
    assert result.report["losses"] == pytest.approx([1, 1], 1e-4)
    stored, [node] = weights(result.model), result.model.graph.node
    np.testing.assert_allclose(stored[node.input[3]], 0.19 * x.mean((0, 2, 3)), 1e-5)
    np.testing.assert_allclose(stored[node.input[4]], 0.81 + 0.19 * x.var((0, 2, 3), ddof=1), 1e-5)
    loss = np.mean(run(result.model, {"x": x})[0] ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-5)
    assert node.input[3] in tracefold.optimize(model, train=True, update_statistics=True, verify=True).state
    with pytest.raises(tracefold.TracefoldError, match="found no BatchNormalization"):
        tracefold.optimize(segmenter(), train=True, update_statistics=True)
