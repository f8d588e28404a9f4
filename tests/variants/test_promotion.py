"""Promotion by hand and across the models of one call."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import SAMPLES, entry, floats, layer, parse, product, run, save
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model

X = {"x": floats(2, 3)}


def structure(model):
    decoded = decode(read_model(model).lazy)
    return Fingerprint(decoded).outline().structure


def relaid(model):
    """The same model with other inner names, its nodes reversed and its initializers as Constant nodes."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    nodes = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer] + list(
        model.graph.node
    )
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(nodes))
    outer = {info.name for info in (*graph.input, *graph.output)}
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [name if name in outer else f"other/{name}" for name in names]
    return copy


def reproduce(folder, entry, feed):
    feeds = tracefold.load_feeds(Path(folder, entry["feeds"])) if entry["feeds"] else {}
    np.testing.assert_allclose(run(Path(folder, entry["output"]), feed | feeds)[0], run(entry["source"], feed)[0], 1e-6)


def test_fingerprints_are_pinned():
    """Histories hold these. A release that changes one breaks every stored history."""
    branch = """(float[N] x, bool p) => (float[N] y) { y = If(p) <then_branch = a () => (float[N] s) {
        s = Elu<alpha=0.5>(x) },
        else_branch = b () => (float[N] d) { d = local.F(x, w) }> } <domain: "local", opset_import: ["": 18]>
        F (u, v) => (r) { k = Constant<value_float=2.0>() r = Sum(u, v, k) }"""
    models = [product(1, 2), layer(), SAMPLES / "shared_bias.onnx", parse(branch, domains=["local"], w=1.0)]
    assert list(map(structure, models)) == [
        "cf96777439e0cda5565233da302ff92d",
        "bfe4bf4c56c67d6a30b8786c55f0e520",
        "8fad7f56034bee075bff051601566d93",
        "7d6d0d420b26fd3c8b9cc2f2f85bdbc4",
    ]


def test_what_is_and_is_not_part_of_a_structure():
    assert structure(layer()) == structure(layer(w=2, b=3)) == structure(relaid(layer()))
    others = [layer(alpha=0.2), layer(k=(-1, 3)), layer(size=(1, 3)), layer()]
    others[-1].opset_import[0].version = 17
    assert len({structure(model) for model in [layer(), *others]}) == 5


def test_twenty_variants_are_one_program(cli, report):
    paths = [save(layer(w=i), f"v{i}.onnx") for i in range(20)]
    cli("optimize", *paths, "--promote", "-o", "out", "--max-compiles", 1)
    result = report("out/report.json")
    assert (result["version"], result["compiles"]["before"], result["compiles"]["after"]) == (1, 20, 1)
    assert [model["compiled"] for model in result["models"]] == [True] + [False] * 19
    assert len(list(Path("out").glob("*.onnx"))) == 1
    for model in result["models"]:
        assert (model["promoted"], model["verified"], model["nodes"]) == (["w"], "passed", {"before": 7, "after": 5})
        reproduce("out", model, X)


def test_models_with_other_names_and_one_file_name_share_a_program(cli, report):
    cli("optimize", save(layer(w=2), "a/m.onnx"), save(relaid(layer(w=3)), "b/m.onnx"), "--promote", "-o", "out/")
    first, second = report("out/report.json")["models"]
    assert (first["output"], first["feeds"], second["feeds"]) == (second["output"], "m.feeds.npz", "m-2.feeds.npz")
    reproduce("out", second, X)


def test_without_promote_the_report_says_what_it_would_save(cli, report):
    result = cli(
        "optimize", *sorted(SAMPLES.glob("update_*.onnx")), SAMPLES / "update_0.onnx", "--max-compiles", 2, status=3
    )
    assert "--promote would save 5 compiles" in result.stderr
    assert "update_1.onnx: `lr` changed from 0.1 to 0.09\n" in result.stderr
    assert os.listdir("optimized") == ["report.json"]
    assert report("optimized/report.json")["compiles"] == {"before": 6, "after": 6, "promotion_would_save": 5}


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"size": (1, 3)}, "`w` changed shape from [3] to [1,3]"),
        ({"alpha": 0.2}, "attribute `alpha` of @4_LeakyRelu changed from 0.1 to 0.2"),
        ({"k": (-1, 3)}, "`k` decides a shape, so it cannot be promoted (it changed from [-1, 2] to [-1, 3])"),
    ],
)
def test_reasons(cli, report, changed, reason):
    cli(
        "optimize",
        save(layer(2), "a.onnx"),
        save(product(1, 2), "b.onnx"),
        save(layer(2, **changed), "c.onnx"),
        "--promote",
    )
    reasons = [model["reason"] for model in report("optimized/report.json")["models"]]
    assert reasons == ["first model of this structure"] * 2 + [reason]


