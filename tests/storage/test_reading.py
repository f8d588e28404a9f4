"""Bad input, and ordinary files in unusual places."""

import os
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tracefold
from support import entry, floats, parse, run, save, weights
from tracefold.storage import lazy_proto

GRAPH = "(float[N,300] x) => (float[N,300] y) { n = Neg(w) a = MatMul(x, n) y = MatMul(a, v) }"


def model():
    return parse(GRAPH, w=(300, 300), v=(300, 300))


def external(path="m.onnx", location=None):
    save(model(), path, save_as_external_data=True, location="m.data")
    if location is not None:
        proto = onnx.load(path, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        Path(path).write_bytes(proto.SerializeToString())


def write(data):
    return lambda: Path("m.onnx").write_bytes(data)


def checkpoint():
    with zipfile.ZipFile("m.onnx", "w") as archive:
        archive.writestr("archive/data.pkl", b"")


def short_tensor():
    proto = model()
    proto.graph.initializer[0].dims[0] += 1
    save(proto, "m.onnx")


def graph(nodes):
    return lambda: save(parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}"), "m.onnx")


BAD = {
    "No such file.*Check the path": lambda: None,
    "is a folder": lambda: os.mkdir("m.onnx"),
    "is empty.*again": write(b""),
    "is truncated.*again": write(model().SerializeToString()[:5000]),
    "Git LFS pointer.*git lfs pull": write(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"),
    "HTML page.*Download": write(b"\n<!DOCTYPE html><html></html>"),
    "zip archive, such as a PyTorch checkpoint.*torch.onnx.export": checkpoint,
    "pickle, such as a PyTorch checkpoint": write(pickle.dumps({"w": 1}, 2)),
    "TFLite file.*Convert": write(b"\x1c\0\0\0TFL3" + bytes(40)),
    "'m.data' is missing": lambda: (external(), os.remove("m.data")),
    "'m.data' is too short": lambda: (external(), os.truncate("m.data", 400000)),
    "'../m.data' leaves the model's folder": lambda: external(location="../m.data"),
    "is absolute": lambda: external(location=os.path.abspath("m.data")),
    "tensor 'w' has 360000 bytes where its shape": short_tensor,
    "a cycle through": graph("a = Add(x, b) b = Neg(a) y = Neg(b)"),
    "undefined value 'ghost'": graph("y = Add(x, ghost)"),
    "undefined value 'y'": graph("z = Neg(x)"),
    "'y' is defined twice": graph("y = Neg(x) y = Abs(x)"),
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("command", [["optimize"], ["inspect"], ["run"], ["verify", "m.opt.onnx"]])
def test_bad_input_gets_one_message_and_leaves_earlier_outputs(cli, command, message):
    earlier = Path(save(model(), "m.opt.onnx")).read_bytes()
    BAD[message]()
    before = set(os.listdir())
    result = cli(*command, "m.onnx", status=1)
    [line] = result.stderr.splitlines()
    assert line.startswith("error: m.onnx: ")
    assert re.search(message, line)
    assert (result.stdout, set(os.listdir()), Path("m.opt.onnx").read_bytes()) == ("", before, earlier)


def test_a_cache_of_symbolic_links_opens(tmp_path):
    external("blobs/m.onnx")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        os.rename(f"blobs/{name}", f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    blobs = {path: path.read_bytes() for path in Path("blobs").iterdir()}
    assert entry(tracefold.optimize(snapshot / "m.onnx", snapshot / "m.onnx"))["verified"] == "passed"
    assert {path: path.read_bytes() for path in Path("blobs").iterdir()} == blobs


@pytest.mark.parametrize(
    "name", ["a b/modèle 模型.onnx", "UPPER.ONNX", "plain", "m.textproto", "m.json", "m.onnxtxt", "m.ONNXTXT"]
)
def test_any_name_and_the_text_formats(cli, report, name):
    small = parse("(float[2] x) => (float[2] y) { n = Neg(w) y = Add(x, n) }", w=[1.0, 2])
    save(small, name, format=onnx.serialization.registry.get_format_from_file_extension(Path(name).suffix.lower()))
    cli("optimize", name, "--verify")
    stem = Path(name).stem
    assert weights(f"{stem}.opt.onnx")["n"].tolist() == [-1, -2]
    assert report(f"{stem}.opt.report.json")["models"][0]["source"] == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(encoding):
    text = onnx.printer.to_text(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    Path("m.onnxtxt").write_text(text, encoding, newline="\r\n")
    assert entry(tracefold.optimize("m.onnxtxt"))["verified"] == "passed"


def test_nothing_is_written_beside_the_input():
    external("read-only/m.onnx")
    os.chmod("read-only", 0o555)
    before = os.stat("read-only").st_mtime_ns
    tracefold.optimize("read-only/m.onnx", "out.onnx")
    assert os.stat("read-only").st_mtime_ns == before
    os.chmod("read-only", 0o755)


@pytest.mark.parametrize("form", [str, Path, onnx.load, ir.load, lambda path: ir.from_proto(onnx.load(path))])
def test_the_library_takes_paths_protos_and_ir_models_and_leaves_them(form):
    external("in/m.onnx")
    given = form("in/m.onnx")

    def snapshot():
        return ir.to_proto(given).SerializeToString() if isinstance(given, ir.Model) else repr(given)[:9999]

    before = snapshot()
    result = tracefold.optimize(given)
    np.testing.assert_array_equal(weights(result.model)["n"], -weights(model())["w"])
    assert (snapshot(), os.listdir()) == (before, ["in"])
    assert [path.name for path in result.save("out.onnx")][-2:] == ["out.onnx", "out.report.json"]
    assert weights("out.onnx").keys() == {"n", "v"}


def test_a_proto_without_its_external_data_is_refused():
    external()
    with pytest.raises(tracefold.TracefoldError, match="Pass the model's path"):
        tracefold.optimize(onnx.load("m.onnx", load_external_data=False))


def test_a_result_outlives_its_file_but_never_reads_a_changed_one():
    result, other = (tracefold.optimize(save(model(), name), verify=False) for name in ("a.onnx", "b.onnx"))
    os.remove("a.onnx")
    np.testing.assert_array_equal(weights(result.model)["v"], weights(model())["v"])
    save(parse(GRAPH, w=(300, 300), v=(300, 301)), "b.onnx")
    with pytest.raises(tracefold.TracefoldError, match="changed while"):
        other.save("out.onnx")


def test_a_result_past_protobufs_limit_gets_a_data_file(monkeypatch):
    monkeypatch.setattr(lazy_proto, "INLINE_LIMIT", 500_000)
    result = tracefold.optimize(save(model(), "m.onnx"), "out.onnx", verify=True)
    assert os.path.getsize("out.onnx") < 1000
    assert entry(result)["bytes"]["after"] == os.path.getsize("out.onnx") + os.path.getsize("out.onnx.data")
    assert run("out.onnx", {"x": floats(1, 300)})[0].shape == (1, 300)


def test_a_model_from_scikit_learn_keeps_its_maps():
    graph = """(float[N,2] x) => (string[N] label, seq(map(string, float)) scores) { n = Neg(c) a = Add(x, n)
        label, p = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 2.0, -1.0, 0.5], intercepts=[0.0, 1.0],
            classlabels_strings=["no", "yes"]>(a) q = Cast<to=1>(p)
        scores = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(q) }"""
    original = parse(graph, domains=["ai.onnx.ml"], c=(2,))
    result = tracefold.optimize(original, verify=True)
    assert entry(result)["ops"]["after"] == {"Add": 1, "LinearClassifier": 1, "ZipMap": 1}
    assert result.model.graph.output == original.graph.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.txt", "m.onnx"])
@pytest.mark.parametrize("syntax", ["onnxtxt", "textproto", "json"])
def test_text_under_another_extension_is_told_which_one_it_needs(syntax, name, encoding):
    small = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    text = onnx.serialization.registry.get(syntax).serialize_proto(small).decode()
    Path(name).write_text(text if syntax == "json" else f"# A comment\n{text}", encoding)
    with pytest.raises(tracefold.TracefoldError, match=r"looks like a model in .*text") as caught:
        tracefold.optimize(name)
    renamed = Path(name).rename("m" + re.search(r"ends in (\.\w+)", caught.value.hint)[1])
    assert entry(tracefold.optimize(renamed, verify=False))["ops"]["after"] == {"Neg": 1}
