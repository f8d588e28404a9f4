"""The regions of a heavy model run alone on made-up values. The wrong results here aim at what that could miss."""

import numpy as np
import pytest

import tracefold
from calls import changed
from support import entry, floats, parse, save
from tracefold.runtime import sandbox
from tracefold.storage.reader import read_model
from tracefold.verify import diff, rewritten
from tracefold.verify.isolated import tracing
from tracefold.verify.request import Request

ALONE = "compared alone, on made-up activations"
ROWS = "(float[N,S,8] x) => (float[?,?,?] y)"
IMAGE = "(float[N,4,20,20] x) => (float[?,?,?,?] y)"
MASKED = "(float[N,S,8] x, int64[N,S] mask) => (float[?,?,?] y)"
W, V, K = floats(8, 8, seed=1), floats(8, 8, seed=2), floats(4, 4, 3, 3)
ONE_TAP = K.copy()
ONE_TAP[1, 2, 2, 0] += 0.1


@pytest.fixture(autouse=True)
def every_model_is_heavy(monkeypatch):
    monkeypatch.setattr(rewritten, "_LIGHT_BYTES", 0)


def check(first, second, interface=ROWS, opsets=(18, 18), **constants):
    """Return the check of two graphs that follow a layer, which gives `h`."""
    layer = "h = Conv<pads=[1,1,1,1]>(x, k0)" if interface == IMAGE else "h = MatMul(x, w0)"
    constants = {"w0": W.T.copy(), "k0": -K} | constants
    files = [
        read_model(save(parse(f"{interface} {{ {layer} {nodes} }}", opset, **constants), f"{side}.onnx"))
        for side, (nodes, opset) in enumerate(zip((first, second), opsets, strict=True))
    ]
    return rewritten.RewriteCheck(*files, Request(), {}, fixes_sizes=False)


def ints(*values):
    return np.array(values, np.int64)


SCORES = """t = Transpose<perm=[0,2,1]>(h) q = MatMul(h, t) u = Unsqueeze(mask, at) c = Cast<to=9>(u)
    m = Where(c, zero, never) s = Add(q, m) p = Softmax(s)"""
