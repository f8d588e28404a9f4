import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_digits

import tracefold
from support import COMMAND, SAMPLES, floats, parse, run, save, weights
from tracefold import TracefoldError

NET = """(float[{0},3] x) => (float[{0},2] y) {{ h = Gemm(x, w1) r = Tanh(h) d = Dropout(r, ratio, on)
    y = Gemm(d, w2, b) }}"""
DATA = {"x": floats(50, 3), "target": np.arange(50) % 2}
SETTINGS = {
    "loss": "cross-entropy",
    "optimizer": "adam",
    "lr": 0.01,
    "lr_decay": 0.99,
    "batch_size": 8,
    "verify": False,
}


def net(batch="N", dropout=False):
    return parse(NET.format(batch), w1=(3, 8), w2=(8, 2), b=(2,), ratio=0.25, on=dropout)


def test_a_small_cnn_learns_digits_with_one_compile(cli, report, sessions_created):
    graph = """(float[N,1,8,8] image) => (float[N,10] logits) { a = Conv<pads=[1,1,1,1]>(image, w1, b1) b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2, b2) d = Relu(c) e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d) f = Flatten(e)
        logits = Gemm(f, w3, b3) }"""
    start = {"w1": floats(16, 1, 3, 3) * 0.4, "w2": floats(16, 16, 3, 3) * 0.1, "w3": floats(256, 10) * 0.05}
    model = parse(graph, b1=np.zeros(16, "f"), b2=np.zeros(16, "f"), b3=np.zeros(10, "f"), **start)
    digits = load_digits()
    images, labels, held = digits.images[:, None] / 16, digits.target.astype(np.int32), np.arange(1797) % 5 == 0
    np.savez("train.npz", image=images[~held], target=labels[~held])
    np.savez("held.npz", image=images[held], target=labels[held])
    flags = "--loss cross-entropy --optimizer adamw --lr 0.005 --lr-decay 0.998 --epochs 10 --validation held.npz"
    result = cli("train", save(model, "cnn.onnx"), "--data", "train.npz", "-o", "tuned.onnx", *flags.split())
    written = report("tuned.report.json")
    assert (written["sessions"], len(sessions_created), written["compiles"]["before"], len(written["losses"])) == (
        1,
        1,
        450,
        450,
    )
    assert "█" in result.stderr
    tuned = onnx.load("tuned.onnx")
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)
    logits = run(tuned, {"image": images[held].astype(np.float32)})[0]
    assert (logits.argmax(1) == labels[held]).mean() >= 0.95
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), labels[held]])
    assert written["epochs"][-1]["validation_loss"] == pytest.approx(loss, rel=1e-3)


def test_shared_biases_train_apart_or_together():
    data = {"image": floats(16, 1, 8, 8), "target": floats(16, 320, seed=1)}
    start = weights(SAMPLES / "shared_bias.onnx")
    for options, distinct in (({}, 8), ({"keep_tied": "bias*"}, 4)):
        tuned = tracefold.train(SAMPLES / "shared_bias.onnx", data, epochs=3, lr=0.1, **options).model
        biases = [weights(tuned)[node.input[2]] for node in tuned.graph.node[:8]]
        assert len({bias.tobytes() for bias in biases}) == distinct
        assert not any(np.array_equal(bias, start[f"bias{index // 2}"]) for index, bias in enumerate(biases))


def test_no_promote_compiles_every_step_size_to_the_same_end(sessions_created):
    baked = tracefold.train(net(), DATA, promote=False, **SETTINGS)
    assert baked.report["sessions"] == len(sessions_created) == 7
    np.testing.assert_allclose(baked.report["losses"], tracefold.train(net(), DATA, **SETTINGS).report["losses"], 1e-5)