def test_the_reason_is_given_against_the_closest_program(cli, report):
    models = [layer(), layer(alpha=0.3, size=(1, 3), k=(-1, 6)), layer(k=(-1, 1))]
    cli("optimize", *(save(model, f"{i}.onnx") for i, model in enumerate(models)), "--promote")
    assert report("optimized/report.json")["models"][2]["reason"].endswith("(it changed from [-1, 2] to [-1, 1])")


def test_by_hand_what_cannot_be_promoted_stays_and_is_reported():
    model = layer()
    model.graph.node.append(onnx.helper.make_node("Identity", ["text"], ["label"]))
    model.graph.initializer.append(onnx.helper.make_tensor("text", onnx.TensorProto.STRING, [], [b"hi"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("label", onnx.TensorProto.STRING, []))
    result = tracefold.optimize(model, promote_input="*")
    assert list(result.feeds) == entry(result)["promoted"] == ["w", "b", "c"]
    assert entry(result)["notes"] == [
        "`k` decides a shape, so it cannot be promoted",
        "`text` cannot be fed from an .npz file, so it cannot be promoted",
    ]


def test_a_shape_decider_is_found_through_arithmetic():
    graph = """(float[N,6] x) => (float[?,?] y) { s = Shape<end=1>(x) f = Cast<to=1>(s) m = Mul(f, times)
        n = Cast<to=7>(m)
        t = Concat<axis=0>(n, rest) a = Mul(x, gain) y = Reshape(a, t) }"""
    assert list(tracefold.optimize(parse(graph, times=2.0, rest=[-1], gain=2.0), promote_input="*").feeds) == ["gain"]


def test_constants_of_branches_defaults_and_outputs_are_promoted(cli, report):
    graph = """(float[2] x, bool p, float d) => (float[2] y, float shown) {{ y = If(p) <
        then_branch = a () => (float[2] s) {{ k = Constant<value_float={0}.0>() s = Sum(x, k, d) }},
        else_branch = b () => (float[2] k) {{ k = Constant<value_floats=[{0}.0, 9.0]>() }}> }}"""
    paths = [save(parse(graph.format(i), d=i / 2, shown=i / 4), f"{i}.onnx") for i in (1, 2)]
    cli("optimize", *paths, "--promote", "--verify")
    result = report("optimized/report.json")
    assert (result["compiles"]["after"], len(result["models"][1]["promoted"])) == (1, 4)
    for flag in (True, False):
        reproduce("optimized", result["models"][1], {"x": floats(2), "p": np.array(flag)})


def described(customer, w=1.0):
    model = layer(w=w)
    onnx.helper.set_model_props(model, {"licence": "MIT", "labels": f"{customer}'s classes"})
    model.doc_string = model.graph.name = model.graph.doc_string = model.producer_name = f"for {customer}"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.frombuffer(customer.encode(), np.uint8), "unread"))
    return save(model, f"{customer}.onnx")


@pytest.mark.parametrize("flags", [["--promote"], ["--promote", "--no-fold"], ["--promote-input", "w"]])
def test_a_shared_program_holds_only_the_metadata_that_all_its_models_have(cli, report, flags):
    cli("optimize", described("alice"), described("bob", w=2), "-o", "out", *flags)
    first, second = report("out/report.json")["models"]
    program = onnx.load(f"out/{second['output']}")
    onnx.checker.check_model(program)
    assert first["output"] == second["output"]
    assert [(each.key, each.value) for each in program.metadata_props] == [("licence", "MIT")]
    assert [name for name in (b"alice", b"bob") if name in program.SerializeToString()] == []
    assert second["metadata"]["labels"] == "bob's classes"


def test_without_promotion_equal_models_keep_their_own_metadata(cli, report):
    cli("optimize", described("alice"), described("bob"), "-o", "out")
    result = report("out/report.json")
    for customer, model in zip(["alice", "bob"], result["models"], strict=True):
        assert onnx.load(f"out/{model['output']}").doc_string == f"for {customer}"
    assert result["compiles"]["after"] == 1


@pytest.mark.parametrize(
    "flags", [["--promote-input"], ["--train", "--trainable"], ["--train", "--freeze"], ["--train", "--keep-tied"]]
)
def test_a_glob_that_matches_nothing_gets_suggestions(cli, flags):
    message = cli("optimize", SAMPLES / "shared_bias.onnx", *flags, "conv3.wieght*", status=1).stderr
    assert f"shared_bias.onnx: {flags[-1]} 'conv3.wieght*' matches no" in message
    assert "Did you mean 'conv3.weight'" in message
    assert os.listdir() == []
