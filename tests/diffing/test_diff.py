import json
import random
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import tracefold
from model_pairs import layers, scrambled
from random_graphs import random_graph
from support import FUNCTION, SAMPLES, floats, layer, parse, save
from tracefold.fingerprint import matching
from tracefold.fingerprint.outline import Outline

TWELVE = range(12)
X, XY = "(float[N,2] x) => (float[N,2] y) ", "(float[2] a, float[2] b) => (float[2] y) "
BRANCHES = """(bool c, float[2] x) => (float[2] y) { y = If(c) <
    then_branch = t () => (float[2] p) { i = Abs(x) p = Neg(i) },
    else_branch = e () => (float[2] q) { q = Mul(x, w) }> }"""
LOOP = """(int64 n, float[2] x) => (float[2] y) { y, z = Loop(n, , x, x) <
    body = b (int64 i, bool c, float[2] u, float[2] v) => (bool d, float[2] s, float[2] t) {
        d = Identity(c) s = Sub(u, v) t = Exp(v) }> }"""
CALL = (
    X + "{ y = local.F(x) } " + FUNCTION + "F <slope: float = 0.5> (a) => (b) "
    "{ k = Constant<value_float=2.0>() m = Mul(a, k) b = LeakyRelu<alpha: float = @slope>(m) }"
)


def model(text, **constants):
    return parse(text, domains=["local", "ai.onnx.ml"], **{"w": (2,), **constants})


def messages(a, b):
    return [change["message"] for change in tracefold.diff(a, b).changes]


def ops_of(change):
    return [sorted(node["op"] for node in change["nodes"][side]) for side in ("before", "after")]


@pytest.mark.parametrize("original", [layers(TWELVE), *map(model, (BRANCHES, LOOP, CALL))], ids=range(4))
def test_names_and_order_do_not_count(original):
    result = tracefold.diff(original, scrambled(original))
    assert (result.verdict, result.changes) == ("identical", [])


def test_how_constants_are_stored_does_not_count():
    inline = parse(X + "{ w = Constant<value_floats=[1.0, 2.0]>() dead = Exp(x) y = Mul(x, w) }")
    stored = parse(X + "{ y = Mul(x, w) }", w=[1.0, 2.0])
    external = save(stored, "m.onnx", save_as_external_data=True, size_threshold=0)
    assert tracefold.diff(inline, external).verdict == "identical"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("place", [0, 7, 11])
def test_one_op_in_one_of_twelve_layers(place, shared):
    swapped = scrambled(layers(TWELVE, swapped=[place], shared=shared))
    result = tracefold.diff(layers(TWELVE, shared=shared), swapped)
    [change] = result.changes
    assert (result.verdict, change["code"]) == ("structure", "nodes_replaced")
    assert (change["module"], ops_of(change)) == (f"encoder.layer.{place}", [["Erf"], ["Tanh"]])
    assert change["nodes"]["after"][0]["outputs"] == ["float[N,4]"]


@pytest.mark.parametrize("named", [False, True])
def test_swaps_are_found_when_all_weights_differ_too(named):
    changed = scrambled(layers(TWELVE, swapped=[2, 3, 9], seed=1, named=named), keep_node_names=True)
    changes = tracefold.diff(layers(TWELVE, named=False), changed).changes
    assert [change["nodes"]["before"][0]["name"] for change in changes[:3]] == ["l2_e", "l3_e", "l9_e"]
    assert [change["code"] for change in changes] == ["nodes_replaced"] * 3 + ["constant_changed"] * 24


@pytest.mark.parametrize("place", [0, 5, 11])
def test_a_layer_is_removed_or_inserted_and_the_rest_renumbered(place):
    whole, cut = layers(TWELVE), layers([index for index in TWELVE if index != place])
    [removed], [added] = tracefold.diff(whole, cut).changes, tracefold.diff(cut, whole).changes
    one_layer = sorted(node.op_type for node in whole.graph.node[:9])
    assert (removed["code"], ops_of(removed)) == ("nodes_removed", [one_layer, []])
    assert (added["code"], ops_of(added)) == ("nodes_added", [[], one_layer])
    assert removed["module"] == added["module"] == f"encoder.layer.{place}"


