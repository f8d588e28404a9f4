"""--opset on the forms that exports have and the onnx package's operator tests lack."""

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, entry, feeds_for, floats, nodes_of, ops, parse, run
from tracefold import TracefoldError
from tracefold.ir.semantics import NEWEST_REVIEWED
from tracefold.passes.opset import changing, conversion
from tracefold.passes.opset.extensions import EXTENSIONS
from tracefold.passes.opset.translator import UPGRADES
from tracefold.verify import rewritten
from tracefold.verify.verdict import FAILED, Verdict

OLD = """(float[N,2,4] x) => (float[N,2,4] y) { s = Softmax<axis=1>(x) m = ReduceMean<axes=[2]>(s) d = Sub(s, m)
    p = Mul(d, d) v = ReduceMean<axes=[2]>(p) e = Add(v, eps) r = Sqrt(e) y = Div(d, r) }"""
NEW = """(float[N,4] x) => (float[N,2] y) { a, b = Split<axis=1, num_outputs=2>(x) r = Reshape<allowzero=1>(a, k)
    m = ReduceMax(b, axes) y = Add(r, m) }"""


@pytest.mark.parametrize("target", [11, 13, 17, 18, 23])
@pytest.mark.parametrize("model", [parse(OLD, 9, 4, eps=1e-3), parse(NEW, 21, k=[-1, 2], axes=[1])], ids=["up", "down"])
def test_another_opset(model, target):
    result = tracefold.optimize(model, opset=target)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.model.opset_import[0].version == target
    assert "the two opsets agree" in entry(result)["verification"]
    assert ops(result.model)["LayerNormalization"] == (target >= 17 and "Sqrt" in ops(model))


def test_an_op_that_the_opset_lacks_is_named():
    with pytest.raises(TracefoldError, match="to 17: the RegexFullMatch node 'find' does not fit that opset"):
        tracefold.optimize(parse("(string[2] x) => (bool[2] y) { [find] y = RegexFullMatch(x) }", 20), opset=17)


def test_a_conversion_that_changes_the_result_fails(monkeypatch):
    monkeypatch.setitem(UPGRADES, ("Softmax", 13), lambda op, b: None)
    with pytest.raises(tracefold.CheckError, match="at the other opset"):
        tracefold.optimize(parse(OLD, 9, 4, eps=1e-3), opset=18)


def test_a_conversion_that_fails_is_not_blamed_on_a_rewrite(monkeypatch):
    checks = []
    monkeypatch.setattr(changing, "verify_models", lambda *_, **__: checks.append(1) or Verdict(FAILED, "it differs"))
    model = parse("(float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Tanh(b) }", 17)
    with pytest.raises(tracefold.CheckError, match="at the other opset, it differs"):
        tracefold.optimize(model, opset=20)
    assert len(checks) == 1


