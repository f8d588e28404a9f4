"""--promote-shapes. Each model is a function of its sizes, so that it can be exported at any of them as the oracle."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import assert_same, feeds_for, floats, parse, run, save
from tracefold import TraceCache, load_feeds
from tracefold.variants.sizes import stored
from tracefold.variants.sizes.formulas import fit


def heads(n, length=6, seed=0, count=2):
    """Its head count equals a batch size, and its class token is repeated for each example."""
    text = f"""(float[{n},{length},8] x) => (float[{n},{(length + 1) * 8}] y) {{
        c = Concat<axis=1>(token, x) p = MatMul(c, w) h = Reshape(p, split) t = Transpose<perm=[0,2,1,3]>(h)
        m = Reshape(t, merged) s = Softmax(m) y = Reshape(s, flat) }}"""
    split, merged = [n, length + 1, count, 8 // count], [n * count, length + 1, 8 // count]
    constants = {"token": np.tile(floats(1, 1, 8, seed=seed), (n, 1, 1)), "w": floats(8, 8, seed=seed)}
    return parse(text, split=split, merged=merged, flat=[n, -1], **constants)


def causal(n, length, scale=1.0):
    text = f"""(float[{n},{length},4] x) => (float[{n},{length},{length}] y) {{
        t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) y = Add(s, bias) }}"""
    distance = np.arange(length)[:, None] - np.arange(length)
    return parse(text, bias=np.tile(scale * np.minimum(distance, 10), (n, 1, 1)).astype(np.float32))


def scaled_causal(n, length):
    return causal(n, length, 1 / length)


def boxes(height, width, scale=None):
    text = f"(float[1,4,{height},{width}] x) => (float[1,4] y) {{ p = GlobalMaxPool(x) f = Flatten(p) y = Mul(f, k) }}"
    return parse(text, k=np.float32(scale or [width, height, width, height]))


def per_pixel(height, width):
    return boxes(height, width, [1 / (height * width), 1, 2, 3])


def row_numbers(n, length):
    text = f"(float[{n},{length}] x) => (float[{n},{length}] y) {{ f = Reshape(x, flat) y = Gather(f, rows) }}"
    return parse(text, flat=[-1], rows=np.arange(n)[:, None] * length + np.arange(length))


def mean_by_divisor(n):
    text = f"(float[{n},3] x) => (float[1,3] y) {{ s = ReduceSum(x, axes) y = Mul(s, share) }}"
    return parse(text, axes=[0], share=1 / n)


def scaled_by_size(n):
    return parse(f"(float[{n},3] x) => (float[{n},3] y) {{ y = Mul(x, k) }}", k=float(n))


def across(n):
    return parse(f"(float[{n},3] x) => (float[{n},3] y) {{ y = Softmax<axis=0>(x) }}")


def unrolled(n):
    rows = " ".join(f"i{i} = Constant<value_ints=[{i}]>() g{i} = Gather(x, i{i}) r{i} = Relu(g{i})" for i in range(n))
    joined = ", ".join(f"r{i}" for i in range(n))
    return parse(f"(float[{n},3] x) => (float[{n},3] y) {{ {rows} y = Concat<axis=0>({joined}) }}")


def first_half(length):
    text = f"(float[1,{length}] x) => (float[1,{-(-length // 2)}] y) {{ y = Slice(x, s, e, a) }}"
    return parse(text, s=[0], e=[-(-length // 2)], a=[1])


def doubled(height, width):
    text = f"(float[1,1,{height},{width}] x) => (float[1,1,{2 * height},{2 * width}] y) {{ y = Resize(x, , , k) }}"
    return parse(text, k=[1, 1, 2 * height, 2 * width])


def folded_when_small(n):
    if n < 3:
        return parse(f"(float[{n},3] x) => (float[{n},3] y) {{ y = Add(x, e) }}", e=np.tile(floats(3), (n, 1)))
    return parse(f"(float[{n},3] x) => (float[{n},3] y) {{ e = Expand(c, k) y = Add(x, e) }}", c=(3,), k=[n, 3])


def with_branch(n):
    text = f"""(float[{n},4] x, bool c) => (float[{n},2,2] y) {{ y = If(c) <
        then_branch = a () => (float[{n},2,2] p) {{ p = Reshape(x, k) }},
        else_branch = b () => (float[{n},2,2] q) {{ q = Identity(zeros) }}> }}"""
    return parse(text, k=[n, 2, 2], zeros=np.zeros((n, 2, 2), np.float32))


@pytest.fixture
def promoted(cli, report):
    def promote(*models, flags=()):
        paths = [save(model, f"m{index}.onnx") for index, model in enumerate(models)]
        cli("optimize", *paths, "--promote-shapes", "--verify", "-o", "out/", *flags)
        return report("out/report.json")["models"]

    return promote


def outcome(entry, model, folder="out"):
    """Run a program, with the feeds of one export, at the sizes of another model. It must be right or fail."""
    feed = next(feeds_for(model))
    feeds = load_feeds(Path(folder, entry["feeds"])) if entry["feeds"] else {}
    try:
        got = run(Path(folder, entry["output"]), feed | feeds, optimized=True)
    except Exception as error:
        return "guarded" if "tracefold_guard" in str(error) else "fails"
    assert_same(run(model, feed), got, 1e-5)
    return "right"


@pytest.mark.parametrize(
    ("make", "exported", "others"),
    [
        (heads, [(2,), (3,)], {(1,): "right", (5,): "right", (2, 7): "fails"}),
        (heads, [(1,), (2,)], {(8,): "right"}),
        (heads, [(1, 6), (2, 6), (3, 6), (2, 4), (3, 9)], {(4, 3): "right", (1, 31): "right"}),
        (causal, [(2, 5), (3, 5)], {(7, 5): "right"}),
        (causal, [(2, 5), (3, 8)], {(4, 3): "right", (1, 8): "right", (2, 14): "fails"}),
        (scaled_causal, [(2, 5), (3, 8), (3, 5)], {(4, 5): "right", (2, 8): "fails"}),
        (scaled_causal, [(2, 5), (3, 8)], {(4, 5): "guarded"}),
        (boxes, [(6, 8), (12, 20), (12, 8)], {(10, 16): "guarded", (6, 16): "guarded"}),
        (lambda h, w: boxes(h, w, [w, 1, w, 1]), [(6, 8), (12, 20), (12, 8)], {(9, 8): "right", (6, 9): "fails"}),
        (per_pixel, [(6, 8), (8, 6), (9, 9)], {(6, 9): "guarded"}),
        (row_numbers, [(1, 5), (2, 5), (3, 8)], {(4, 11): "right"}),
        (mean_by_divisor, [(2,), (3,)], {(3,): "guarded", (5,): "guarded"}),
        (scaled_by_size, [(2,), (3,)], {(5,): "guarded"}),
        (across, [(2,), (3,)], {(5,): "right"}),
        (first_half, [(8,), (12,)], {(20,): "right", (9,): "guarded"}),
        (doubled, [(4, 4), (6, 6)], {(5, 5): "right", (4, 6): "guarded"}),
        (folded_when_small, [(2,), (3,)], {(1,): "right", (6,): "right"}),
        (with_branch, [(2,), (3,)], {(5,): "right"}),
    ],
)
def test_one_program_is_right_or_fails_loudly(promoted, make, exported, others):
    entries = promoted(*(make(*sizes) for sizes in exported))
    assert len({entry["output"] for entry in entries}) == 1
    onnx.checker.check_model(Path("out", entries[0]["output"]), full_check=True)
    for entry, sizes in zip(entries, exported, strict=True):
        assert outcome(entry, make(*sizes)) == "right"
    for sizes, expected in others.items():
        assert outcome(entries[0], make(*sizes)) in ({"fails", "guarded"} if expected == "fails" else {expected})


def test_an_unrolled_loop_keeps_a_program_for_each_size(promoted):
    first, second = promoted(unrolled(2), unrolled(3))
    assert (first["dynamic_axes"], second["dynamic_axes"], second["compiled"]) == ({}, {}, True)
    assert "@7_Gather and @8_Relu were added" in second["reason"]


@pytest.mark.parametrize("flags", [[], ["--fold-feeds"], ["--feeds-format", "safetensors"]])
def test_sizes_and_weights_vary_together(promoted, flags):
    entries = promoted(heads(2, seed=0), heads(3, seed=1), flags=flags)
    assert entries[0]["output"] == entries[1]["output"]
    assert [outcome(entries[1], heads(n, seed=1)) for n in (3, 5)] == ["right", "guarded"]


@pytest.mark.parametrize("flags", [[], ["--fold-feeds"]])
def test_weights_are_free_of_a_size_once_one_variant_is_exported_at_two(promoted, flags):
    entries = promoted(heads(2, seed=0), heads(3, seed=1), heads(3, seed=0), flags=flags)
    assert [outcome(entries[seed], heads(5, seed=seed)) for seed in (0, 1)] == ["right", "right"]


def test_the_summary_and_the_report(cli, report):
    paths = [save(causal(*sizes), f"{sizes[0]}.onnx") for sizes in ((2, 5), (3, 8))]
    assert "--promote-shapes would save 1 compile" in cli("optimize", *paths, "-o", "plain").stderr
    said = cli("optimize", *paths, "--promote-shapes", "-o", "out").stderr
    assert "Sizes checked: batch=2, x_1=5; batch=3, x_1=8" in said
    assert "Sizes inferred, not checked: any other batch and x_1 up to 8" in said
    entry = report("out/report.json")["models"][0]
    assert entry["dynamic_axes"] == {"x": {"0": "batch", "1": "x_1"}}
    assert entry["reason"].startswith("axis 0 of `x` changed from 2 to 3 and is now dynamic")


@pytest.mark.parametrize(
    ("make", "sizes", "compiles"),
    [
        (heads, [(2,), (2,), (3,), (1,), (8,), (2,)], [1, 0, 1, 0, 0, 0]),
        (heads, [(2,), (1,), (5,)], [1, 1, 0]),
        (heads, [(2, 6), (3, 6), (3, 9), (5, 4), (1, 20)], [1, 1, 1, 0, 0]),
        (heads, [(2, 6, 0), (3, 6, 0), (4, 6, 1), (5, 6, 2)], [1, 1, 1, 0]),
        (causal, [(2, 5), (3, 8), (1, 14), (4, 3)], [1, 1, 0, 0]),
        (mean_by_divisor, [(2,), (3,), (7,)], [1, 1, 0]),
        (folded_when_small, [(1,), (2,), (3,), (4,), (2,)], [1, 1, 0, 0, 0]),
        (first_half, [(2,), (3,), (9,), (4,)], [1, 1, 1, 0]),
    ],
)
def test_with_a_history_and_in_a_cache(cli, report, make, sizes, compiles):
    cache, counted = TraceCache(promote_shapes=True), []
    for each in sizes:
        model = make(*each)
        cli("optimize", save(model, "m.onnx"), "--promote-shapes", "--history", "h.db", "--verify", "-o", "out.onnx")
        [entry] = report("out.report.json")["models"]
        counted.append(entry["compiled"])
        assert outcome(entry, model, ".") == "right"
        feed = next(feeds_for(model))
        assert_same(run(model, feed), cache.run(model, feed), 1e-5)
    assert counted == compiles
    assert cache.compiles == sum(compiles)


def test_what_is_remembered_holds_no_weights(monkeypatch):
    kept = []
    monkeypatch.setattr("tracefold.history.memory.History.keep_plan", lambda _, key, plan: kept.append(plan))
    TraceCache(promote_shapes=True).load(heads(2))
    assert "." not in json.dumps(kept)
    assert stored.as_json(stored.from_json(kept[0])) == kept[0]


@pytest.mark.parametrize(
    ("points", "numbers", "at", "expected"),
    [
        ([[2], [3]], [8, 12], [5], 20),
        ([[2], [3]], [4, 9], [5], 25),
        ([[2], [3]], [-1, -2], [5], -4),
        ([[2], [3]], [5, 7], [5], None),
        ([[2], [3], [4]], [5, 7, 9], [5], 11),
        ([[8], [12]], [2, 3], [10], Fraction(5, 2)),
        ([[2, 9], [3, 20]], [18, 60], [4, 7], 28),
        ([[1, 12], [2, 12], [3, 20]], [10, 20, 54], [4, 7], 20),
    ],
)
def test_formulas(points, numbers, at, expected):
    formula = fit(points, numbers)
    assert (formula and formula.at(at)) == expected