def test_modules_pair_the_layers_whose_weights_all_differ():
    first, *rest = tracefold.diff(layers(TWELVE), layers(range(11), seed=1)).changes
    assert (first["code"], first["module"], len(rest)) == ("nodes_removed", "encoder.layer.11", 22)


def test_twin_branches_are_told_apart_by_their_readers():
    twins = X + "{ a = Exp(x) b = Exp(x) c = Sin(a) d = Sin(b) e = %s(d) y = Sub(c, e) }"
    assert messages(model(twins % "Abs"), model(twins % "Neg")) == ["@4_Abs was replaced by @4_Neg, at `e`"]


def test_nodes_inserted_into_a_chain_without_weights():
    def chain(ops):
        body = " ".join(f"h{place + 1} = {op}(h{place})" for place, op in enumerate(ops))
        return parse(f"(float[2] h0) => (float[2] y) {{ {body} y = Abs(h{len(ops)}) }}")

    plain = ["Sin", "Cos", "Exp"] * 6
    changes = tracefold.diff(chain(plain), chain([*plain[:4], "Neg", *plain[4:14], "Erf", *plain[14:]])).changes
    assert list(map(ops_of, changes)) == [[[], ["Neg"]], [[], ["Erf"]]]


EDITS = [
    (XY + "{ y = Sub(a, b) }", "(a, b)", "(b, a)", "structure", "input 0 of @0_Sub was input `a` and is now input `b`"),
    (XY + "{ y = Sub(a, b) }", "a, float[2] b", "b, float[2] a", "structure", "the order of the inputs changed"),
    (XY + "{ y = Div(a, b) }", "b", "c", "structure", "input `b` is now called `c`"),
    (XY + "{ y = Neg(a) }", ", float[2] b", "", "structure", "input `b` (float[2]) was removed"),
    (XY + "{ y = Neg(a) }", "y)", "y, float[2] b)", "structure", "output `b` (float[2]) was added"),
    (XY + "{ y = Sub(a, w) }", "w)", "b)", "structure", "input 1 of @0_Sub was constant `w` and is now input `b`"),
    (X + "{ y = Neg(x) }", "float", "double", "structure", "input `x` changed from float[N,2] to double[N,2]"),
    (X + "{ y = Neg(x) }", "N,", "8,", "sizes", "input `x` changed from float[N,2] to float[8,2]"),
    (X + "{ y = Elu(x) }", "Elu", "Elu<alpha=2.0>", "structure", "`alpha` of @0_Elu changed from its default to 2.0"),
    (X + "{ y = Elu<alpha=0.0>(x) }", "0.0", "-0.0", "structure", "changed from 0.0 to -0.0"),
    (X + "{ y = Clip(x, w) }", "x, w", "x, , w", "structure", "input 1 of @0_Clip was constant `w` and is now nothing"),
    (X + "{ y, z = Split<num_outputs=2>(x) }", "y, z", "z, y", "structure", "is now output 1 of @0_Split"),
    (X + "{ y = Split(x) }", "y =", "y, z =", "structure", "a node's optional outputs"),
    (X + "<int64[1] k = {0}> { y = ReduceMax(x, k) }", "{0}", "{1}", "structure", "(it changed from [0] to [1])"),
    (X + "<int64[1] k = {4}> { y = Reshape(x, k) }", "{4}", "{6}", "sizes", "(it changed from [4] to [6])"),
    (X + "<float k = {1}> { y = Mul(x, k) }", "{1}", "{2}", "constants", "`k` changed from 1.0 to 2.0"),
    (X + "<float k = {1}> { y = Pow(x, k) }", "float k", "int32 k", "structure", "changed type from float to int32"),
    (X + "<float k = {1}> { y = Mul(x, k) }", "float k", "float[1] k", "sizes", "`k` changed shape from [] to [1]"),
    (X + "<float k = {1}, float l = {1}> { y = Sum(x, k, k) }", "k, k", "k, l", "structure", "now have separate"),
    (XY + "<float[2] b = {1, 2}> { y = Sub(a, b) }", "{1, 2}", "{1, 3}", "constants", "`b` changed"),
    (XY + "<float[2] b = {1, 2}> { y = Sub(a, b) }", "<float[2] b = {1, 2}>", "", "structure", "the default of input"),
    (X + "{ y = ai.onnx.ml.Scaler<scale=[1.0]>(x) }", "1.0", "2.0", "constants", "from [1.0] to [2.0]"),
    (X + "{ y = ai.onnx.ml.Scaler<scale=[1.0]>(x) }", "1.0", "1.0, 1.0", "structure", "from [1.0] to [1.0, 1.0]"),
    (X + "{ y = Neg(x) }", "Neg", "local.Neg", "structure", "@0_Neg was replaced by @0_Neg"),
    (X + "{ y = Neg(x) }", "y = Neg", "z = local.Log(x) y = Neg", "structure", "@0_Log was added"),
    (BRANCHES, "Abs", "Exp", "structure", "@1_Abs was replaced by @1_Exp, at `i`, in the then_branch of @0_If"),
    (LOOP, "Sub(u, v)", "Sub(v, u)", "structure", "in the body of @0_Loop"),
    (CALL, "Mul", "Div", "structure", "in the function local.F"),
    (CALL, "2.0", "3.0", "structure", "`k` is inside a function, so it cannot be promoted"),
    (CALL, "0.5", "0.25", "structure", "the opsets or defaults of the function local.F changed"),
]


