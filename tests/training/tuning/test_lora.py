import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, floats, ops, parse, run, save, session, weights
from tracefold.api import training_run
from tracefold.runtime import stepper

DATA = {"x": floats(32, 32), "target": floats(32, 32, seed=1) / 4}
SETTINGS = {"lora": 2, "optimizer": "adam", "lr": 0.02, "epochs": 5, "batch_size": 16}
INTEGERS = np.random.default_rng(0).integers(-8, 8, (32, 32))
MATRIX = (INTEGERS / 32).astype(np.float32)


def net(second="y = MatMul(h, w2)", **constants):
    text = f"""(float[N,32] x) => (float[N,32] y) {{
        ["/block/query/Gemm"] p = Gemm<transB=1>(x, w1, b) h = Tanh(p) {second} }}"""
    return parse(text, domains=["com.microsoft"], w1=floats(32, 32) / 6, b=(32,), **constants or {"w2": MATRIX})


@pytest.mark.parametrize("alpha", [None, 8])
def test_the_factors_are_merged_into_the_model_as_it_came(alpha):
    result = tracefold.train(net(), DATA, lora_alpha=alpha, validation=DATA, **SETTINGS)
    assert sorted(result.report["parameters"]) == ["w1.lora_a", "w1.lora_b", "w2.lora_a", "w2.lora_b"]
    assert [entry["module"] for entry in result.report["modules"]] == ["block.query", "w2"]
    assert (ops(result.model), result.report["notes"]) == (ops(net()), [])
    before, after = weights(net()), weights(result.model)
    assert [np.linalg.matrix_rank(after[name] - before[name], 1e-5) for name in ("w1", "w2")] == [2, 2]
    np.testing.assert_array_equal(after["b"], before["b"])
    loss = np.mean((run(result.model, {"x": DATA["x"]})[0] - DATA["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)
    assert loss < 0.8 * result.report["losses"][0]


def test_the_session_of_the_step_has_no_memory_pattern_and_is_freed_before_the_merge_is_checked(monkeypatch):
    sessions, alive = [], []
    create, merge = stepper.create_session, training_run.merged_if_same

    def recorded(*args, **keywords):
        sessions.append(weakref.ref(made := create(*args, **keywords)))
        assert not made.get_session_options().enable_mem_pattern
        return made

    def watched(*args):
        alive.extend(each() is not None for each in sessions)
        return merge(*args)

    monkeypatch.setattr(stepper, "create_session", recorded)
    monkeypatch.setattr(training_run, "merged_if_same", watched)
    tracefold.train(net(), DATA, **SETTINGS)
    assert alive == [False]


def test_two_fine_tunes_share_one_program(cli, report):
    base = save(net(), "base.onnx")
    for seed in (0, 1):
        tracefold.train(base, DATA, f"t{seed}.onnx", seed=seed, **SETTINGS)
    cli("optimize", "t0.onnx", "t1.onnx", "--base", base, "--verify", "-o", "out")
    written = report("out/report.json")
    assert written["compiles"]["after"] == 1
    entry, x = written["models"][1], {"x": DATA["x"]}
    assert all(name.endswith((".lora_a", ".lora_b")) for name in entry["promoted"])
    assert_same(
        run("t1.onnx", x), run(Path("out", entry["output"]), x | tracefold.load_feeds(f"out/{entry['feeds']}")), 1e-4
    )


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"lora_target": "query"}, ["w1.lora_a", "w1.lora_b"]),
        ({"lora_target": "w2", "trainable": "b"}, ["b", "w2.lora_a", "w2.lora_b"]),
        ({"head": 3}, ["head.bias", "head.weight", "w1.lora_a", "w1.lora_b"]),
    ],
)
def test_what_is_trained(options, trained):
    assert sorted(tracefold.optimize(net(), train=True, lora=2, **options).report["training"]["parameters"]) == trained


def test_a_target_that_matches_nothing():
    with pytest.raises(tracefold.TracefoldError, match="Did you mean 'query'"):
        tracefold.optimize(net(), train=True, lora=2, lora_target="querry")


