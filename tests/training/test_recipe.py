"""What `train` picks by itself, accumulated gradients, and weights for classes."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run, weights

X = floats(50, 3)
DATA = {"x": X, "target": (X[:, 0] > 0.8).astype(int)}


def net(dtype="float"):
    graph = f"({dtype}[N,3] x) => ({dtype}[N,2] y) {{ h = MatMul(x, w) t = Tanh(h) y = Gemm(t, v, b) }}"
    arrays = {"w": floats(3, 8), "v": floats(8, 2, seed=1), "b": floats(2)}
    return parse(graph, **{name: array.astype("e" if dtype == "float16" else "f") for name, array in arrays.items()})


def assert_same_weights(one, other, tolerance=1e-5):
    for name, array in weights(one.model).items():
        np.testing.assert_allclose(array, weights(other.model)[name], atol=tolerance)


def test_the_recipe_learns_and_can_be_typed_out():
    result = tracefold.train(net(), DATA, batch_size=8)
    assert tracefold.evaluate(result.model, DATA)["loss"] < tracefold.evaluate(net(), DATA)["loss"] / 2
    typed = tracefold.train(net(), DATA, batch_size=8, **result.report["picked"])
    assert (typed.model, typed.report["picked"]) == (result.model, {})


@pytest.mark.parametrize("flag", [{"optimizer": "sgd"}, {"lr": 0.01}, {"momentum": 0.0}])
def test_a_flag_about_the_optimizer_turns_the_recipe_off(flag):
    report = tracefold.train(net(), DATA, **flag).report
    assert (report["optimizer"], report["steps"], report["picked"]) == ("sgd", 2, {})


@pytest.mark.parametrize("batch_size", [1, 8, 25, 50])
def test_a_single_epoch_of_the_recipe_lowers_the_loss(batch_size):
    before, after = tracefold.train(net(), DATA, validation=DATA, epochs=1, batch_size=batch_size).report["epochs"]
    assert after["validation_loss"] < before["validation_loss"]


def test_a_resumed_run_takes_the_recipe_from_its_checkpoint(monkeypatch):
    def stop(done, total, loss):
        if done == 10:
            raise StopIteration

    options = {"batch_size": 4, "accumulate": 2, "validation": 0.2, "class_weights": "balanced"}
    unbroken = tracefold.train(net(), DATA, **options)
    assert unbroken.report["picked"]["schedule"] == "linear"
    tracefold.train(net(), DATA, checkpoint="c.npz", on_step=stop, **options)
    monkeypatch.delattr("tracefold.training.recipe.pick")
    assert tracefold.train(net(), DATA, checkpoint="c.npz", resume=True, **options).model == unbroken.model


def test_a_run_with_its_own_epochs_can_be_extended():
    tracefold.train(net(), DATA, batch_size=8, epochs=1, checkpoint="c.npz")
    extended = tracefold.train(net(), DATA, batch_size=8, epochs=20, checkpoint="c.npz", resume=True)
    assert extended.model == tracefold.train(net(), DATA, batch_size=8, epochs=20).model


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "adamw", "clip_norm": 0.1},
        {"lr": 0.1, "class_weights": "balanced"},
        {"lr": 0.1, "promote": False},
        {},
    ],
)
def test_accumulating_equals_a_larger_batch(options):
    data = DATA | {"target": np.where(np.arange(50) % 7, DATA["target"], -100)}
    large = tracefold.train(net(), data, batch_size=12, epochs=2, **options)
    small = tracefold.train(net(), data, batch_size=4, accumulate=3, epochs=2, **options)
    np.testing.assert_allclose(small.report["losses"], large.report["losses"], 1e-5)
    assert_same_weights(small, large)


def test_accumulating_in_float16_and_from_a_function():
    def batches():
        return ({name: array[start : start + 10] for name, array in DATA.items()} for start in range(0, 50, 10))

    small = tracefold.train(net("float16"), batches, accumulate=5, lr=0.1, epochs=3)
    assert_same_weights(small, tracefold.train(net(), DATA, batch_size=50, lr=0.1, epochs=3), 3e-3)


def test_balanced_weights_give_the_mean_over_the_classes():
    [logits], target = run(net(), {"x": X}), DATA["target"]
    losses = np.logaddexp(*logits.T) - logits[range(50), target]
    report = tracefold.train(net(), DATA, class_weights="balanced", batch_size=50, lr=0.1).report
    assert report["losses"] == [pytest.approx((losses[target == 0].mean() + losses[target == 1].mean()) / 2, 1e-5)]
    assert report["class_weights"] == pytest.approx(25 / np.bincount(target))


def test_a_run_that_learns_nothing_says_so():
    data = {"x": np.zeros((50, 3)), "target": DATA["target"]}
    assert "always naming the commonest class" in tracefold.train(net(), data, validation=0.2).report["notes"][-1]