@pytest.mark.parametrize(("text", "old", "new", "verdict", "expected"), EDITS, ids=[edit[-1] for edit in EDITS])
def test_an_edit_is_named(text, old, new, verdict, expected):
    before, after = model(text), model(text.replace(old, new))
    result = tracefold.diff(before, after)
    assert (result.verdict, tracefold.diff(after, before).verdict) == (verdict, verdict)
    assert expected in result.changes[0]["message"]
    assert all(result.render(form) for form in ("text", "json", "markdown", "html"))


def test_nodes_that_became_a_constant():
    computed, stored = model(X + "{ e = Exp(w) y = Mul(x, e) }"), model(X + "{ y = Mul(x, w) }")
    assert messages(computed, stored) == ["@0_Exp was removed, leaving the constant `w`, at `e`"]
    assert messages(stored, computed) == ["@0_Exp was added in place of the constant `w`, at `e`"]


def test_a_region_is_placed_in_the_module_that_holds_nearly_all_of_it():
    whole = layers(range(3))
    for node in whole.graph.node[9:15]:
        node.name = node.name.replace("layer.1/", "layer.1/attention/")
    assert tracefold.diff(whole, layers([0, 2])).changes[0]["module"] == "encoder.layer.1"


def test_a_node_that_moves_out_of_a_branch():
    moved = BRANCHES.replace("i = Abs(x)", "").replace("{ y = If", "{ i = Abs(x) y = If")
    assert tracefold.diff(model(BRANCHES), model(moved)).verdict == "structure"


def test_another_opset():
    text = X + "{ y = Softmax(x) }"
    assert messages(parse(text, opset=12), parse(text, opset=13)) == ["opset ai.onnx changed from 12 to 13"]


def test_sparse_and_text_constants():
    def sparse(value):
        result = parse(X + "{ y = Mul(x, s) }")
        values, indices = (onnx.numpy_helper.from_array(each, "s") for each in (np.float32([value]), np.int64([0])))
        result.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2]))
        return result

    assert messages(sparse(1), sparse(2)) == ["the sparse tensors changed"]
    texts = [parse("() => (string[2] y) { y = Identity(s) }", s=np.array(["a", last], object)) for last in "bc"]
    assert messages(*texts) == ["`s` cannot be fed from an .npz file, so it cannot be promoted (it changed)"]


def test_what_is_not_run_is_only_noted():
    plain, described = layers(range(2)), onnx.shape_inference.infer_shapes(layers(range(2)))
    described.producer_name, described.ir_version = "exporter", 9
    described.metadata_props.add(key="id2label", value="{}")
    report = tracefold.diff(plain, described).report
    assert (report["verdict"], len(report["notes"])) == ("identical", 3)