MASK = {"interface": MASKED, "at": ints(1), "zero": 0.0, "never": -np.inf}
# An original, a right result, a wrong result and their constants.
CASES = {
    "the second of two equal layers has another weight": (
        "a = MatMul(h, w) b = Mul(a, two) c = MatMul(b, v) y = Mul(c, two)",
        "b = MatMul(h, w2) y = MatMul(b, v2)",
        "b = MatMul(h, w2) y = MatMul(b, w2)",
        {"w": W, "v": V, "two": 2.0, "w2": 2 * W, "v2": 2 * V},
    ),
    "a region reads another value of the same shape": (
        "a = MatMul(h, w) n = Neg(a) y = Add(h, n)",
        "a = MatMul(h, w) y = Sub(h, a)",
        "a = MatMul(h, w) y = Sub(a, h)",
        {"w": W},
    ),
    "a layer is left out": (
        "a = MatMul(h, w) b = MatMul(a, w) y = Mul(b, one)",
        "a = MatMul(h, w) y = MatMul(a, w)",
        "y = MatMul(h, w)",
        {"w": W, "one": 1.0},
    ),
    "a bound that only the real activations reach": (
        "a = MatMul(h, w) y = Clip(a, low, high)",
        "a = MatMul(h, w) b = Max(a, low) y = Min(b, high)",
        "a = MatMul(h, w) y = Max(a, low)",
        {"w": 1e7 * W, "low": -1e6, "high": 1e6},
    ),
    "a small bias beside large activations": (
        "a = MatMul(h, w) b = Add(a, bias) y = Mul(b, two)",
        "a2 = MatMul(h, w2) y = Add(a2, bias2)",
        "a2 = MatMul(h, w2) y = Add(a2, bias)",
        {"w": W, "w2": 2 * W, "two": 2.0, "bias": np.full(8, 5e-4, "f"), "bias2": np.full(8, 1e-3, "f")},
    ),
    "a guard that only a mask needs": (
        f"{SCORES} n = IsNaN(p) y = Where(n, zero, p)",
        f"{SCORES} n = IsNaN(p) o = Mul(p, one) y = Where(n, zero, o)",
        f"{SCORES} y = Mul(p, one)",
        MASK | {"one": 1.0},
    ),
    "two sizes are mixed up": (
        "s = Shape(h) y = Reshape(h, s)",
        "y = Reshape(h, same)",
        "s = Shape(h) r = Gather(s, swap) y = Reshape(h, r)",
        {"same": ints(0, 0, 8), "swap": ints(1, 0, 2)},
    ),
    "an empty batch is refused": (
        "s = Shape(h) y = Reshape<allowzero=1>(h, s)",
        "y = Reshape(h, same)",
        "y = Reshape(h, rest)",
        {"same": ints(0, 0, 8), "rest": ints(0, 0, -1)},
    ),
    "long inputs are cut": (
        "y = Mul(h, one)",
        "y = Slice(h, start, far, axis)",
        "y = Slice(h, start, near, axis)",
        {"one": 1.0, "start": ints(0), "axis": ints(1), "far": ints(2**40), "near": ints(300)},
    ),
    "one tap of a strided kernel": (
        "a = Conv<strides=[2,2], pads=[1,1,1,1]>(h, k) y = Mul(a, two)",
        "y = Conv<strides=[2,2], pads=[1,1,1,1]>(h, k2)",
        "y = Conv<strides=[2,2], pads=[1,1,1,1]>(h, bad)",
        {"interface": IMAGE, "k": K, "two": 2.0, "k2": 2 * K, "bad": 2 * ONE_TAP},
    ),
    "padding on the other side": (
        'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(h, k)',
        "y = Conv<strides=[2,2], pads=[0,0,1,1]>(h, k)",
        "y = Conv<strides=[2,2], pads=[1,1,0,0]>(h, k)",
        {"interface": IMAGE, "k": K},
    ),
    "a constant that is right in one corner of the image": (
        "a = Conv<pads=[1,1,1,1]>(h, k) y = Add(a, plane)",
        "a2 = Conv<pads=[1,1,1,1]>(h, k) y = Sub(a2, minus)",
        "y = Conv<pads=[1,1,1,1]>(h, k)",
        {"interface": IMAGE, "k": K, "plane": np.tri(20, k=-15, dtype="f"), "minus": -np.tri(20, k=-15, dtype="f")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_right_region_passes_alone_and_a_wrong_one_fails(case):
    original, right, wrong, constants = CASES[case]
    verdict = check(original, right, **constants).verdict()
    assert (verdict.status, ALONE in verdict.detail) == ("passed", True)
    assert check(original, wrong, **constants).verdict().status == "failed"


@pytest.mark.parametrize(
    ("original", "result"),
    [
        ("r = Relu(h) y = Abs(r)", "r = Relu(h) y = Identity(r)"),
        ("n = Neg(h) a = Add(h, n) y = Add(a, h)", "n = Neg(h) a = Sub(h, h) y = Add(a, h)"),
    ],
)
def test_a_region_that_is_right_only_on_the_real_values_is_no_false_alarm(original, result):
    assert check(original, result).verdict().status == "passed"


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("a = MatMul(h, w)", {"w": np.full((8, 8), np.nan, "f")}),
        ("b = MatMul(h, w) c = MatMul(b, w) d = MatMul(c, w) a = MatMul(d, w)", {"w": 1e12 * W}),
        ("b = Abs(h) n = Sub(w, b) a = Sqrt(n)", {"w": -1.0}),
        ("b = Sub(h, h) a = Div(b, b)", {}),
        ("a = Clip(h, w, w)", {"w": -np.inf}),
        ("a = Div(h, w)", {"w": 0.0}),
        ("b = Add(h, w) a = Softmax(b)", {"w": -np.inf}),
        ("b = Relu(h) c = Neg(b) a = Log(c)", {}),
    ],
)
def test_an_output_that_is_never_finite_does_not_pass(nodes, constants):
    verdict = check(f"{nodes} y = Mul(a, one)", f"{nodes} y = Identity(a)", one=1.0, **constants).verdict()
    assert verdict.status == "not verified"
    assert "NaN or infinite in every run" in verdict.detail


def test_each_side_runs_at_its_own_opset():
    """Until opset 13, a Softmax covered all axes from its own on."""
    assert check("y = Softmax<axis=2>(h)", "y = Softmax<axis=2>(h)", opsets=(11, 13)).verdict_across_opsets()
    assert not check("y = Softmax<axis=1>(h)", "y = Softmax<axis=1>(h)", opsets=(11, 13)).verdict_across_opsets()


@pytest.mark.parametrize(
    ("angles", "runs_whole"), [("a = Cast<to=1>(mask)", False), ("f = Cast<to=1>(mask) a = Mul(f, f)", True)]
)
def test_positions_that_are_cast_at_another_opset_leave_nothing_to_amplify(monkeypatch, angles, runs_whole):
    runs, compare = [], rewritten.RewriteCheck._compare_whole
    monkeypatch.setattr(rewritten.RewriteCheck, "_compare_whole", lambda *given: runs.append(None) or compare(*given))
    nodes = f"{angles} c = Cos(a) m = ReduceMean(c) y = Mul(h, m)"
    assert check(nodes, nodes, MASKED, opsets=(13, 23)).verdict_across_opsets()
    assert bool(runs) == runs_whole


def layers(count):
    nodes = " ".join(
        f"m{i} = MatMul(h{i}, w{i}) s{i} = Shape(m{i}) h{i + 1} = Reshape(m{i}, s{i})" for i in range(count)
    )
    weights = {f"w{i}": floats(8, 8, seed=i) / 3 for i in range(count)}
    return parse(f"(float[N,8] h0) => (float[N,8] h{count}) {{ {nodes} }}", **weights)


def test_equal_regions_run_once(monkeypatch):
    runs, compare = [], sandbox.Pieces.compare
    monkeypatch.setattr(sandbox.Pieces, "compare", lambda *given: runs.append(None) or compare(*given))
    counts = []
    for count in (3, 30):
        assert ALONE in entry(tracefold.optimize(layers(count), verify=True))["verification"]
        counts.append(len(runs))
    assert counts[1] == 2 * counts[0] > 0


def test_a_training_step_gets_the_outputs_of_a_whole_run():
    model = entry(tracefold.optimize(layers(2), train=True, verify=True))
    assert (model["verified"], ALONE in model["verification"]) == ("passed", False)


def test_a_result_is_loaded_even_without_its_weights(monkeypatch):
    monkeypatch.setattr(sandbox, "_LEAST_HOLLOWED", 0)
    good, bad = (
        parse(f"(float[N,200] x) => ({kind}[N,200] y) {{ y = MatMul(x, w) }}", w=(200, 200))
        for kind in ("float", "int64")
    )
    sandbox.check_loads(read_model(good), sandbox.Setup())
    with pytest.raises(sandbox.RunError, match="int64"):
        sandbox.check_loads(read_model(bad), sandbox.Setup())


def test_each_variant_is_run_with_its_own_feeds_and_equal_regions_are_not_run_again(cli, report, monkeypatch):
    runs, compare = [], sandbox.Pieces.compare
    monkeypatch.setattr(sandbox.Pieces, "compare", lambda *given: runs.append(None) or compare(*given))
    weights = [W, V, 2 * V, np.full((8, 8), np.nan, "f")]
    paths = [save(changed(layers(2), w1=weight), f"v{index}.onnx") for index, weight in enumerate(weights)]
    cli("optimize", paths[0])
    for_one = len(runs)
    cli("optimize", *paths, "--promote", "-o", "out")
    models = report("out/report.json")["models"]
    assert [model["verified"] for model in models] == ["passed"] * 3 + ["not verified"]
    assert ALONE in models[2]["verification"]
    assert for_one < len(runs) < 3 * for_one  # It would be four times, if each variant began anew.


def test_a_model_that_onnxruntime_cannot_load_is_not_verified_rather_than_wrong():
    graph = "(double[N,4,9] x) => (double[N,4,9] y) { i = Identity(x) y = Conv(i, k) }"
    model = parse(graph, k=floats(4, 4, 1).astype(np.float64))
    assert entry(tracefold.optimize(model))["verified"] == "not verified"


def test_a_size_that_the_user_names_is_run_even_if_it_is_too_large_to_trace(monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_BYTES", 10_000)
    model = parse("(float[N,8] x) => (float[N,8] y) { t = Tanh(x) m = MatMul(t, w) y = Identity(m) }", w=W)
    result = entry(tracefold.optimize(model, test_dim={"N": [5000]}))
    assert (result["notes"], "to 5000" in result["verification"]) == ([], True)


@pytest.mark.parametrize("wrong_at", [None, (3, 20_001), (7, 39_999)])
def test_a_table_that_is_stored_once_is_compared_by_its_bytes(monkeypatch, wrong_at):
    monkeypatch.setattr(diff, "_BYTES_AT_ONCE", 300_000)
    table = floats(40_000, 8)
    head = table.T.copy()
    if wrong_at:
        head[wrong_at] += 10
    once = "t = Transpose(table) y = MatMul(h, t)"
    verdict = check("y = MatMul(h, head)", once, table=table, head=head).verdict()
    assert (verdict.status, "0 changed regions" in verdict.detail) == (
        ("failed", False) if wrong_at else ("passed", True)
    )