def test_a_tied_embedding_gets_no_factors():
    text = """(int64[N,L] ids) => (float[N,L,9] y) {
        e = Gather(table, ids) h = MatMul(e, w) t = Transpose(table) y = MatMul(h, t) }"""
    result = tracefold.optimize(parse(text, table=(9, 4), w=(4, 4)), train=True, lora=2, shift_labels=True)
    assert sorted(result.report["training"]["parameters"]) == ["w.lora_a", "w.lora_b"]


def packed():
    nibbles = (INTEGERS.T + 8).astype(np.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(32, 1, 16)


QUANTIZED = {
    "weights": ("d = DequantizeLinear(w2, s) y = MatMul(h, d)", {}),
    "activations too": (
        "d = DequantizeLinear(w2, s) q = QuantizeLinear(h, t, z) r = DequantizeLinear(q, t, z) y = MatMul(r, d)",
        {"t": 1 / 127, "z": np.int8(0)},
    ),
    "dynamic": (
        "q, t, z = DynamicQuantizeLinear(h) i = MatMulInteger(q, w2, z) c = Cast<to=1>(i) k = Mul(t, s) y = Mul(c, k)",
        {},
    ),
    "4 bits": (
        "y = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=32>(h, w2, s)",
        {"w2": packed(), "s": np.full(32, 1 / 32, np.float32)},
    ),
}


@pytest.mark.parametrize(("layer", "constants"), QUANTIZED.values(), ids=QUANTIZED)
def test_over_quantized_matrices(layer, constants):
    model = net(layer, **{"w2": INTEGERS.astype(np.int8), "s": 1 / 32} | constants)
    gradients = []
    for each in (net(), model):
        result = tracefold.optimize(each, train=True, lora=2, optimizer="none", verify=True)
        gradients.append(session(result.step).run(["w1.lora_b.grad", "w2.lora_b.grad"], DATA | result.state))
    assert_same(*gradients, rtol=0.03)
    result = tracefold.train(model, DATA, validation=DATA, **SETTINGS)
    onnx.checker.check_model(result.model)
    assert {"w2.lora_a", "w1.lora_a"} & set(weights(result.model)) == {"w2.lora_a"}
    loss = np.mean((run(result.model, {"x": DATA["x"]})[0] - DATA["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 0.01)
    again = tracefold.train(result.model, DATA, **SETTINGS)
    assert again.report["losses"][0] < 0.9 * result.report["losses"][0]


@pytest.mark.parametrize(
    ("options", "matrices"),
    [
        ({}, ["w1"]),
        ({"insert_constants": True}, ["w1", "w1.copy"]),
        ({"insert_constants": True, "keep_tied": "w1"}, ["w1"]),
    ],
)
def test_each_copy_of_a_shared_matrix_has_its_own_factors(options, matrices):
    model = net("y = Gemm<transB=1>(h, w1, b)")
    result = tracefold.train(model, DATA, validation=DATA, trainable="b", **options, **SETTINGS)
    factors = [f"{name}.lora_{factor}" for name in matrices for factor in "ab"]
    assert sorted(result.report["parameters"]) == sorted([*factors, "b", *(["b.copy"] if options else [])])
    step = tracefold.optimize(model, train=True, lora=2, trainable="b", **options)
    assert step.report["training"]["parameters"] == result.report["parameters"]
    assert ops(result.model) == ops(model)
    loss = np.mean((run(result.model, {"x": DATA["x"]})[0] - DATA["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)


def test_statistics_that_are_stored_as_one_with_the_bias_are_learned():
    constants = {"ones": np.ones(32, "f"), "zeros": np.zeros(32, "f")}
    model = net("y = BatchNormalization(h, ones, zeros, zeros, ones)", **constants)
    result = tracefold.train(model, DATA, validation=DATA, update_statistics=True, **SETTINGS)
    scale, bias, mean, _ = map(weights(result.model).get, result.model.graph.node[-1].input[1:])
    assert (scale == 1).all() and not bias.any() and mean.all()
    loss = np.mean((run(result.model, {"x": DATA["x"]})[0] - DATA["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)


def test_the_transposed_copy_of_a_table_gets_no_factors_and_stays():
    text = "(int64[N] ids) => (float[N,6] y) { e = Gather(table, ids) h = MatMul(e, w) y = MatMul(h, head) }"
    model = parse(text, table=floats(6, 4), w=(4, 4), head=floats(6, 4).T)
    result = tracefold.train(model, {"ids": np.arange(6), "target": floats(6, 6)}, lora=1)
    assert (result.report["parameters"], ops(result.model)) == (["w.lora_a", "w.lora_b"], ops(model))


CONVOLUTIONS = {
    "strides": ("Conv<strides=[2,1], pads=[1,0,1,1]>", (16, 8, 3, 2)),
    "1D": ('Conv<auto_pad="SAME_UPPER", strides=[2]>', (16, 8, 3)),
    "groups": ("Conv<group=2, dilations=[2,1]>", (16, 4, 3, 3)),
    "depthwise": ("Conv<group=8>", (16, 1, 3, 3)),
    "transposed": ("ConvTranspose<strides=[2]>", (8, 16, 3)),
}


def convolution(layer, dims):
    """Return a model and data for it."""
    x, sizes = floats(32, 8, *[6] * len(dims[2:])), ",".join(["6"] * len(dims[2:]))
    text = f"(float[N,8,{sizes}] x) => (float[N,16,{sizes.replace('6', '?')}] y) {{ c = {layer}(x, w, b) y = Tanh(c) }}"
    model = parse(text, w=floats(*dims) / 8, b=(16,))
    return model, {"x": x, "target": np.zeros_like(run(model, {"x": x})[0])}


@pytest.mark.parametrize(("layer", "dims"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_kernel_changes_by_a_low_rank_and_is_fed_as_factors(layer, dims, cli):
    model, data = convolution(layer, dims)
    base, x = save(model, "base.onnx"), {"x": data["x"]}
    result = tracefold.train(base, data, "tuned.onnx", validation=data, lora_alpha=4, **SETTINGS)
    assert (sorted(result.report["parameters"]), ops(result.model)) == (["w.lora_a", "w.lora_b"], ops(model))
    change = weights(result.model)["w"] - weights(model)["w"]
    assert np.linalg.matrix_rank(change.reshape(dims[0], -1), 1e-5) == 2
    loss = np.mean(run("tuned.onnx", x)[0] ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)
    assert loss < 0.99 * np.mean(run(model, x)[0] ** 2)
    cli("optimize", "tuned.onnx", "--base", base, "--feeds-format", "adapter", "--verify", "-o", "served.onnx")
    feeds = tracefold.load_feeds("served.onnx_adapter")
    assert sorted(feeds) == ["w.lora_a", "w.lora_b"]
    assert_same(run("tuned.onnx", x), run("served.onnx", x | feeds), 1e-4)
    assert_same(run(model, x), run("served.onnx", x), 1e-4)


def test_a_quantized_kernel_keeps_its_factors():
    text = "(float[N,8,6] x) => (float[N,32,3] y) { k = DequantizeLinear(w, s) y = Conv(x, k) }"
    model = parse(text, w=INTEGERS.astype(np.int8).reshape(32, 8, 4), s=1 / 32)
    data = {"x": floats(32, 8, 6), "target": floats(32, 32, 3)}
    result = tracefold.train(model, data, validation=data, **SETTINGS)
    assert {"w", "w.lora_a", "w.lora_b"} <= set(weights(result.model))
    loss = np.mean((run(result.model, {"x": data["x"]})[0] - data["target"]) ** 2)
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], 1e-4)


def test_a_resumed_run_gives_factors_to_the_weights_that_had_them():
    settings = SETTINGS | {"checkpoint": "run.npz"}
    tracefold.train(net(), DATA, lora_target="w2", **settings)
    result = tracefold.train(net(), DATA, resume=True, **settings | {"epochs": 6})
    assert result.report["parameters"] == ["w2.lora_a", "w2.lora_b"]