@pytest.mark.parametrize("seed", range(40))
def test_no_random_edit_goes_unlisted(seed):
    rng, before = random.Random(seed), layers(range(3), shared=seed % 2)
    after = layers(range(3), shared=seed % 2)
    for _ in range(rng.randint(1, 3)):
        position = rng.randrange(9, len(after.graph.node))
        node = after.graph.node[position]
        earlier = [each.output[0] for each in after.graph.node[:position] if each.output[0] not in node.input]
        node.input[0] = rng.choice(earlier)
    result = tracefold.diff(before, scrambled(after))
    assert result.verdict == "structure"
    assert "part_changed" not in [change["code"] for change in result.changes]
    assert "<svg" in result.render("html")


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed):
    (original, _), (edited, _) = random_graph(seed), random_graph(seed)
    assert tracefold.diff(original, scrambled(original, seed)).verdict == "identical"
    needed, live = {each.name for each in edited.graph.output}, []
    for node in reversed(edited.graph.node):
        if needed.intersection(node.output) and node.op_type != "Constant":
            needed.update(node.input)
            live.append(node)
    random.Random(seed).choice([node for node in live if node.op_type != "Loop"]).op_type = "Unheard"
    [change] = tracefold.diff(original, scrambled(edited, seed)).changes
    assert (len(change["nodes"]["before"]), ops_of(change)[1]) == (1, ["Unheard"])


def test_the_work_grows_with_the_nodes():
    def calls(count):
        pair = layers(range(count), named=False), layers(range(count), range(0, count, 2), seed=1, named=False)
        seen = []
        sys.setprofile(lambda frame, event, _: frame.f_code.co_filename == matching.__file__ and seen.append(event))
        try:
            tracefold.diff(*pair)
        finally:
            sys.setprofile(None)
        return len(seen)

    assert 0 < calls(100) <= 12 * calls(10)


def values_of(before, after):
    pair = (parse("() => (float[?] y) { y = Identity(w) }", w=array) for array in (before, after))
    result = tracefold.diff(*pair)
    [change] = json.loads(result.render("json"), parse_constant=pytest.fail)["changes"]
    assert "w" in result.render("html")
    return change["values"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rank", [1, 8, 40, None])
def test_how_much_and_whether_by_a_low_rank(dtype, rank):
    base = floats(700, 200).astype(dtype)
    delta = floats(700, rank or 200, seed=1).astype(float) @ floats(rank or 200, 200, seed=2) / 20
    tuned = (base.astype(float) + delta).astype(dtype)
    difference = tuned.astype(float) - base.astype(float)
    assert values_of(base, tuned) == {
        "size": base.size,
        "changed": np.count_nonzero(difference),
        "largest": pytest.approx(np.abs(difference).max()),
        "relative": pytest.approx(np.linalg.norm(difference) / np.linalg.norm(base.astype(float)), rel=1e-4),
        "rank": rank,
        "not_finite": [0, 0],
    }


def test_rows_that_a_sample_misses_have_no_low_rank():
    base = floats(2000, 200)
    tuned = base.copy()
    tuned[[row for row in range(300) if row not in np.linspace(0, 1999, 72, dtype=int)]] *= 2
    assert values_of(base, tuned)["rank"] is None


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            np.float32([1, np.nan, 3]),
            np.float32([np.inf, np.nan, 4]),
            {"changed": 2, "largest": 1, "not_finite": [1, 2]},
        ),
        (np.float32([0, 0]), np.float32([0, -0.0]), {"changed": 1, "largest": 0, "relative": None}),
        (np.float32([3e38, 1]), np.float32([-3e38, 1]), {"relative": pytest.approx(2), "not_finite": [0, 0]}),
        (np.float64([1e308, 1]), np.float64([-1e308, 1]), {"changed": 1}),
        (np.uint8([200, 1]), np.uint8([10, 1]), {"largest": 190}),
        (np.int64([2**62, 1]), np.int64([2**62 + 1, 1]), {"changed": 1}),
        (np.array([7, 1, 2], ml_dtypes.int4), np.array([-8, 1, 2], ml_dtypes.int4), {"largest": 15}),
        (np.array([True, False]), np.array([True, True]), {"changed": 1}),
        (floats(40, 40), floats(40, 40) * np.nan, {"rank": None, "not_finite": [0, 1600]}),
    ],
)
def test_awkward_values(before, after, expected):
    values = values_of(before, after)
    assert {key: values[key] for key in expected} == expected


