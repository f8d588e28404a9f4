"""The step's interface, losses and optimizers, and the choice of parameters."""

import os

import numpy as np
import onnx
import pytest

import tracefold
from support import SAMPLES, entry, floats, parse, save, session, weights
from tracefold import TracefoldError
from tracefold.training.step import losses

LINEAR = "(float[N,3] x) => (float[N,2] y) { h = MatMul(x, w) y = Add(h, b) }"
X, TARGET = floats(5, 3), floats(5, 2, seed=3)


def linear(**options):
    return tracefold.optimize(parse(LINEAR, w=(3, 2), b=(2,)), train=True, **options)


def take_step(result, state=None, **feed):
    runner = session(result.step, optimized=True)
    feed = {name: np.asarray(value) for name, value in {**(state or result.state), **feed}.items()}
    return dict(zip((info.name for info in runner.get_outputs()), runner.run(None, feed), strict=True))


def test_the_files_and_their_interface(cli, report):
    cli(
        "optimize",
        save(parse(LINEAR, 11, w=(3, 2), b=(2,)), "m.onnx"),
        "--train",
        "--optimizer",
        "adam",
        "--steps",
        50,
        "--lr-decay",
        0.9,
    )
    step = onnx.load("m.opt.step.onnx")
    onnx.checker.check_model(step, full_check=True)
    state = ["w", "b", "step", "w.m", "w.v", "b.m", "b.v"]
    assert [info.name for info in step.graph.input] == ["x", "target", "learning_rate", *state]
    assert [info.name for info in step.graph.output] == ["loss", *(f"{name}.next" for name in state)]
    assert list(np.load("m.opt.state.npz")) == state
    assert {node.domain for node in step.graph.node} == {""}
    assert onnx.load("m.opt.onnx").opset_import[0].version == 11
    result = report("m.opt.report.json")
    assert (result["compiles"]["before"], result["compiles"]["after"]) == (50, 1)
    assert result["training"].items() >= {"step": "m.opt.step.onnx", "parameters": ["w", "b"]}.items()
    cli("optimize", "m.onnx", "--train", "--no-step", "-o", "out/m.onnx")
    assert sorted(os.listdir("out")) == ["m.onnx", "m.report.json"]


def test_no_promote_bakes_the_step_size_in():
    result = linear(promote=False, steps=7, lr_decay=0.5)
    assert result.report["compiles"] == {"before": 7, "after": 7, "promotion_would_save": 6}
    assert [info.name for info in result.step.graph.input] == ["x", "target", "w", "b"]


def test_several_models_share_one_step(cli, report):
    paths = [save(parse(LINEAR, w=floats(3, 2, seed=i), b=(2,)), f"v{i}.onnx") for i in range(3)]
    cli("optimize", *paths, "--train", "--promote", "-o", "out")
    assert report("out/report.json")["compiles"]["after"] == 1
    np.testing.assert_array_equal(np.load("out/v2.state.npz")["w"], floats(3, 2, seed=2))


def test_names_that_the_model_uses_get_a_suffix():
    graph = (
        "(float[N,3] target, float learning_rate) => (float[N,3] y) { h = Mul(target, loss) y = Add(h, learning_rate) }"
    )
    names = tracefold.optimize(parse(graph, loss=(3,)), train=True, verify=True).report["training"]["names"]
    assert names == {
        "target": "target_1",
        "learning_rate": "learning_rate_1",
        "loss": "loss_1",
        "outputs": {"loss": "loss.next"},
    }


def test_gradients_are_emitted_in_the_printed_backward_order():
    result = tracefold.optimize(SAMPLES / "shared_bias.onnx", train=True, freeze=["conv[01].*", "bias0"])
    printed = [
        line.split("= ")[1].split("(")[0].strip()
        for line in result.log[result.log.index(next(x for x in result.log if "backward" in x)) + 2 :]
    ]
    emitted = dict.fromkeys(
        node.name.split("/")[1] for node in result.step.graph.node if node.name.startswith("grad/@")
    )
    assert list(emitted) == printed == ["@8_Reshape", *(f"@{i}_Conv" for i in range(7, 1, -1))]