def test_the_seed_decides_the_run():
    runs = [tracefold.train(net(dropout=True), DATA, seed=seed, **SETTINGS).model for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("stop", [3, 7, 10])
def test_resuming_gives_the_weights_of_an_unbroken_run(dropout, stop):
    def interrupt(done, total, loss):
        if done == stop:
            raise KeyboardInterrupt

    settings = SETTINGS | {"epochs": 3, "validation": DATA}
    whole = tracefold.train(net(dropout=dropout), DATA, **settings)
    with pytest.raises(KeyboardInterrupt, match=f"after step {stop}. Add --resume"):
        tracefold.train(net(dropout=dropout), DATA, "t.onnx", on_step=interrupt, **settings)
    assert os.listdir() == ["t.checkpoint.npz"]
    resumed = tracefold.train(net(dropout=dropout), DATA, "t.onnx", resume=True, **settings)
    assert onnx.load("t.onnx") == whole.model
    assert [resumed.report[key] for key in ("losses", "epochs")] == [whole.report[key] for key in ("losses", "epochs")]


def test_more_epochs_can_follow_a_finished_run_but_other_settings_cannot():
    tracefold.train(net(), DATA, checkpoint="c.npz", **SETTINGS)
    again = {"checkpoint": "c.npz", "resume": True, "epochs": 2}
    for model, data, changes, message in [
        (net(), DATA, {"clip_norm": 0.5}, "was made with --clip-norm None, not 0.5"),
        (net(), DATA | {"x": floats(50, 3, seed=1)}, {}, "another data set"),
        (net(dropout=True), DATA, {}, "another model"),
        (net(), DATA, {"freeze": "b"}, "other parameters"),
        (net(), DATA, {"checkpoint": "none.npz"}, "nothing to resume"),
    ]:
        with pytest.raises(TracefoldError, match=message):
            tracefold.train(model, data, **(SETTINGS | again | changes))
    assert (
        tracefold.train(net(), DATA, **(SETTINGS | again)).model
        == tracefold.train(net(), DATA, epochs=2, **SETTINGS).model
    )


def test_a_checkpoint_never_overwrites_another_kind_of_file():
    np.savez("data.npz", **DATA)
    with pytest.raises(TracefoldError, match="is not a tracefold checkpoint"):
        tracefold.train(net(), "data.npz", checkpoint="data.npz", **SETTINGS)


def test_ctrl_c_saves_a_checkpoint():
    np.savez("data.npz", **DATA)
    flags = "--data data.npz -o t.onnx --loss cross-entropy --epochs 999999 --checkpoint c.npz --no-verify"
    with subprocess.Popen(
        [*COMMAND, "train", save(net(), "m.onnx"), *flags.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not os.path.exists("c.npz"):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        message = process.stderr.read()
    assert (process.returncode, os.path.exists("t.onnx")) == (130, False)
    assert f"after step {len(np.load('c.npz')['tracefold.losses']):,}." in message


def test_a_nan_loss_stops_and_overwrites_nothing(cli):
    np.savez("data.npz", x=DATA["x"], target=floats(50, 2))
    arguments = [
        "train",
        save(net(), "m.onnx"),
        "--data",
        "data.npz",
        "-o",
        "t.onnx",
        "--checkpoint",
        "c.npz",
        "--batch-size",
        4,
    ]
    cli(*arguments, "--optimizer", "sgd")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "training stopped: the loss is" in cli(*arguments, "--resume", "--epochs", 2, "--lr", 1e20, status=1).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("changes", "loss", "message"),
    [
        ({"target": None, "targets": DATA["target"]}, "cross-entropy", "Did you mean 'target'"),
        ({"target": None}, "cross-entropy", "has no array for the input 'target'"),
        ({"x": floats(50, 4)}, "cross-entropy", r"'x' has the shape \[50, 4\]"),
        ({"x": floats(49, 3)}, "cross-entropy", "'target' has 50 examples, and 'x' has 49"),
        ({"x": floats(0, 3), "target": np.zeros(0, int)}, "cross-entropy", "has no examples"),
        ({"target": np.arange(50) % 3}, "cross-entropy", "label 2, which is out of range. Classes are 0 to 1"),
        ({"target": np.full(50, -1)}, "cross-entropy", "label -1"),
        ({"target": np.full(50, 0.5)}, "cross-entropy", "do not fit"),
        ({"target": np.full((50, 2), 2)}, "bce", "between 0 and 1"),
        ({"target": np.full((50, 2), np.nan)}, "mse", "Remove NaN"),
        ({}, "mse", r"'target' has the shape \[50\]"),
    ],
)
@pytest.mark.parametrize("role", ["data", "validation"])
def test_bad_data_is_refused_before_the_first_step(sessions_created, changes, loss, message, role):
    bad = {name: array for name, array in (DATA | changes).items() if array is not None}
    good = DATA if loss == "cross-entropy" else DATA | {"target": np.zeros((50, 2))}
    with pytest.raises(TracefoldError, match=message):
        tracefold.train(net(), output="t.onnx", loss=loss, **({"data": good} | {role: bad}))
    assert (sessions_created, os.listdir()) == ([], [])


def test_tokens_outside_the_vocabulary_are_refused():
    model = parse("(int64[N] ids) => (float[N,2] y) { y = Gather(table, ids) }", table=(5, 2))
    with pytest.raises(TracefoldError, match="'ids' holds 5, and indexes a table of 5 rows"):
        tracefold.train(model, {"ids": [0, 5], "target": np.zeros((2, 2))})


def test_a_fixed_batch_size_is_followed():
    result = tracefold.train(net(4), DATA, loss="cross-entropy", epochs=1).report
    assert (result["batch_size"], result["steps"], result["dropped_per_epoch"]) == (4, 13, 0)


@pytest.mark.parametrize("count", [3, 7])
def test_a_fixed_batch_size_leaves_no_example_out_of_training(count):
    model = parse("(int64[4] ids) => (float[4,1] y) { y = Gather(table, ids) }", table=(count, 1))
    tuned = tracefold.train(model, {"ids": np.arange(count), "target": np.full((count, 1), 9)}).model
    assert (weights(tuned)["table"] > weights(model)["table"]).all()
    assert tuned.graph.input == model.graph.input


@pytest.mark.parametrize("count", [3, 15])
@pytest.mark.parametrize("is_function", [False, True])
def test_a_fixed_batch_size_leaves_no_example_out_of_validation(count, is_function):
    held = {name: array[:count] for name, array in DATA.items()}
    batches = [{name: array[start : start + 8] for name, array in held.items()} for start in range(0, count, 8)]
    result = tracefold.train(net(8), DATA, validation=(lambda: batches) if is_function else held, **SETTINGS)
    [logits] = run(net(), {"x": held["x"]})
    loss = np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(count), held["target"]])
    assert result.report["epochs"][0] == {
        "epoch": 0,
        "loss": None,
        "validation_loss": pytest.approx(loss, 1e-5),
        "validation_accuracy": (logits.argmax(1) == held["target"]).mean(),
        "steps": 0,
    }


