import math
import os
from pathlib import Path

import numpy as np
import pytest

import tracefold
from support import assert_same, floats, parse, save, weights
from tracefold import TracefoldError

DATA = {"x": floats(40, 3), "target": floats(40, 2, seed=1)}


def linear():
    return parse("(float[N,3] x) => (float[N,2] y) { y = Gemm(x, w, b) }", w=(3, 2), b=(2,))


def train(data=DATA, *arguments, **options):
    return tracefold.train(linear(), data, *arguments, **{"verify": False, "batch_size": 10} | options)


def shard(index, count=10):
    return {name: array[index * count :][:count] for name, array in DATA.items()}


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", lambda t: 1), ("linear", lambda t: 1 - t), ("cosine", lambda t: (1 + math.cos(math.pi * t)) / 2)],
)
def test_schedules(schedule, after_warmup):
    def rate(step):
        return 0.1 * (step / 3 if step < 3 else after_warmup((step - 3) / 5))

    scheduled = train(epochs=2, lr=0.1, schedule=schedule, warmup=3)
    assert_same(weights(train(epochs=2, lr=rate).model)["w"], weights(scheduled.model)["w"], 1e-6)
    assert scheduled.report["sessions"] == 1


def stop_at(step):
    def on_step(done, total, loss):
        if done == step:
            raise StopIteration

    return on_step


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("data", [DATA, [shard(0, 25), shard(1, 25)], lambda: map(shard, range(4))])
def test_a_stopped_run_writes_its_model_and_resumes(data, step):
    settings = {"epochs": 3, "optimizer": "adam", "schedule": "cosine", "checkpoint": "c.npz"}
    report = train(data, "t.onnx", on_step=stop_at(step), **settings).report
    assert (report["steps"], report["stopped"], os.path.exists("t.onnx")) == (step, "on_step", True)
    assert train(data, resume=True, **settings).model == train(data, **settings | {"checkpoint": None}).model


def test_a_resumed_run_may_change_its_step_size():
    train(checkpoint="c.npz", lr=0.1)
    resumed = train(checkpoint="c.npz", resume=True, epochs=2, lr=0.01)
    assert resumed.model == train(epochs=2, lr=lambda step: 0.1 if step < 4 else 0.01).model


def test_the_best_epoch_is_kept_across_a_resume():
    def rate(step):
        return 0.1 if step < 8 else 1.5  # From the third epoch on the loss grows.

    settings = {"lr": rate, "validation": DATA, "keep_best": True, "patience": 2, "checkpoint": "c.npz"}
    train(epochs=3, **settings)
    result = train(DATA, "t.onnx", epochs=9, resume=True, report="r.md", **settings)
    assert "- Epoch kept: 2" in Path("r.md").read_text()
    assert (result.report["best_epoch"], result.report["steps"], result.report["stopped"]) == (2, 16, "patience")
    assert result.model == train(epochs=2, lr=rate).model
    with pytest.raises(tracefold.OptionError, match="need --validation"):
        train(keep_best=True)


def test_the_untuned_model_is_kept_if_no_epoch_is_better():
    start = weights(linear())
    held = {"x": DATA["x"], "target": DATA["x"] @ start["w"] + start["b"]}
    [note] = train(validation=held).report["notes"]
    assert "raised the validation loss" in note
    settings = {"validation": held, "keep_best": True, "patience": 2, "checkpoint": "c.npz"}
    train(**settings)
    result = train(epochs=9, resume=True, **settings)
    assert (result.report["best_epoch"], [each["epoch"] for each in result.report["epochs"]]) == (0, [0, 1, 2])
    assert_same(list(start.values()), list(weights(result.model).values()))


def test_every_form_of_data_gives_each_example_once(cli, report):
    os.mkdir("shards"), os.mkdir("columns")
    for index in range(3):
        np.savez(f"shards/{index}.npz", **shard(index, 15))
    for name, array in DATA.items():
        np.save(f"columns/{name}.npy", array.astype(np.float64))
    whole = train(lr=0, validation=DATA).report["epochs"][0]["validation_loss"]
    for data in (["shards"], ["columns"], ["shards/0.npz", "shards/[12].npz"]):
        flags = [word for path in data for word in ("--data", path, "--validation", path)]
        cli("train", save(linear(), "m.onnx"), *flags, "--lr", 0, "--batch-size", 5, "--threads", 1, "-o", "t.onnx")
        written = report("t.report.json")
        assert (written["examples"], written["steps"]) == (40, 8)
        assert [written["epochs"][1][key] for key in ("loss", "validation_loss")] == pytest.approx([whole] * 2, 1e-5)
    assert train("columns").model == train().model


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": DATA["x"]}, "has no array for the input 'target'"),
        (DATA | {"x": floats(40, 4)}, r"'x' has the shape \[40, 4\]"),
        (DATA | {"target": DATA["target"] * np.nan}, "'target' holds the label nan"),
    ],
)
def test_a_bad_shard_is_named_with_its_array(bad, message):
    np.savez("a.npz", **DATA), np.savez("b.npz", **bad)
    with pytest.raises(TracefoldError, match=f"b.npz: {message}"):
        train(["a.npz", "b.npz"])
    np.savez("b.npz", **DATA)
    with pytest.raises(TracefoldError, match=f"b.npz: {message}.*--resume"):
        train(["a.npz", "b.npz"], "t.onnx", epochs=2, on_step=lambda *_: np.savez("b.npz", **bad))
    np.savez("b.npz", **DATA)
    assert train(["a.npz", "b.npz"], "t.onnx", epochs=2, resume=True).model == train(["a.npz", "b.npz"], epochs=2).model
    with pytest.raises(TracefoldError, match=f"batch 2 of the data: {message}.*--resume"):
        train(lambda: [DATA, bad], "u.onnx")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([DATA]), "a function that returns"),
        ([], "is an empty list"),
        (list, "gave no batch"),
        (".", "holds no"),
    ],
)
def test_what_is_no_data(data, message):
    with pytest.raises(TracefoldError, match=message):
        train(data)


def test_a_missing_provider():
    with pytest.raises(TracefoldError, match="has no execution provider 'abacus'"):
        train(provider="abacus")


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "adam", "weight_decay": 0.1, "clip_norm": 0.5},
        {"optimizer": "adamw", "weight_decay": 0.1},
    ],
)
def test_updates_in_place_are_those_of_the_step(monkeypatch, options):
    settings = {"epochs": 2, "lr": 0.05, "validation": DATA, "checkpoint": "c.npz", **options}
    train(**settings)
    expected = dict(np.load("c.npz"))
    os.remove("c.npz")
    monkeypatch.setattr("tracefold.training.in_place._LEAST_VALUES", 0)
    monkeypatch.setattr("tracefold.training.in_place._BLOCK", 4)
    train(on_step=stop_at(3), **settings)
    train(resume=True, **settings)
    for name, array in np.load("c.npz").items():
        if array.dtype.kind != "U":
            assert_same(expected[name], array, 1e-5)