def reference(options, steps):
    """PyTorch's update rules, in numpy."""
    values = {name: array.astype(float) for name, array in weights(parse(LINEAR, w=(3, 2), b=(2,))).items()}
    first, second = (dict.fromkeys(values, 0) for _ in range(2))
    kind, rate = options["optimizer"], 0.05
    decay = options.get("weight_decay", 0.01 if kind == "adamw" else 0)
    for t in range(1, steps + 1):
        error = 2 * (X @ values["w"] + values["b"] - TARGET) / TARGET.size
        gradients = {"w": X.T @ error, "b": error.sum(0)}
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        for name, g in gradients.items():
            g = g * min(1, options.get("clip_norm", np.inf) / (norm + 1e-6))
            if kind == "adamw":
                values[name] = values[name] * (1 - rate * decay)
            else:
                g = g + decay * values[name]
            if kind == "sgd":
                first[name] = change = options.get("momentum", 0) * first[name] + g
            else:
                first[name], second[name] = 0.9 * first[name] + 0.1 * g, 0.999 * second[name] + 0.001 * g**2
                change = first[name] / (1 - 0.9**t) / (np.sqrt(second[name] / (1 - 0.999**t)) + 1e-8)
            values[name] = values[name] - rate * change
    return values


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1, "clip_norm": 0.5},
        {"optimizer": "adam", "weight_decay": 0.1},
        {"optimizer": "adamw"},
        {"optimizer": "adamw", "weight_decay": 0.5, "clip_norm": 100.0},
    ],
)
def test_optimizers(options):
    result = linear(**options)
    state = result.state
    for _ in range(6):
        outputs = take_step(result, state, x=X, target=TARGET, learning_rate=np.float32(0.05))
        state = {name: outputs[f"{name}.next"] for name in state}
    for name, want in reference(options, 6).items():
        np.testing.assert_allclose(state[name], want, atol=2e-6)


def logits_step(loss, logits, target):
    model = parse("(float[N,T,3] x) => (float[N,T,3] y) { y = Add(x, bias) }", bias=np.zeros(logits.shape, "f"))
    outputs = take_step(
        tracefold.optimize(model, train=True, loss=loss, optimizer="none", verify=False), x=logits, target=target
    )
    return outputs["loss"], outputs["bias.grad"]


def test_cross_entropy_over_sequences_ignores_minus_100():
    logits, labels = floats(2, 2, 3) * 30, np.array([[0, -100], [2, 1]])
    loss, gradient = logits_step("cross-entropy", logits, labels)
    log_p = logits - np.logaddexp.reduce(logits.astype(float), -1, keepdims=True)
    hot = labels[..., None] == np.arange(3)
    assert loss == pytest.approx(-log_p[hot].mean(), rel=1e-5)
    np.testing.assert_allclose(gradient, (np.exp(log_p) - hot) * (labels >= 0)[..., None] / 3, atol=1e-6)
    loss, gradient = logits_step("cross-entropy", logits, np.full((2, 2), -100))
    assert (loss, gradient.any()) == (0, False)
    with pytest.raises(Exception, match=r"(?i)out of"):
        logits_step("cross-entropy", logits, np.full((2, 2), -1))


def test_bce_is_stable_for_large_logits():
    logits, target = np.float32([[[-200, 0, 200]]]), np.float32([[[1, 0.25, 1]]])
    loss, gradient = logits_step("bce", logits, target)
    assert loss == pytest.approx((200 + np.log(2)) / 3)
    np.testing.assert_allclose(gradient.ravel(), [-1 / 3, 0.25 / 3, 0], atol=1e-7)


def test_an_output_can_be_the_loss():
    graph = "(float[3] x) => (float[3] y, float cost) { y = Mul(x, w) cost = ReduceSumSquare<keepdims=0>(y) }"
    result = tracefold.optimize(
        parse(graph, w=[1.0, 2, 3]), train=True, loss="output", output_name="cost", optimizer="none"
    )
    assert {k: v.tolist() for k, v in take_step(result, x=np.ones(3, "f")).items()} == {"loss": 14, "w.grad": [2, 4, 6]}


@pytest.mark.parametrize("kind", ["float16", "double"])
@pytest.mark.parametrize("loss", ["mse", "bce", "cross-entropy"])
def test_other_float_types(kind, loss):
    dtype = np.dtype(kind)
    model = parse(LINEAR.replace("float", kind), w=floats(3, 2).astype(dtype), b=np.zeros(2, dtype))
    result = tracefold.optimize(model, train=True, optimizer="adam", loss=loss, clip_norm=1.0, verify=True)
    target = np.ones(5, np.int64) if loss == "cross-entropy" else np.ones((5, 2), dtype)
    moved = take_step(result, x=X.astype(dtype), target=target, learning_rate=np.float32(0.125))["b.next"]
    assert (moved.dtype, np.abs(moved).tolist()) == (dtype, pytest.approx([0.125] * 2, rel=1e-3))


def test_a_real_tie_adds_its_gradients():
    model = parse("(float[2] x) => (float[2] y) { a = Add(x, b) y = Add(a, b) }", b=[0.0, 0])
    feed = {"x": np.float32([1, 2]), "target": np.zeros(2, "f")}
    assert take_step(tracefold.optimize(model, train=True, optimizer="none", keep_tied="b"), **feed)[
        "b.grad"
    ].tolist() == [2, 4]
    assert take_step(tracefold.optimize(model, train=True, optimizer="none"), **feed)["b.grad"].tolist() == [1, 2]


