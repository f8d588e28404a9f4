"""Fine-tunes as `train` writes them, served through --base and gated in CI."""

import logging
from pathlib import Path

import numpy as np
import pytest

import tracefold
from calls import Call, changed, low_rank
from support import assert_same, floats, parse, run, save, weights

TEXT = "(float[N,S,32] x) => (float[N,S,32] y) { h = MatMul(x, w) s = Shape(h) r = Reshape(h, s) y = Tanh(r) }"
BASE = parse(TEXT, w=floats(32, 32) / 6)
DATA = {"x": floats(8, 3, 32), "target": np.arange(8) % 3}


def tuned(head=3, **options):
    return tracefold.train(
        BASE, DATA, head=head, pool="mean", optimizer="adam", epochs=3, verify=False, **options
    ).model


@pytest.fixture
def served(cli, tmp_path):
    return lambda models, *flags: Call(cli, tmp_path, models, "--base", save(BASE, "base.onnx"), *flags)


@pytest.mark.parametrize("order", [1, -1])
def test_a_head_alone_and_lora_share_one_program(served, order):
    call = served([tuned(lora=2), tuned(trainable="head.*")][::order])
    assert (call.compiles, [entry["notes"] for entry in call.entries]) == (1, [[], []])
    assert_same(weights(BASE)["w"], weights(call.program())["w"])


def test_heads_alone_fit_their_base(served):
    call = served([tuned(trainable="head.*", seed=seed) for seed in (1, 2)])
    assert (call.compiles, [entry["notes"] for entry in call.entries]) == (1, [[], []])


def test_a_head_of_another_size_is_named_as_the_reason(served):
    assert (
        "`head.weight` changed shape from [3,32] to [4,32]"
        in served([tuned(3, lora=2), tuned(4, lora=2)]).entries[1]["reason"]
    )


def test_no_head_is_the_default_of_an_adapter_program(served):
    call = served([tuned(lora=2, seed=seed) for seed in (1, 2)], "--feeds-format", "adapter")
    assert weights(call.program())["head.weight"].size == 0


@pytest.mark.parametrize("flags", [[], ["--fold-feeds"], ["--promote-input", "w"]])
def test_an_adapter_program_that_is_fed_nothing_is_the_base(cli, tmp_path, flags):
    base = parse(
        "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, w) t = Transpose(v) y = MatMul(h, t) }",
        w=(32, 32),
        v=(32, 32),
    )
    models = [changed(base, w=low_rank((32, 32), 2, seed), v=floats(32, 32, seed=seed)) for seed in (1, 2)]
    call = Call(cli, tmp_path, models, "--base", save(base, "base.onnx"), "--feeds-format", "adapter", *flags)
    assert call.compiles == 1
    assert "with its defaults it agrees with base.onnx" in call.entries[1]["verification"]
    assert_same(run(base, {"x": floats(2, 32)}), run(call.path(0), {"x": floats(2, 32)}), 1e-5)


def test_a_scalar_with_a_default_goes_into_an_adapter(cli, tmp_path):
    models = [
        parse("(float[2,4] x, float heat) => (float[2,4] y) { y = Div(x, heat) }", heat=heat) for heat in (0.5, 0.7)
    ]
    call = Call(cli, tmp_path, models, "--promote", "--feeds-format", "adapter")
    assert (call.compiles, call.shapes(1)) == (1, {"heat": (1,)})


def test_factors_that_lose_the_second_models_column_are_not_used(cli, tmp_path):
    w = floats(32, 32) / 5
    w[:, 3] *= 1e5
    first, second = w.copy(), w.copy()
    first[:, 5] += floats(32, seed=1) / 10
    second[:, 3] = floats(32, seed=2) / 5
    base, *models = (
        parse("(float[4,32] x) => (float[4,32] y) { a = MatMul(x, w) y = Tanh(a) }", w=each)
        for each in (w, first, second)
    )
    Call(cli, tmp_path, models, "--base", save(base, "base.onnx"), rtol=1e-4)


@pytest.mark.parametrize("flags", [["--promote"], ["--base", "base.onnx"], ["--promote-shapes"]])
def test_each_flag_that_promotes_uses_the_history_of_the_environment(cli, monkeypatch, flags):
    monkeypatch.setenv("TRACEFOLD_HISTORY", "h.db")
    save(BASE, "base.onnx")
    for compiles in (1, 0):
        cli("optimize", save(changed(BASE, w=low_rank((32, 32), 2, 1)), "t.onnx"), *flags, "--max-compiles", compiles)


def test_a_failed_gate_lists_its_reasons_in_markdown(cli):
    cli("optimize", save(BASE, "m.onnx"), "--max-compiles", 0, "--report", "r.md", status=3)
    assert (
        "**Failed:** 1 compile, and --max-compiles is 0:\n\n"
        "## What changed in m.onnx\n\n- first model of this structure\n" in Path("r.md").read_text()
    )


@pytest.mark.parametrize(
    ("flags", "suggested"),
    [(["--promote"], ["fold_feeds"]), (["--promote", "--no-fold"], []), (["--promote", "--fold-feeds"], [])],
)
def test_a_flag_is_suggested_only_if_it_can_be_added(cli, tmp_path, flags, suggested):
    text = "(float[N,4] x) => (float[N,4] y) { n = Neg(w) y = Add(x, n) }"
    call = Call(cli, tmp_path, [parse(text, w=floats(4, seed=seed)) for seed in (1, 2)], *flags)
    assert [event["code"] for event in call.report["events"]] == suggested


def test_the_library_logs_the_warnings_that_the_command_prints(cli, caplog):
    model = parse(
        "(float[N,4] x) => (float[N,4] y) { h = MatMul(x, w) y = vendor.Post(h) }", domains=["vendor"], w=(4, 4)
    )
    printed = cli("optimize", save(model, "m.onnx"), "--float16", "-q").stderr.splitlines()
    caplog.clear()
    with caplog.at_level(logging.WARNING, "tracefold"):
        tracefold.optimize("m.onnx", float16=True)
    assert [f"warning: {message}" for message in caplog.messages] == printed
    assert "not verified" in printed[0]
