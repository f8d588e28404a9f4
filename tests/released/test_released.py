"""Files that earlier releases stored still open whole. Each folder here is from one release, and never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import released_models as models
import tracefold
from released_models import DATA, LINEAR, TRAINING
from support import SAMPLES, assert_same, entry, floats, run, save, weights


def stored(folder):
    @pytest.fixture
    def copy():
        shutil.copytree(Path(__file__).parent / folder, ".", dirs_exist_ok=True)

    return copy


v1, v2 = stored("v1"), stored("v2")


def test_a_history_of_the_first_two_update_samples_goes_on(cli, v1):
    [structure] = json.loads(cli("history", "show", "history.db", "--json").stdout)["structures"]
    assert (structure["models"], structure["promoted"], len(structure["programs"])) == (2, ["lr"], 2)
    assert entry(tracefold.optimize(SAMPLES / "update_1.onnx", history="history.db"))["promoted"] == ["lr"]


def test_the_feeds_of_the_second_update_sample_load(v1):
    assert tracefold.load_feeds("update_1.feeds.npz") == {"lr": np.float32(0.09)}


def test_a_checkpoint_after_two_epochs_resumes(v1):
    resumed = tracefold.train(LINEAR, DATA, epochs=3, checkpoint="checkpoint.npz", resume=True, **TRAINING)
    unbroken = tracefold.train(LINEAR, DATA, epochs=3, **TRAINING)
    assert resumed.report["resumed_at"] == 4
    np.testing.assert_allclose(resumed.report["losses"], unbroken.report["losses"], 1e-5)
    np.testing.assert_allclose(weights(resumed.model)["w"], weights(unbroken.model)["w"], 1e-5)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (models.fine_tune(3), {"base": "base.onnx"}),
        (models.export(5), {"promote_shapes": True}),
        (models.regressor(3), {}),
    ],
    ids=["base", "sizes", "attributes"],
)
def test_the_plans_of_a_history_spare_a_new_variant_its_compile(v2, model, options):
    save(models.BASE, "base.onnx")
    result = tracefold.optimize(model, history="history.db", max_compiles=0, **options)
    assert entry(result)["reason"] == "the history has this program"


@pytest.mark.parametrize("feeds", ["npz.feeds.npz", "safetensors.feeds.safetensors", "adapter.onnx_adapter"])
def test_feeds_make_their_program_the_fine_tune(v2, feeds):
    x, program = {"x": floats(3, 24)}, f"{feeds.partition('.')[0]}.onnx"
    expected = run(models.fine_tune(1), x)
    assert_same(expected, run(program, x | tracefold.load_feeds(feeds)), 1e-5)
    again = tracefold.optimize(program, "again.onnx")
    assert_same(expected, run("again.onnx", x | tracefold.load_feeds(entry(again)["feeds"])), 1e-5)


@pytest.mark.parametrize(("name", "options"), [("npz", {}), ("net", {"train": True})])
def test_a_stored_result_is_replaced_with_its_side_files(v2, name, options):
    tracefold.optimize(LINEAR, f"{name}.onnx", promote_input="b", **options)
    assert list(tracefold.load_feeds(f"{name}.feeds.npz")) == ["b"]


def test_a_stored_state_is_baked_into_its_model(v2):
    baked = tracefold.optimize("net.onnx", bake="net.state.npz")
    assert_same(run(LINEAR, {"x": DATA["x"]}), run(baked.model, {"x": DATA["x"]}), 1e-6)


RUNS = {
    "best": (LINEAR, DATA, {"validation": models.HELD_OUT, "keep_best": True}, 1e-5),
    "lora": (LINEAR, DATA, {"lora": 1}, 1e-5),
    "untied": (models.SIAMESE, models.PAIRS, {}, 1e-5),
    "transposed": (models.TIED_TABLE, models.TOKENS, {"shift_labels": True}, 1e-5),
    "float16": (models.HALF, DATA, {}, 1e-2),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_goes_on_as_its_own_release_would_have(v2, report, name):
    model, data, options, rtol = RUNS[name]
    checkpoint = f"{name}.checkpoint.npz"
    resumed = tracefold.train(model, data, epochs=3, checkpoint=checkpoint, resume=True, **options, **TRAINING)
    assert resumed.report["resumed_at"] > 0
    np.testing.assert_allclose(resumed.report["losses"], report("unbroken_losses.json")[name], rtol)