def test_equal_nans_are_identical():
    assert tracefold.diff(layer(w=np.nan), layer(w=np.nan)).verdict == "identical"


def test_no_weight_is_in_memory_whole():
    weight, text = floats(4096, 1024), "(float[N,4096] x) => (float[N,1024] y) { y = MatMul(x, w) }"
    paths = [save(parse(text, w=weight + shift), f"{shift}.onnx") for shift in (0, 1)]
    tracefold.diff(layer(), layer(2))  # This imports all that is needed.
    tracemalloc.start()
    [change] = tracefold.diff(*paths).changes
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert change["values"]["rank"] == 1
    assert peak < weight.nbytes / 2


def test_the_command(cli):
    first, second = SAMPLES / "update_0.onnx", SAMPLES / "update_1.onnx"
    assert cli("diff", first, first, "--exit-code").stdout.startswith("identical")
    assert cli("diff", first, second).stdout.endswith("\n`lr` changed from 0.1 to 0.09\n")
    printed = cli("diff", first, second, "--exit-code", "--format", "json", status=3).stdout
    assert json.loads(printed) == tracefold.diff(first, second).report
    assert "missing.onnx" in cli("diff", first, "missing.onnx", "--exit-code", status=1).stderr
    with pytest.raises(tracefold.OptionError, match="no format 'dot'"):
        tracefold.diff(first, second).render("dot")


def test_changes_that_look_the_same_are_told_once():
    text = tracefold.diff(layers(TWELVE), layers(TWELVE, swapped=TWELVE)).render()
    assert text.splitlines()[1:] == [
        "@6_Erf was replaced by @6_Tanh, in `encoder.layer.0`",
        "  - Erf(float[N,4]) -> float[N,4]",
        "  + Tanh(float[N,4]) -> float[N,4]",
        "  and 11 more like it, in encoder.layer.1, encoder.layer.2, encoder.layer.3 and 8 more",
    ]


def test_shapes_that_change_alike_are_told_once():
    text = X + "<int64[2] k = {4, 1}, int64[2] l = {4, 1}> { a = Reshape(x, k) b = Reshape(x, l) y = Add(a, b) }"
    assert tracefold.diff(model(text), model(text.replace("{4", "{6"))).render().splitlines()[1:] == [
        "`k` decides a shape, so it cannot be promoted (it changed from [4, 1] to [6, 1])",
        "  and 1 more like it, in l",
    ]


def test_a_failed_gate_leads_with_the_same_findings(cli):
    old, new = save(layers(TWELVE), "old.onnx"), save(layers(TWELVE, swapped=[7], seed=1), "new.onnx")
    flags = ["--history", "ci.db", "--no-verify", "-o", "out.onnx"]
    cli("optimize", old, *flags)
    finding = messages(old, new)[0]
    assert finding == "@69_Erf was replaced by @69_Tanh, in `encoder.layer.7`"
    assert (
        f"new.onnx: {finding}\n"
        in cli("optimize", new, *flags, "--max-compiles", 0, "--report", "r.md", status=3).stderr
    )
    lines = [line for line in Path("r.md").read_text(encoding="utf-8").splitlines() if line]
    assert lines[2] == "## What changed in new.onnx"
    assert lines[3] in cli("diff", old, new, "--format", "markdown").stdout.splitlines()
    assert len(lines) < 12


def test_a_history_without_wiring_still_gives_reasons(cli, monkeypatch):
    pack, flags = Outline.pack, ["--history", "ci.db", "--no-verify", "-o", "out.onnx"]
    with monkeypatch.context() as patch:
        patch.setattr(Outline, "pack", lambda outline: pack(replace(outline, vertices=[], parts={})))
        cli("optimize", save(layers(TWELVE), "old.onnx"), *flags)
    for changed, reason in [({"swapped": [7]}, "1 more Tanh, 1 fewer Erf"), ({"seed": 1}, "`w0q` changed")]:
        new = save(layers(TWELVE, **changed), "new.onnx")
        assert reason in cli("optimize", new, *flags, "--max-compiles", 0, status=3).stderr
