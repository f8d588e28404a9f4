"""External data: what is written opens in every tool, and what other tools write opens here."""

import errno
import io
import os
import resource
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tracefold
from support import FUNCTION, entry, floats, parse, run, save, shell, weights
from tracefold.storage import lazy_proto, reader
from tracefold.weights import spans

X = {"x": floats(300)}
ONES = "{" + ",".join(["1"] * 300) + "}"
SPLIT = "s = SplitToSequence(h, sizes) y = ConcatFromSequence<axis=0>(s)"


def after_matmul(nodes, functions="", **options):
    text = f"(float[300] x) => (float[300] y) {{ h = MatMul(x, w) {nodes} }} {functions}"
    return parse(text, domains=["local"] if functions else [], w=(300, 300), **options)


def with_sparse():
    model = after_matmul("y = MatMul(h, s)")
    values, indices = onnx.numpy_helper.from_array(floats(300), "s"), onnx.numpy_helper.from_array(np.arange(300))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [300, 300]))
    return model


def with_training_graph():
    model = after_matmul("y = Neg(h)")
    model.training_info.add().algorithm.initializer.append(onnx.numpy_helper.from_array(floats(300), "moment"))
    return model


BRANCH = f"""p = Constant<value=bool {{1}}>() y = If(p) <then_branch = a () => (float[300] t) <float[300] k = {ONES}>
    {{ t = Add(h, k) }}, else_branch = b () => (float[300] e) {{ e = Neg(h) }}>"""
PLACES = {
    "sizes": lambda: after_matmul(SPLIT, sizes=np.ones(300, np.int64)),
    "int32 sizes": lambda: after_matmul(SPLIT, sizes=np.ones(300, np.int32)),
    "folded sizes": lambda: after_matmul(f"sizes = Cast<to=7>(f) {SPLIT}", f=np.ones(300, np.float32)),
    "sizes through a function": lambda: after_matmul(
        "y = local.F(h, n)", f"{FUNCTION} F (h, sizes) => (y) {{ {SPLIT} }}", n=np.ones(300, np.int64)
    ),
    "indices of an old OneHot": lambda: after_matmul(
        "v = Slice(h, a, b) o = OneHot(i, d, v) y = MatMul(h, o)", opset=10, i=np.ones(300, "f"), d=300.0, a=[0], b=[2]
    ),
    "a function's default": lambda: after_matmul(
        "y = local.F(h)",
        f"""{FUNCTION} F <t: tensor = float[300] {ONES}> (h) => (y) {{
            k = Constant<value: tensor = @t>() y = Add(h, k) }}""",
    ),
    "a branch": lambda: after_matmul(BRANCH),
    "a branch in a function": lambda: after_matmul("y = local.F(h)", f"{FUNCTION} F (h) => (y) {{ {BRANCH} }}"),
    "sparse": with_sparse,
    "a training graph": with_training_graph,
}


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_what_other_tools_need_inline_stays_inline(place, fold):
    save(PLACES[place](), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100_000)
    result = tracefold.optimize("m.onnx", "out.onnx", fold=fold, verify=True)
    assert os.path.getsize("out.onnx") < 20_000
    np.testing.assert_allclose(run("out.onnx", X)[0], run("m.onnx", X)[0], 1e-5, 1e-4)
    onnx.checker.check_model("out.onnx")
    assert not any(tensor.external_data for tensor in lazy_proto.tensors(onnx.load("out.onnx")))
    assert entry(tracefold.optimize("m.onnx", fold=fold))["verified"] == entry(result)["verified"] == "passed"


def test_an_input_with_every_tensor_external_is_verified_and_mended(cli):
    model = after_matmul(
        "r = Reshape(h, shape) z = Resize(r, , scales) y = ReduceMax<keepdims=0>(z, axes)",
        shape=[300, 1],
        scales=[1.0, 2.0],
        axes=[1],
    )
    save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    tracefold.optimize("m.onnx", "out.onnx", verify=True)
    np.testing.assert_allclose(run("out.onnx", X)[0], run(model, X)[0], 1e-5)
    assert "does not run" in cli("verify", "out.onnx", "m.onnx", status=3).stderr


def test_large_tensors_start_on_a_page_and_small_ones_are_packed():
    sizes = [300] * 50 + [16_385, 300, 270_001, 16_384]
    arrays = {f"w{index}": (size,) for index, size in enumerate(sizes)}
    outputs = ", ".join(f"float[{size}] w{index}" for index, size in enumerate(sizes))
    save(parse(f"() => ({outputs}) {{ }}", **arrays), "m.onnx", save_as_external_data=True, location="m.data")
    tracefold.optimize("m.onnx", "out.onnx", verify=False, fold=False)
    for tensor in onnx.load("out.onnx", load_external_data=False).graph.initializer:
        offset = next(int(item.value) for item in tensor.external_data if item.key == "offset")
        assert offset % (4096 if tensor.dims[0] > 300 else 16) == 0
    assert os.path.getsize("out.onnx.data") < os.path.getsize("m.data") + 4 * 4096
    np.testing.assert_equal(weights("out.onnx"), weights("m.onnx"))


def external(written="m.data", folder=".", **keys):
    """Save a model with its data in `m.data`, which it names as `written`."""
    path = save(after_matmul("y = Neg(h)"), Path(folder, "m.onnx"), save_as_external_data=True, location="m.data")
    proto = onnx.load(path, load_external_data=False)
    entries = proto.graph.initializer[0].external_data
    entries[0].value = written
    for key, value in keys.items():
        entries.add(key=key, value=value)
    Path(path).write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("written", ["./m.data", "a/../m.data", "a/b/../../m.data"])