def parameters(model, **options):
    return tracefold.optimize(model, train=True, step=False, verify=False, **options).report["training"]["parameters"]


def test_only_weights_are_parameters():
    graph = """(float[N,2,4,4] image) => (float[?,?,?,?] y, float[?,?,?,?] side) {
        a = Sub(image, c0) b = Div(a, c1) c = Conv(b, w0) d = BatchNormalization(c, w1, w2, c2, c3)
        e = Resize(d, "", c4) t = Transpose(w3) f = MatMul(e, t) g = Add(f, w4) h = Mul(g, c5) i = Add(h, c6)
        j = Mul(i, c7)
        k = Add(j, c8) l = Mul(k, w5) m = Clip(l, c9) y = PRelu(m, w6) side = Mul(y, elsewhere) }"""
    others = {
        "c0": (2, 1, 1),
        "c1": (2, 1, 1),
        "c2": (2,),
        "c3": (2,),
        "c4": [1, 1, 1, 1.0],
        "c5": 0.125,
        "c8": 1e-5,
        "c9": 0.0,
    }
    others |= {"c6": np.triu(np.full((4, 4), -1e9, "f"), 1), "c7": np.tri(4, dtype="f"), "elsewhere": (4,)}
    trained = {
        "w0": (2, 2, 1, 1),
        "w1": (2,),
        "w2": (2,),
        "w3": (4, 4),
        "w4": [0.0],
        "w5": np.ones(4, "f"),
        "w6": [0.25],
    }
    model = parse(graph, **others, **trained)
    assert parameters(model) == list(trained)
    assert parameters(model, trainable="*") == list(trained)
    assert parameters(model, trainable=["c5", "w[0-2]"], freeze="w1") == ["w0", "w2", "c5"]


ANGLES = np.outer(range(3), [1, 0.1]).astype("f")


@pytest.mark.parametrize(
    ("table", "added", "trained"),
    [
        (np.cos(np.tile(ANGLES, 2)), np.zeros((1, 3, 4), "f"), []),
        (np.sin(np.repeat(ANGLES, 2, axis=1)), np.zeros((1, 3, 4), "f"), []),
        (np.ones((3, 4), "f"), floats(1, 3, 4), ["c0", "c1"]),
        (np.float32([[0, 0, 0, 0], [0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8]]), np.zeros(4, "f"), ["c0", "c1"]),
    ],
)
def test_rotary_tables_and_open_masks_that_an_exporter_folded_are_not_parameters(table, added, trained):
    graph = """(float[N,3,4] x) => (float[N,3,4] y) { q = MatMul(x, w) r = Mul(q, c0) s = Add(r, c1) m = Add(s, x)
        y = Softmax(m) }"""
    assert parameters(parse(graph, w=(4, 4), c0=table, c1=added)) == ["w", *trained]


def test_a_new_table_of_positions_is_a_parameter():
    model = parse("(float[N,3,4] x) => (float[N,3,4] y) { y = Add(x, c) }", c=np.zeros((1, 3, 4), "f"))
    assert parameters(model) == ["c"]


NEW_BATCH_NORMS = {
    "through Identity": """g2 = Identity(g) b2 = Identity(b) m = Identity(b) v = Identity(g) m2 = Identity(b)
        v2 = Identity(g) h = BatchNormalization(x, g, b, m, v) r = Relu(h) y = BatchNormalization(r, g2, b2, m2, v2)""",
    "directly": "h = BatchNormalization(x, g, b, b, g) r = Relu(h) y = BatchNormalization(r, g, b, b, g)",
}


def new_batch_norms(sharing):
    graph = f"(float[N,3] x) => (float[N,3] y) {{ {NEW_BATCH_NORMS[sharing]} }}"
    return parse(graph, g=np.ones(3, "f"), b=np.zeros(3, "f"))


@pytest.mark.parametrize("sharing", NEW_BATCH_NORMS)
@pytest.mark.parametrize(("options", "count"), [({}, 4), ({"keep_tied": "*"}, 2), ({"insert_constants": False}, 2)])
def test_statistics_that_are_stored_as_one_with_weights_are_not_trained(sharing, options, count):
    data = {"x": floats(8, 3), "target": floats(8, 3, seed=1)}
    result = tracefold.train(new_batch_norms(sharing), data, epochs=3, lr=0.1, **options)
    assert len(result.report["parameters"]) == count
    stored = weights(result.model)
    for node in (node for node in result.model.graph.node if node.op_type == "BatchNormalization"):
        scale, bias, mean, variance = (stored[name] for name in node.input[1:])
        assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)
        assert (scale != 1).all() and bias.all()