def converted(model, target, **options):
    result = tracefold.optimize(model, opset=target, verify=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == target
    return result


def case(nodes, source, targets, interface="(float[N,4,H,W] x) => (float[?,?,?,?] y)", **constants):
    model = parse(f"{interface} {{ {nodes} }}", source, **constants)
    return [pytest.param(model, target, id=f"{nodes[:50]} from {source} to {target}") for target in targets]


NEAREST = 'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
DETECTOR = f"""c = Conv<pads=[1,1,1,1]>(x, w) g = Sigmoid(c) m = Mul(c, g) p, q = Split<axis=-3, num_outputs=2>(m)
    k = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], ceil_mode=0, dilations=[1,1]>(q) j = Concat<axis=-3>(p, k)
    u = Resize<{NEAREST}>(j, , s) y = Softmax<axis=1>(u)"""
BRANCHES = """c = ReduceSum<keepdims=0>(x) z = Sub(c, c) p = Greater(c, z) y = If(p) <
    then_branch = t () => (float[?,?,?,?] a) { a = ReduceMean(x, axes) },
    else_branch = e () => (float[?,?,?,?] b) { b = ReduceMax(x, axes) }>"""
HALF_PIXEL_FOR_NN = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'
SYMMETRIC = 'coordinate_transformation_mode="half_pixel_symmetric"'
SHRINK = [1, 1, 0.6, 0.6]
CASES = [
    *case(DETECTOR, 19, [11, 12, 13, 17], w=(4, 4, 3, 3), s=[1, 1, 2.0, 2]),
    *case(f"y = Resize<{NEAREST}>(x, , s)", 17, [7, 9, 10], s=[1, 1, 2.0, 2]),
    *case('y = Resize<mode="linear", axes=[3,2]>(x, , , n)', 18, [11, 17], n=[5, 9]),
    *case(f'y = Resize<mode="linear", {SYMMETRIC}>(x, , s)', 19, [17], s=SHRINK),
    *case("y = Resize(x, s)", 10, [11, 13, 17], s=SHRINK),
    *case(f"y = Resize<{HALF_PIXEL_FOR_NN}>(x, e, s)", 11, [13], e=np.zeros(0, "f"), s=SHRINK),
    *case("y = Upsample(x, s)", 9, [7, 10, 11, 21], s=[1, 1, 2.5, 2]),
    *case("y = LogSoftmax<axis=1>(x)", 13, [7, 12]),
    *case("y = Hardmax<axis=2>(x)", 11, [13]),
    *case(BRANCHES, 18, [11, 17], axes=[1]),
    *case("n = LayerNormalization<axis=-2>(x, s, s) g = Gelu(n) y = HardSwish(g)", 20, [9, 13, 16], s=[[0.5]]),
    *case("y = GroupNormalization<num_groups=2>(x, s, t)", 21, [11, 18], s=(4,), t=(4,)),
    *case("y = ReduceL1<noop_with_empty_axes=1>(x)", 18, [13]),
    *case('y = Pad<mode="wrap">(x, p, , a)', 19, [11, 18], p=[1, 2], a=[-1]),
    *case("y = Pad(x, p, v, a)", 18, [10], p=[1, 2], v=1.5, a=[-1]),
    *case("g = Gather<axis=-1>(x, i) y = Unsqueeze(g, a)", 13, [9], i=-1, a=[-2]),
    *case("y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", 22, [17]),
    *case("y = AveragePool<kernel_shape=[1,1], strides=[2,3], ceil_mode=1>(x)", 22, [17]),
    *case("i = Cast<to=7>(x) c = Clip(i, l, h) r = Relu(c) y = Cast<to=1>(r)", 18, [11], l=-1, h=2),
    *case('y = Einsum<equation="bcij,bckj->bcik">(x, x)', 18, [11]),
    *case('y = Einsum<equation="...ij,...ij">(x, x)', 18, [11], "(float[N,4,H,W] x) => (float[?,?] y)"),
    *case("t = Transpose<perm=[0,2,3,1]>(x) g = MatMul(t, w) y = GridSample(x, g)", 16, [11, 20], w=(4, 2)),
    *case("y = Attention(x, x, x, m)", 23, [13, 24], "(float[N,4,3,W] x) => (float[?,?,?,?] y)", m=(3, 3)),
]


@pytest.mark.parametrize(("model", "target"), CASES)
def test_a_conversion_is_valid_and_computes_the_same(model, target):
    result = converted(model, target)
    for feed in feeds_for(model, [(2, 5, 4), (1, 17, 7)]):
        assert_same(run(model, feed), run(result, feed), 1e-5)
    if target < 11:
        axes = [each for node in nodes_of(result.graph) for each in node.attribute if each.name in ("axis", "axes")]
        assert all(min([each.i, *each.ints]) >= 0 for each in axes)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0), (0, 0)])
def test_a_reshape_with_allowzero_still_takes_empty_inputs(shape):
    nodes = "s = Shape(x) f = Reshape(x, all) t = Concat<axis=0>(one, s) e = Exp(f) y = Reshape<allowzero=1>(e, t)"
    model = parse(f"(float[A,B] x) => (float[1,A,B] y) {{ {nodes} }}", all=[-1], one=[1])
    x = floats(*shape)
    assert_same([np.exp(x)[None]], run(converted(model, 13), {"x": x}), 1e-6)


@pytest.mark.parametrize("width", ["8", "W"])
@pytest.mark.parametrize("order", ["n, rest", "rest, n"])
@pytest.mark.parametrize("batch", [0, 3])
def test_a_rest_beside_an_empty_batch_is_worked_out_as_onnxruntime_does(batch, order, width):
    nodes = f"n = Shape<end=1>(x) t = Concat<axis=0>({order}, two) y = Reshape<allowzero=1>(x, t)"
    model = parse(f"(float[N,{width}] x) => (float[?,?,2] y) {{ {nodes} }}", rest=[-1], two=[2])
    feed = {"x": floats(batch, 8)}
    assert_same(run(model, feed), run(converted(model, 11), feed))


