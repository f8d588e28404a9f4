"""Every two features work together, unless they contradict each other."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import onnx
import pytest

from calls import changed, low_rank
from support import assert_same, floats, parse, run, save, weights
from tracefold import load_feeds

TEXT = """(float[{n},2,8] x, float gain) => (float[{n},6] y, float[{n},16] hidden) {{
    flat = Reshape(x, rows) m = MatMul(flat, w) normal = BatchNormalization(m, scale, shift, mean, variance)
    hidden = Relu(normal) scaled = Mul(hidden, gain) vt = Transpose(v) p = MatMul(scaled, vt) y = Add(p, b) }}"""
LAST_PRODUCT = "p = MatMul(scaled, vt)"
FOR_TWO_POSITIONS = "r = Unsqueeze(scaled, one) s = Neg(r) two = Concat<axis=1>(r, s) p = MatMul(two, vt)"
FEATURES = {
    "cut": ["--keep-output", "y"],
    "bake": ["--bake", "gain=0.5"],
    "opset up": ["--opset", "21"],
    "opset down": ["--opset", "15"],
    "ir version": ["--ir-version", "10"],
    "float16": ["--float16"],
    "int8": ["--weights", "int8"],
    "dynamic batch": ["--dynamic-batch"],
    "promote shapes": ["--promote-shapes"],
    "promote input": ["--promote-input", "shift"],
    "base": ["--base", "base.onnx"],
    "fold feeds": ["--fold-feeds"],
    "adapter": ["--feeds-format", "adapter"],
    "safetensors": ["--feeds-format", "safetensors"],
    "history": ["--history", "history.db"],
    "train": ["--train"],
    "lora": ["--train", "--lora", "2"],
    "statistics": ["--train", "--update-statistics"],
    "copies": ["--insert-constants"],
    "backend": ["--backend", "iree"],
    "last token": ["--last-token"],
    "no fold": ["--no-fold"],
    "files": ["--external-data", "--write-shapes", "--strip-metadata"],
}
TRAINING = {"train", "lora", "statistics"}
REFUSED = {
    frozenset(["int8", "opset down"]): "--weights needs opset 21",
    **{frozenset(["base", name]): "--base does not go with --train" for name in TRAINING},
    **{frozenset(["last token", name]): "--last-token contradicts --train" for name in TRAINING},
    frozenset(["backend", "opset down"]): "--backend iree needs --opset 17 or later",
    frozenset(["backend", "adapter"]): "contradicts --backend iree",
    frozenset(["fold feeds", "no fold"]): "--fold-feeds contradicts --no-fold",
}
ONE_FLAG_TWICE = [{"opset up", "opset down"}, {"adapter", "safetensors"}]
LOSSY = {"float16": 2e-2, "int8": 2e-2}


def export(batch, seed=None, has_positions=False):
    """Return a static export. With a seed it is a fine-tune, with a low-rank change and another bias."""
    statistics = {"scale": (16,), "shift": (16,), "mean": (16,), "variance": 1 + np.abs(floats(16))}
    text, stored = TEXT.format(n=batch), {"w": floats(16, 16) / 4, "v": (6, 16), "b": (6,)}
    if has_positions:
        text, stored["one"] = text.replace(",6] y", ",2,6] y").replace(LAST_PRODUCT, FOR_TWO_POSITIONS), [1]
    base = parse(text, rows=[batch, 16], **stored, **statistics)
    return base if seed is None else changed(base, w=low_rank((16, 16), 2, seed), b=floats(6, seed=seed))


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(set(two), marks=[pytest.mark.slow] * ("backend" in two))
        for two in combinations(FEATURES, 2)
        if set(two) not in ONE_FLAG_TWICE
    ],
    ids=lambda pair: " + ".join(sorted(pair)),
)
def test_two_fine_tunes_become_one_verified_program(cli, pair):
    batches = (2, 3) if "promote shapes" in pair else (2, 2)
    is_cut = "last token" in pair
    models = [export(batch, seed, is_cut) for seed, batch in enumerate(batches, start=1)]
    save(export(2, has_positions=is_cut), "base.onnx")
    flags = [flag for name in sorted(pair) for flag in FEATURES[name]]
    command = ["optimize", save(models[0], "a.onnx"), save(models[1], "b.onnx"), "--promote", "-o", "out", "-q", *flags]
    if refusal := REFUSED.get(frozenset(pair)):
        assert refusal in cli(*command, status=2).stderr
        return
    cli(*command, "--verify")
    report = json.loads(Path("out/report.json").read_text())
    assert report["compiles"]["after"] == 1
    for model, batch, entry in zip(models, batches, report["models"], strict=True):
        assert [note for note in entry["notes"] if "verification" in note] == []
        onnx.checker.check_model(f"out/{entry['output']}")
        feed = {"x": floats(batch, 2, 8), "gain": np.array(0.5, np.float32)}
        taken = {name: array for name, array in feed.items() if name != "gain" or "bake" not in pair}
        got = run(f"out/{entry['output']}", taken | (load_feeds(f"out/{entry['feeds']}") if entry["feeds"] else {}))
        y, hidden = run(model, feed)
        assert_same([y[:, -1:] if is_cut else y, hidden][: len(got)], got, max(LOSSY.get(name, 1e-5) for name in pair))


@pytest.mark.parametrize("name", ["cut", "bake", "opset up", "opset down", "dynamic batch"])
def test_train_and_inspect_take_the_edits_of_optimize(cli, name):
    path, flags = save(export(2), "m.onnx"), FEATURES[name]
    gain = {} if name == "bake" else {"gain": np.float32(0.5)}
    np.savez("d.npz", x=floats(4, 2, 8), target=floats(4, 6), **gain)
    cli("optimize", path, "-o", "optimized.onnx", *flags)
    cli("train", path, "--data", "d.npz", "-o", "tuned.onnx", *flags)
    optimized, tuned = onnx.load("optimized.onnx"), onnx.load("tuned.onnx")
    assert (tuned.graph.input, tuned.graph.output) == (optimized.graph.input, optimized.graph.output)
    assert tuned.opset_import == optimized.opset_import
    assert not np.array_equal(weights(tuned)["w"], weights(export(2))["w"])

    def interface(*arguments):
        return cli("inspect", *arguments, "--format", "summary").stdout.partition("opsets:")[2].partition("ops (")[0]

    assert interface(path, *flags) == interface("optimized.onnx")