def test_a_checkpoint_is_not_replaced_without_resume():
    tracefold.train(net(), DATA, checkpoint="c.npz", **SETTINGS)
    before = Path("c.npz").read_bytes()
    with pytest.raises(TracefoldError, match=r"holds 7 steps of an earlier run\. Add --resume"):
        tracefold.train(net(), DATA, checkpoint="c.npz", **SETTINGS)
    assert Path("c.npz").read_bytes() == before


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_float16_parameters_add_up_updates_that_rounding_would_lose(optimizer):
    text = "({0}[N,2] x) => ({0}[N,2] y) {{ y = Mul(x, weight) }}"
    data, tuned = {"x": np.ones((2, 2)), "target": np.full((2, 2), 2)}, []
    for kind, dtype in (("float", np.float32), ("float16", np.float16)):
        model = parse(text.format(kind), weight=np.array([1, 1.5], dtype))
        tuned.append(weights(tracefold.train(model, data, optimizer=optimizer, lr=1e-4, epochs=200).model)["weight"])
    assert tuned[1].dtype == np.float16 and tuned[1][0] > 1.015
    np.testing.assert_allclose(tuned[1], tuned[0], atol=5e-4)


def test_another_batch_size_frees_the_fixed_one():
    freed = tracefold.train(net(4), DATA, **SETTINGS | {"verify": True})
    np.testing.assert_allclose(freed.report["losses"], tracefold.train(net(), DATA, **SETTINGS).report["losses"], 1e-5)
    mixing = parse("(float[4,3] x) => (float[4,2] y) { s = Softmax<axis=0>(x) y = MatMul(s, w) }", w=(3, 2))
    with pytest.raises(TracefoldError, match=r"takes exactly 4 examples at a time, not 8, .* mixes the examples"):
        tracefold.train(mixing, DATA, **SETTINGS)


def test_the_batch_axis_may_come_second_and_settings_are_passed_whole():
    graph = "(float[time,batch,3] x, float[1] gain) => (float[time,batch,3] y) { a = Mul(x, w) y = Mul(a, gain) }"
    x = floats(4, 20, 3)
    result = tracefold.train(
        parse(graph, w=(3,)), {"x": x, "gain": [2.0], "target": x}, epochs=30, batch_size=5, lr=0.1
    )
    np.testing.assert_allclose(weights(result.model)["w"], 0.5, 1e-3)


def test_random_draws_keep_their_distributions():
    graph = """(float[N,4] x) => (float[N,4] y) { n = RandomNormalLike<mean=1.0, scale=2.0>(x)
        u = RandomUniformLike<low=2.0, high=4.0>(x)
        f = Bernoulli(x) d = Dropout(x, half, on) y = Sum(n, u, f, d, bias) }"""
    data = {"x": np.full((9000, 4), 0.25), "target": np.full((9000, 4), 4.5)}  # the mean of the sum
    model = parse(graph, half=0.5, on=True, bias=np.zeros(4, "f"))
    [loss] = tracefold.train(model, data, batch_size=9000, epochs=1).report["losses"]
    assert loss == pytest.approx(4 + 1 / 3 + 3 / 16 + 1 / 16, rel=0.03)