def test_a_layer_norm_keeps_a_small_variance_beside_a_large_mean():
    model = parse("(float[1,4] x) => (float[1,4] y) { y = LayerNormalization(x, s) }", s=[1.0] * 4)
    [y] = run(converted(model, 13), {"x": np.float32([[9999, 10001, 9999, 10001]])})
    np.testing.assert_allclose(y, [[-1, 1, -1, 1]], 1e-4)


def test_a_bernoulli_is_not_replaced_by_its_body_which_inverts_the_probability():
    with pytest.raises(TracefoldError, match="it has no Bernoulli"):
        converted(parse("(float[2] x) => (float[2] y) { y = Bernoulli(x) }"), 13)


def test_a_mask_that_broadcasts_over_the_keys_is_not_padded_at_opset_24():
    model = parse("(float[1,1,3,2] x, float[3,1] m) => (float[1,1,3,2] y) { y = Attention(x, x, x, m) }", 23)
    feed = {"x": floats(1, 1, 3, 2), "m": floats(3, 1)}
    unmasked = run(parse("(float[1,1,3,2] x) => (float[1,1,3,2] y) { y = Attention(x, x, x) }", 23), {"x": feed["x"]})
    assert_same(unmasked, run(converted(model, 24), feed), 1e-5)


def test_broadcasting_before_opset_7_keeps_its_axis():
    model = parse("(float[2,3,3] x) => (float[2,3,3] y) { y = Add<broadcast=1, axis=1>(x, w) }", 6, 4, w=[1.0, 2, 3])
    x = floats(2, 3, 3)
    assert_same([x + np.float32([[1], [2], [3]])], run(converted(model, 13), {"x": x}))


def test_a_node_keeps_its_name_and_its_module():
    model = parse("(float[2,3] x) => (float[2,1] y) { [pool] y = ReduceMean<axes=[1]>(x) }", 17)
    model.graph.node[0].metadata_props.add(key="namespace", value="head")
    [node] = converted(model, 21).graph.node
    assert (node.name, node.metadata_props[0].value) == ("pool", "head")


def test_a_wrongly_declared_output_does_not_stop_a_conversion():
    model = parse("(float[N,8] x) => (float[1,T] y) { y = Reshape(x, s) }", 12, s=[-1, 2, 4])
    assert entry(tracefold.optimize(model, opset=23, verify=True))["verified"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ('y = ScatterND<reduction="max">(x, i, x)', "the ScatterND node .* has no reduction 'max'"),
        ("y = ReduceMax(x, a)", "the ReduceMax node .* needs constant axes"),
    ],
)
def test_a_form_that_the_opset_lacks_is_refused(nodes, cause):
    with pytest.raises(TracefoldError, match=cause):
        converted(parse(f"(float[2,3] x, int64[1] a) => (float[?,?] y) {{ {nodes} }}", i=[[1], [0]]), 17)


def test_a_change_that_nobody_has_reviewed_is_refused(monkeypatch):
    monkeypatch.setattr(conversion, "EXTENSIONS", EXTENSIONS - {("Sin", 22)})
    with pytest.raises(TracefoldError, match="another Sin, which changed in opset 22"):
        converted(parse("(float[2] x) => (float[2] y) { y = Sin(x) }"), 23)


def test_every_op_can_go_up_through_every_change():
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    changes = {(each.name, each.since_version) for each in schemas if onnx.defs.has(each.name, each.since_version - 1)}
    not_installed = range(onnx.defs.onnx_opset_version() + 1, NEWEST_REVIEWED[""] + 1)  # with an older onnx
    assert {change for change in (*EXTENSIONS, *UPGRADES) if change[1] not in not_installed} <= changes
    missing = {change for change in changes - {*EXTENSIONS, *UPGRADES} if 7 < change[1] <= NEWEST_REVIEWED[""]}
    assert missing == {("GroupNormalization", 21)}  # It is spelled out.


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_heavy_model_is_checked_at_a_newer_opset_node_by_node(monkeypatch, is_wrong):
    monkeypatch.setattr(rewritten, "_LIGHT_BYTES", 0)
    model = parse(OLD, 9, 4, eps=1e-3)
    if is_wrong:
        monkeypatch.setitem(UPGRADES, ("Softmax", 13), lambda op, b: None)
        with pytest.raises(tracefold.CheckError, match="at the other opset"):
            tracefold.optimize(model, opset=18)
    else:
        assert "agree in each node that changed" in entry(tracefold.optimize(model, opset=18))["verification"]