def test_a_path_that_stays_in_the_folder_is_followed(written):
    assert entry(tracefold.optimize(external(written)))["verified"] == "passed"


def test_two_dots_after_a_link_are_refused():
    os.makedirs("far/away")
    os.symlink("far/away", "a")
    with pytest.raises(tracefold.TracefoldError, match="could mean either of two files"):
        tracefold.optimize(external("a/../m.data"))


@pytest.mark.parametrize("key", ["checksum", "basepath"])
def test_further_keys_are_accepted_and_not_passed_on(key):
    tracefold.optimize(external(**{key: "stale"}), "out.onnx", verify=True)
    assert b"stale" not in Path("out.onnx").read_bytes()


# Where the model and its data really lie, the links that make them a/m.onnx and a/k/m.data, and if that is allowed.
LINKS = {
    "data outside": ("a/m.onnx", "b/x", {"a/k/m.data": "b/x"}, False),
    "data inside": ("a/m.onnx", "a/x", {"a/k/m.data": "a/x"}, True),
    "a folder whose name starts alike": ("a/m.onnx", "ab/x", {"a/k/m.data": "ab/x"}, False),
    "out and back in": ("a/m.onnx", "a/x", {"a/k/m.data": "b/y", "b/y": "a/x"}, True),
    "one folder of blobs": ("b/1", "b/2", {"a/m.onnx": "b/1", "a/k/m.data": "b/2"}, True),
    "two folders of blobs": ("b/1", "c/2", {"a/m.onnx": "b/1", "a/k/m.data": "c/2"}, False),
    "a linked model with plain data": ("b/1", "a/k/m.data", {"a/m.onnx": "b/1"}, True),
    "a subfolder outside": ("a/m.onnx", "b/m.data", {"a/k": "b"}, False),
    "a subfolder inside": ("a/m.onnx", "a/s/m.data", {"a/k": "a/s"}, True),
    "the model's folder": ("b/m.onnx", "b/k/m.data", {"a": "b"}, True),
}


def lay_out(model, data, links):
    external("k/m.data", "made")
    os.renames("made/m.onnx", model)
    os.renames("made/m.data", data)
    for link, target in links.items():
        Path(link).parent.mkdir(parents=True, exist_ok=True)
        os.symlink(os.path.abspath(target), link)


@pytest.mark.parametrize("case", LINKS)
def test_links_are_judged_as_onnxruntime_judges_them(case):
    *layout, is_allowed = LINKS[case]
    lay_out(*layout)
    if is_allowed:
        tracefold.optimize("a/m.onnx", "out.onnx", verify=True)
        np.testing.assert_allclose(run("out.onnx", X)[0], run("a/m.onnx", X)[0], 1e-5)
    else:
        with pytest.raises(Exception, match="External data path"):
            run("a/m.onnx", X)
        with pytest.raises(tracefold.TracefoldError, match="leaves the model's folder through a link"):
            tracefold.optimize("a/m.onnx", "out.onnx", verify=False)


def test_the_links_of_a_model_in_memory_are_judged_too():
    lay_out(*LINKS["data outside"][:3])
    with pytest.raises(tracefold.TracefoldError, match="through a link"):
        tracefold.optimize(ir.load("a/m.onnx"), verify=False)


def test_the_data_of_a_model_in_memory_is_not_overwritten():
    save(after_matmul("y = MatMul(h, v)", v=(300, 300)), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    before = Path("m.onnx.data").read_bytes()
    tracefold.optimize(ir.load("m.onnx"), "m.onnx", promote_input="w", verify=False)
    assert Path("m.onnx.data").read_bytes() == before


def test_a_proto_past_protobufs_limit_is_held_as_references(monkeypatch):
    for module in (reader, lazy_proto):
        monkeypatch.setattr(module, "INLINE_LIMIT", 200_000)
    model = after_matmul("y = MatMul(h, typed)")
    model.graph.initializer.append(onnx.helper.make_tensor("typed", 1, [300, 300], floats(300, 300, seed=1)))
    before = model.SerializeToString()
    assert reader.read_model(model).lazy.proto.ByteSize() < 1000
    tracefold.optimize(model, "out.onnx", verify=True)
    np.testing.assert_equal(weights("out.onnx"), weights(model))
    assert (os.path.getsize("out.onnx") < 1000, model.SerializeToString()) == (True, before)


def test_many_models_with_folded_weights_need_few_descriptors(report):
    graph = "(float[N,150] x) => (float[N,150] y) { n = Neg(w) y = MatMul(x, n) }"
    external = {"save_as_external_data": True, "location": "m.data"}
    paths = [save(parse(graph, w=np.full((150, 150), i, "f")), f"{i}/m.onnx", **external) for i in range(1, 51)]
    result = shell(
        *("optimize", *paths, "--verify", "-q"), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    )
    assert (result.returncode, result.stderr) == (0, "")
    for index, written in enumerate(report("optimized/report.json")["models"], 1):
        assert (weights(f"optimized/{written['output']}")["n"] == -index).all()


def test_a_lack_of_descriptors_is_not_blamed_on_the_model(monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files")

    result = tracefold.optimize(external(), verify=False)
    spans.close_sources()
    monkeypatch.setattr(io, "FileIO", refuse)
    for attempt in (lambda: result.save("out.onnx"), lambda: tracefold.optimize("m.onnx")):
        with pytest.raises(tracefold.TracefoldError, match=r"Too many open files\. Raise the limit"):
            attempt()
