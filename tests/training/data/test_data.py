"""Training data is checked against what the model really takes and gives, and is never bent to fit."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run, session
from tracefold import TracefoldError
from tracefold.training.data.sources import Shard

FRAMES = "(float[N,1,S] x) => (float[N,F,2] y) { c = Conv<strides=[2]>(x, w) y = Transpose<perm=[0,2,1]>(c) }"


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("role", ["data", "validation"])
@pytest.mark.parametrize(
    ("loss", "right", "wrong"),
    [("cross-entropy", (5,), (4,)), ("cross-entropy", (5,), (6,)), ("mse", (5, 2), (1, 2)), ("bce", (5, 2), (4, 2))],
)
def test_a_target_of_another_length_is_refused(loss, right, wrong, role, verify):
    good, bad = ({"x": floats(8, 1, 9), "target": np.zeros((8, *shape), int)} for shape in (right, wrong))
    with pytest.raises(TracefoldError, match=rf"'target' has the shape \[3, {wrong[0]}.* needs \[3, 5"):
        tracefold.train(parse(FRAMES, w=(2, 1, 1)), loss=loss, verify=verify, **({"data": good} | {role: bad}))


@pytest.mark.parametrize("loss", ["mse", "bce", "cross-entropy"])
def test_a_written_step_fails_on_a_transposed_target(loss):
    model = parse("(float[A,B,2] x) => (float[A,B,2] y) { y = MatMul(x, w) }", w=(2, 2))
    result = tracefold.optimize(model, train=True, loss=loss, optimizer="none", verify=False)
    step, feed = session(result.step, optimized=True), {"x": floats(3, 4, 2), **result.state}
    target = np.zeros((3, 4), int) if loss == "cross-entropy" else np.zeros((3, 4, 2), "f")
    assert np.isfinite(step.run(["loss"], feed | {"target": target})[0])
    with pytest.raises(Exception, match="target must have the shape of the output"):
        step.run(["loss"], feed | {"target": target.swapaxes(0, 1).copy()})


def test_labels_are_checked_against_a_class_count_that_only_a_run_shows():
    model = parse("(float[N,C] x) => (float[N,C] y) { y = Mul(x, weight) }", weight=[2.0])
    with pytest.raises(TracefoldError, match=r"label 3, which is out of range. Classes are 0 to 2"):
        tracefold.train(model, {"x": floats(8, 3), "target": np.arange(8) % 4}, loss="cross-entropy")


def recurrent(declared, output="y"):
    graph = f"""(float[{declared},1] x) => (float[] {output}) {{ states, final = RNN<hidden_size=1>(x, w, r)
        y = Squeeze(states, one) last = Squeeze(final, zero) }}"""
    return parse(graph, w=[[[0.5]]], r=[[[0.9]]], one=[1], zero=[0])


@pytest.mark.parametrize("output", ["y", "last"])
@pytest.mark.parametrize(("declared", "steps"), [("6,N", 6), ("T,N", 6), ("T,N", 20), ("?,?", 6), ("6,4", 6)])
def test_time_major_data_is_batched_by_example(declared, steps, output):
    x = floats(steps, 20, 1)
    [target] = run(recurrent("?,?", output), {"x": x})
    report = tracefold.train(recurrent(declared, output), {"x": x, "target": target}, batch_size=4, lr=0.01).report
    assert (report["examples"], report["steps"], report["notes"]) == (20, 5, [])
    assert max(report["losses"]) < 1e-10


@pytest.mark.parametrize("declared", ["T,1", "batch,N"])
def test_an_axis_along_which_the_model_mixes_gets_a_warning(declared, caplog):
    x = floats(20, 1, 1)
    [note] = tracefold.train(recurrent(declared), {"x": x, "target": x}).report["notes"]
    assert "axis 0 of 'x', but the model mixes" in note
    assert caplog.messages == [note]


def test_dynamic_quantization_is_not_taken_for_mixing():
    graph = """(float[N,64] x) => (float[N,64] y) { q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z)
        e = Mul(d, steep) t = Sin(e) y = Add(t, b) }"""
    x = floats(3, 64) * np.float32([[1], [2], [1]])
    assert tracefold.train(parse(graph, steep=8.0, b=(64,)), {"x": x, "target": x}).report["notes"] == []


def test_an_axis_that_cannot_be_tried_gets_a_warning():
    model = parse("(float[A,B] x) => (float y) { h = Mul(x, weight) y = ReduceSum<keepdims=0>(h) }", weight=[2.0])
    report = tracefold.train(model, {"x": floats(4, 6)}, loss="output").report
    [note] = report["notes"]
    assert report["events"] == [{"code": "axis_in_doubt", "message": note, "array": "x", "axis": 0}]
    assert note.startswith("examples are taken along axis 0 of 'x'")


def test_each_input_has_its_own_batch_axis():
    graph = """(float[N,3] x, float[2,N,3] memory) => (float[N,3] y) { m = ReduceSum<keepdims=0>(memory, zero)
        h = MatMul(x, w) y = Add(h, m) }"""
    model, data = parse(graph, w=(3, 3), zero=[0]), {"x": floats(10, 3), "memory": floats(2, 10, 3, seed=1)}
    report = tracefold.train(model, data | {"target": run(model, data)[0]}, batch_size=4, lr=0.01).report
    assert max(report["losses"]) < 1e-10


def test_two_texts_may_differ_in_length_under_one_axis_name():
    graph = """(float[batch,seq] a, float[batch,seq] b) => (float[batch,1] y) { p = ReduceSum(a, one)
        q = ReduceSum(b, one) s = Add(p, q) y = MatMul(s, w) }"""
    model, data = parse(graph, w=(1, 1), one=[1]), {"a": floats(6, 3), "b": floats(6, 7)}
    assert tracefold.train(model, data | {"target": run(model, data)[0]}).report["losses"][0] < 1e-10


MASKED = "(float[{0},3] x, float[{0},3] mask) => (float[{0},3] y) {{ h = MatMul(x, w) y = Mul(h, mask) }}"


@pytest.mark.parametrize(
    ("short", "message"), [("target", "'target' has 4 examples, and 'x' has 12"), ("mask", "'mask' has 4 rows")]
)
def test_one_batch_of_rows_is_not_reused_for_every_batch(short, message):
    data = dict.fromkeys(["x", "mask", "target"], floats(12, 3)) | {short: floats(4, 3)}
    with pytest.raises(TracefoldError, match=message):
        tracefold.train(parse(MASKED.format(4), w=(3, 3)), data)


def test_one_row_for_a_batch_of_one_gets_a_warning():
    data = {"x": floats(12, 3), "mask": floats(1, 3), "target": floats(12, 3)}
    notes = tracefold.train(parse(MASKED.format(1), w=(3, 3)), data).report["notes"]
    assert notes == ["'mask' has one row, which all 12 examples get"]


@pytest.mark.parametrize("rows", [4, 12])
def test_a_wrong_width_is_not_taken_for_the_examples(rows):
    model = parse("(float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", w=(3, 3))
    with pytest.raises(TracefoldError, match=rf"'x' has the shape \[{rows}, 6\]"):
        tracefold.train(model, {"x": floats(rows, 6), "target": floats(rows, 6)})


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Dropout(x, half, on)",
        """d = If<then_branch = t () => (float[N,16] a) { a = Dropout(x, half, on) },
            else_branch = e () => (float[N,16] b) { b = Neg(x) }>(given)""",
        "d = Dropout(x, half, given)",
    ],
)
def test_validation_runs_without_dropout(nodes):
    graph = f"(float[N,16] x, bool given) => (float[N,3] y) {{ {nodes} y = MatMul(d, w) }}"
    data = {"x": floats(64, 16, seed=5), "given": True, "target": floats(64, 16, seed=5) @ floats(16, 3)}
    model = parse(graph, w=(16, 3), half=0.5, on=True)
    [_, epoch] = tracefold.train(model, data, validation=data, lr=0.0).report["epochs"]
    assert epoch["loss"] > 1 and epoch["validation_loss"] < 1e-10


def test_each_shard_is_read_once_to_check_it_and_once_for_each_epoch(monkeypatch):
    reads, read = [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda shard: reads.append(shard.label) or read(shard))
    model = parse("(float[n,3] x) => (float[n,2] y) { y = MatMul(x, w) }", w=(3, 2))
    shard = {"x": floats(4, 3), "target": np.array([0, 1, 1, 0])}
    tracefold.train(model, [shard, shard], loss="cross-entropy", epochs=1)
    assert sorted(reads) == 2 * ["shard 0 of the data"] + 2 * ["shard 1 of the data"]