def test_a_statistic_is_trained_if_it_is_named():
    assert parameters(new_batch_norms("through Identity"), trainable=["m2", "g"]) == ["g", "m2"]


@pytest.mark.parametrize(
    ("nodes", "constants", "trained"),
    [
        ("s = Constant<value=float[2] {1, 1}>() b = Constant<value=float[2] {0, 0}>() y = $(c, s, b)", {}, []),
        ("s = Constant<value=float[2] {1, 2}>() b = Constant<value=float[2] {1, 1}>() y = $(c, s, b)", {}, ["s", "b"]),
        ("y = $(c, val_3, val_7)", {"val_3": [1.0, 1], "val_7": [0.0, 0]}, []),
        ("y = $(c, val_3, val_7)", {"val_3": [1.0, 2], "val_7": [0.0, 0]}, ["val_3"]),
        ("y = $(c, s, b)", {"s": [1.0, 1], "b": [0.0, 0]}, ["s", "b"]),
    ],
)
@pytest.mark.parametrize("op", ["InstanceNormalization", "LayerNormalization"])
def test_stand_ins_for_a_missing_scale_and_bias_are_not_parameters(op, nodes, constants, trained):
    graph = f"(float[N,2,2] x) => (float[N,2,2] y) {{ c = MatMul(x, w) {nodes.replace('$', op)} }}"
    assert parameters(parse(graph, w=(2, 2), **constants)) == ["w", *trained]


def test_weights_in_constant_nodes_functions_and_defaults_are_trained():
    graph = """(float[N,2] x, float[2] b) => (float[N,2] y) { h = local.Layer(x) y = Add(h, b) }
        <domain: "local", opset_import: ["": 18]>
        Layer (v) => (o) { w = Constant<value=float[2,2] {1, 2, 3, 4}>() o = MatMul(v, w) }"""
    result = tracefold.optimize(parse(graph, domains=["local"], b=(2,)), train=True, verify=True)
    assert sorted(result.state) == ["b", "w"]


BLOCKED = "(float[2,2] x) => (float[?,?] y) {{ a = MatMul(x, first) {} y = Mul(c, second) }}"


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        ("[odd] c = Det(a)", r"@1_Det \('odd'\)"),
        ("c = vendor.Op(a)", "@1_Op"),
        ("c = Round(a)", "@1_Round"),
        ("i = ArgMax(a) c = Cast<to=1>(i)", "@1_ArgMax"),
        ("q, s, z = DynamicQuantizeLinear(a) d = DequantizeLinear(q, s, z) c = Add(a, d)", "@2_DequantizeLinear"),
    ],
)
def test_a_missing_gradient_names_the_node_and_the_way_out(nodes, named):
    model = parse(BLOCKED.format(nodes), domains=["vendor"], first=(2, 2), second=(2, 2))
    with pytest.raises(TracefoldError, match=f"{named} .*no gradient.*--freeze first, or with --trainable second"):
        tracefold.optimize(model, train=True)
    assert list(tracefold.optimize(model, train=True, freeze="first").state) == ["second"]
    assert entry(tracefold.optimize(model, train=True, step=False))["training"]["parameters"] == ["first", "second"]


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (LINEAR, {"output_name": "Y"}, "has no output 'Y'. Did you mean 'y'"),
        (LINEAR, {"freeze": "*"}, "no parameter reaches"),
        ("(float[N,3] x) => (int64[N,1] y) { h = MatMul(x, w) y = ArgMax<axis=1>(h) }", {}, "is not a float tensor"),
    ],
)
def test_what_cannot_be_trained_is_refused(graph, options, message):
    with pytest.raises(TracefoldError, match=message):
        tracefold.optimize(parse(graph, w=(3, 2), b=(2,)), train=True, **options)


def test_a_step_with_a_wrong_loss_is_not_written(monkeypatch):
    monkeypatch.setattr(
        losses, "mean_squared_error", lambda b, y, target: b.ReduceSum(b.Abs(b.Sub(y, target)), keepdims=0)
    )
    with pytest.raises(tracefold.CheckError, match="the training step gives a loss of"):
        linear(output="m.onnx")
    assert os.listdir() == ["m.report.json"]


def test_the_state_is_also_written_as_safetensors(cli):
    model = save(parse("(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(3, 2)), "m.onnx")
    command = ["optimize", model, "--train", "--optimizer", "adam", "-o", "./", "--feeds-format"]
    for _ in range(2):  # The second run replaces the files of the first.
        cli(*command, "safetensors")
    np.testing.assert_equal(tracefold.load_feeds("m.state.safetensors"), tracefold.load_feeds("m.state.npz"))
    warnings = cli(*command, "adapter").stderr
    assert "does not apply to the state" in warnings and "m.state.safetensors is not from this run" in warnings
