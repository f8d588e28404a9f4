"""--base keeps a model's weights baked in, and feeds what its fine-tunes change."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tracefold
from calls import Call, changed, low_rank
from support import assert_same, floats, ops, parse, run, save, session, weights
from tracefold.variants.base.low_rank import BaseMatrix

W, V = (48, 64), (64, 40)
MLP = "(float[N,48] x) => (float[N,40] y) { m = MatMul(x, w) a = Add(m, b) t = Tanh(a) y = MatMul(t, v) }"


def mlp(text=MLP, **constants):
    return parse(text, **({"w": 0.2 * floats(*W), "b": np.zeros(64, np.float32), "v": V} | constants))


def lora(model, seed, rank=4, names=("w",)):
    return changed(model, **{name: low_rank(weights(model)[name].shape, rank, seed) for name in names})


@pytest.fixture
def rebased(cli, tmp_path):
    def call(base, models, *flags, **options):
        return Call(cli, tmp_path, models, "--base", save(base, tmp_path / "base.onnx"), *flags, **options)

    return call


def test_fine_tunes_of_any_rank_share_the_base(rebased):
    base = mlp()
    call = rebased(base, [base, lora(base, 1, 2), changed(lora(base, 2, 7, "wv"), b=floats(64))])
    assert call.compiles == 1
    assert call.shapes(2) == {
        "b": (64,),
        "w.lora_a": (48, 7),
        "w.lora_b": (7, 64),
        "v.lora_a": (64, 7),
        "v.lora_b": (7, 40),
    }
    assert call.shapes(0) == call.shapes(1) == call.shapes(2)
    assert not call.feeds(1)["w.lora_a"][:, 2:].any()
    declared = {each.name: each.type.tensor_type.shape.dim for each in call.program().graph.input[1:]}
    assert {name: tuple(dim.dim_value for dim in dims) for name, dims in declared.items()} == call.shapes(2)
    assert not any(array.any() for array in call.feeds(0).values())
    assert_same(weights(base)["w"], weights(call.program())["w"])
    assert "`w` and 1 more changed from the base by rank 7: fed as factors" in call.entries[0]["reason"]
    assert [entry["notes"] for entry in call.entries] == [[], [], []]


USES = {
    "left": "(float[64,N] x) => (float[48,N] y) { y = MatMul(w, x) }",
    "vector": "(float[48] x) => (float[64] y) { y = MatMul(x, w) }",
    "batched": "(float[N,M,48] x) => (float[N,M,64] y) { y = MatMul(x, w) }",
    "transposed": "(float[N,M,64] x) => (float[N,M,48] y) { t = Transpose(w) y = MatMul(x, t) }",
    "gemm": "(float[64,N] x) => (float[N,48] y) { y = Gemm<transA=1, transB=1, alpha=0.5>(x, w) }",
    "gemm, left": "(float[N,48] x) => (float[64,N] y) { y = Gemm<transA=1, transB=1>(w, x) }",
    "tied": "(int64[N,M] i) => (float[N,M,48] y) { e = Gather(w,i) a = Identity(w) t = Transpose(a) y = MatMul(e,t) }",
    "branch": """(float[N,48] x, bool c) => (float[N,?] y) { y = If<
        then_branch = a () => (float[N,64] p) { p = MatMul(x, w) },
        else_branch = b () => (float[N,48] q) { q = Neg(x) }>(c) }""",
}


@pytest.mark.parametrize("text", USES.values(), ids=USES)
def test_each_kind_of_product_takes_factors(rebased, text):
    base = parse(text, w=W)
    call = rebased(base, [lora(base, 1), lora(base, 2)])
    assert call.compiles == 1
    assert sorted(call.shapes(0).values()) in ([(4, 64), (48, 4)], [(4, 48), (64, 4)])


def test_a_matrix_that_is_not_only_multiplied_is_fed_whole(rebased):
    base = parse("(float[N,48] x) => (float[N,64] y) { s = Sin(w) y = MatMul(x, s) }", w=W)
    assert rebased(base, [lora(base, 1), lora(base, 2)]).shapes(0) == {"w": W}


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 2e-2), ("double", 1e-12)])
def test_other_float_types(rebased, dtype, rtol):
    base = parse(f"({dtype}[N,48] x) => ({dtype}[N,64] y) {{ y = MatMul(x, w) }}", w=floats(*W).astype(dtype))
    change = floats(48, 3).astype(float) @ floats(3, 64).astype(float)
    call = rebased(base, [changed(base, w=0.1 * change)], rtol=rtol)
    assert call.shapes(0)["w.lora_a"] == (48, 3)


def test_a_full_fine_tune_gets_a_reason_and_a_program_of_its_own(rebased):
    base = mlp()
    call = rebased(base, [lora(base, 1), changed(base, w=floats(*W, seed=5), v=floats(*V, seed=6)), lora(base, 2)])
    assert [entry["compiled"] for entry in call.entries] == [True, True, False]
    assert call.entries[1]["reason"] == "it does not fit the base: 2 weights of 2 changed, and none by a low rank"
    assert call.entries[1]["notes"] == [call.entries[1]["reason"]]
    assert call.feeds(1) == {}


def test_a_dense_change_does_not_cost_the_others_their_factors(rebased):
    base = mlp()
    call = rebased(base, [lora(base, 1, names="wv"), changed(lora(base, 2), v=floats(*V))])
    assert "v.lora_a" in call.feeds(0)
    assert sorted(call.feeds(1)) == ["v", "w.lora_a", "w.lora_b"]
    assert call.entries[1]["reason"].startswith("`v` differs from the base by more than a low rank")


def test_another_model_is_said_not_to_fit(rebased):
    call = rebased(mlp(), [parse("(float[N] x) => (float[N] y) { y = Relu(x) }")])
    assert call.entries[0]["reason"].startswith("it does not fit the base: 4 nodes (2 MatMul, 1 Add, 1 Tanh) were")


def test_fine_tunes_with_a_new_head_still_use_the_base(rebased):
    headed = MLP.replace("float[N,40]", "float[N,3]").replace("MatMul(t, v)", "Gemm(t, head)")
    models = [lora(mlp(headed, head=floats(64, 3, seed=seed)), seed) for seed in (1, 2)]
    call = rebased(mlp(), models)
    assert call.compiles == 1
    assert call.shapes(1) == {"w.lora_a": (48, 4), "w.lora_b": (4, 64), "head": (64, 3)}


EXPORTED = """(float[N,M,48] x) => (float[N,M,40] y) {
    wt = Transpose(w) m = MatMul(x, wt) a = Add(m, b) t = Tanh(a) twin = Identity(b) s = Add(t, twin)
    k = Constant<value_floats=[2.0]>() kk = Mul(k, k) u = Mul(s, kk) vt = Transpose(v) y = MatMul(u, vt) }"""


def test_models_that_optimize_or_train_wrote_share_the_program(rebased):
    base = mlp(EXPORTED, w=0.2 * floats(*W[::-1]), v=V[::-1])
    data = {"x": floats(1, 2, 48), "target": floats(1, 2, 40)}  # One step on two rows changes each matrix by rank 2.
    trained = tracefold.train(base, data, lr=0.1).model
    only_v = tracefold.train(base, data, lr=0.1, trainable="v").model
    call = rebased(base, [base, lora(base, 1), tracefold.optimize(lora(base, 2)).model, trained, only_v])
    assert call.compiles == 1
    assert [np.linalg.matrix_rank(call.feeds(index)["w.lora_a"]) for index in (2, 3)] == [4, 2]
    assert not np.array_equal(call.feeds(3)["b"], call.feeds(3)["twin"])
    assert ops(call.program())["Transpose"] == 0


def test_equal_names_do_not_make_another_graph_the_base(rebased):
    base = mlp()
    other = lora(mlp(MLP.replace("Tanh", "Relu")), 2)
    assert rebased(base, [lora(base, 1), other], "--no-verify").compiles == 2


def test_a_model_keeps_its_own_metadata(rebased):
    base = mlp(EXPORTED, w=0.2 * floats(*W[::-1]), v=V[::-1])
    tuned = tracefold.optimize(lora(base, 1)).model
    onnx.helper.set_model_props(base, {"labels": "old"})
    onnx.helper.set_model_props(tuned, {"labels": "new"})
    assert [entry.value for entry in rebased(base, [tuned]).program().metadata_props] == ["new"]


def test_with_a_history_the_first_fine_tune_compiles_for_all(tmp_path):
    base = mlp()
    options = {"base": save(base, tmp_path / "base.onnx"), "history": tmp_path / "history.db"}
    models = [lora(base, 1), lora(base, 2, 3), base, lora(base, 3, names="v"), lora(base, 4, 6), lora(base, 5)]
    results = [tracefold.optimize(model, **options) for model in models]
    assert [result.report["compiles"]["after"] for result in results] == [1, 0, 0, 1, 1, 0]
    higher = "`w` changed from the base by rank 6, and the earlier program takes at most 4"
    assert results[4].report["models"][0]["reason"] == higher
    assert results[3].report["models"][0]["reason"] == "`v` changed from the base by rank 4: fed as factors"
    assert (tmp_path / "history.db").stat().st_size < 64 * 1024
    feed = {"x": floats(3, 48)}
    for model, result in zip(models, results, strict=True):
        assert_same(run(model, feed), run(result.model, feed | result.feeds), 1e-5)


@pytest.mark.parametrize(("found", "fed"), [(7, 8), (2, 2)])
def test_a_rank_near_that_of_the_other_matrices_is_taken_to_be_theirs(rebased, found, fed):
    base = mlp()
    shapes = rebased(base, [lora(lora(base, 1, 8), 2, found, "v")]).shapes(0)
    assert (shapes["w.lora_a"], shapes["v.lora_a"]) == ((48, 8), (64, fed))


def test_a_tolerance_that_factors_miss_gives_a_program_of_its_own(rebased):
    base = mlp()
    call = rebased(base, [lora(base, 1), lora(base, 2)], "--rtol", "0", "--skip-rule", "gemm_bias", rtol=0)
    assert call.compiles == 2
    assert all("program of its own" in entry["reason"] and entry["feeds"] is None for entry in call.entries)


def test_without_an_adapter_the_program_is_the_base(rebased):
    base = mlp()
    tuned = changed(lora(base, 1), b=floats(64))
    call = rebased(base, [tuned, lora(base, 2)], "--feeds-format", "adapter")
    feed, served = {"x": floats(3, 48)}, session(call.path(0), optimized=True)
    assert_same(run(base, feed), served.run(None, feed), 1e-5)
    adapter, options = ort.LoraAdapter(), ort.RunOptions()
    adapter.Load(str(call.out / call.entries[0]["feeds"]))
    options.add_active_adapter(adapter)
    assert_same(run(tuned, feed), served.run(None, feed, options), 1e-5)


def test_the_base_is_never_overwritten(cli, tmp_path):
    base = save(mlp(), tmp_path / "base.onnx")
    cli("optimize", save(lora(mlp(), 1), tmp_path / "tuned.onnx"), "--base", base, "-o", base, status=1)
    assert onnx.load(base) == mlp()


@pytest.mark.parametrize("rank", [1, 8, 16, 17, 60])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 100.0])
def test_the_rank_is_found(rank, scale):
    base = floats(256, 300)
    tuned = base + scale * low_rank(base.shape, rank, rank)
    a, b = BaseMatrix(base).factors_of(tuned)
    assert a.shape == (256, rank)
    assert_same(tuned, base + a @ b, 2e-6)


def with_one(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "extra",
    [
        1e-5 * floats(256, 300, seed=3),
        low_rank((256, 300), 100, 4),
        with_one(np.zeros((256, 300), np.float32), 0, np.nan),
    ],
    ids=["noise", "high rank", "nan"],
)
def test_what_is_more_than_rounding_is_never_left_out(extra):
    base = floats(256, 300)
    assert BaseMatrix(base).factors_of(base + low_rank(base.shape, 4, 1) + extra) is None


def test_large_weights_hide_no_change_among_small_ones():
    base = floats(256, 300)
    base[:, 0] *= 3000
    assert BaseMatrix(base).factors_of(base + 2e-5 * floats(256, 300, seed=1)) is None
