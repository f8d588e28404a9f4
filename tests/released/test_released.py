"""Files that earlier releases stored still open whole. Each folder here is a format version, and never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracefold
from support import SAMPLES, entry, floats, parse, weights

LINEAR = parse("(float[N,3] x) => (float[N,2] y) { m = MatMul(x, w) y = Add(m, b) }", w=(3, 2), b=(2,))
DATA = {"x": floats(8, 3), "target": floats(8, 2)}
TRAINING = {"optimizer": "adamw", "batch_size": 4, "lr_decay": 0.9, "verify": False}


@pytest.fixture(autouse=True, params=["v1"])
def _with_stored_files(request):
    shutil.copytree(Path(__file__).parent / request.param, ".", dirs_exist_ok=True)


def test_a_history_of_the_first_two_update_samples_goes_on(cli):
    [structure] = json.loads(cli("history", "show", "history.db", "--json").stdout)["structures"]
    assert (structure["models"], structure["promoted"], len(structure["programs"])) == (2, ["lr"], 2)
    assert entry(tracefold.optimize(SAMPLES / "update_1.onnx", history="history.db"))["promoted"] == ["lr"]


def test_the_feeds_of_the_second_update_sample_load():
    assert tracefold.load_feeds("update_1.feeds.npz") == {"lr": np.float32(0.09)}


def test_a_checkpoint_after_two_epochs_resumes():
    resumed = tracefold.train(LINEAR, DATA, epochs=3, checkpoint="checkpoint.npz", resume=True, **TRAINING)
    unbroken = tracefold.train(LINEAR, DATA, epochs=3, **TRAINING)
    assert resumed.report["resumed_at"] == 4
    np.testing.assert_allclose(resumed.report["losses"], unbroken.report["losses"], 1e-5)
    np.testing.assert_allclose(weights(resumed.model)["w"], weights(unbroken.model)["w"], 1e-5)
