"""Values as people have them, through `run`, `verify`, `optimize` and `TraceCache`."""

import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import tracefold
from support import assert_same, entry, floats, parse, save
from tracefold import TraceCache, TracefoldError

STRINGS = parse("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }", opset=20)
SEQUENCE = parse("(seq(float[?]) s) => (float[?] y) { y = ConcatFromSequence<axis=0>(s) }")
NEGATION = parse("(float[2,3] x) => (float[2,3] y) { y = Neg(x) }")
NARROW = {
    "bfloat16": ml_dtypes.bfloat16,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e5m2": ml_dtypes.float8_e5m2,
    "int4": ml_dtypes.int4,
}


def vectorizer(key="string", value="float"):
    vocabulary = 'string_vocabulary=["a", "b"]' if key == "string" else "int64_vocabulary=[7, 9]"
    graph = f"(map({key}, {value}) x) => ({value}[1,2] y) {{ y = ai.onnx.ml.DictVectorizer<{vocabulary}>(x) }}"
    return parse(graph, domains=["ai.onnx.ml"])


@pytest.fixture
def outputs(cli):
    """Verify a model on a file of inputs, then run it and return what `run -o` saved."""

    def run(model, inputs="in.npz"):
        flags = [] if inputs is None else ["--inputs", inputs]
        cli("optimize", save(model, "m.onnx"), "--verify", *flags)
        cli("run", "m.onnx", "-o", "out", *flags)
        with np.load("out/m.outputs.npz") as saved:
            return dict(saved)

    return run


@pytest.fixture
def refusal(cli):
    """Return the error that `optimize`, `verify` and `run` all give for in.npz."""

    def run(model):
        save(model, "m.onnx")
        lines = ("optimize m.onnx", "verify m.onnx m.onnx", "run m.onnx")
        [message] = {cli(*line.split(), "--inputs", "in.npz", status=1).stderr for line in lines}
        assert message.startswith("error: in.npz: ")
        return message

    return run


def test_bytes_in_a_file_are_utf8(outputs, refusal):
    np.savez("in.npz", x=np.array([b"a", "é".encode()]))
    assert outputs(STRINGS)["y"].tolist() == ["aa", "éé"]
    np.savez("in.npz", x=np.array(["é".encode("latin-1")]))
    assert "not UTF-8" in refusal(STRINGS)


@pytest.mark.parametrize(
    "texts",
    [
        ["a", "é"],
        [b"a", "é".encode()],
        ["a", "é".encode()],
        np.array([b"a", "é".encode()], object),
        np.array(["a", "é"], np.dtypes.StringDType()),
        np.array(["a", "é"], ">U1"),
    ],
)
def test_text_in_any_container(texts):
    assert TraceCache().run(STRINGS, {"x": texts})[0].tolist() == ["aa", "éé"]


@pytest.mark.parametrize("value", [np.array(["a", None], object), [1, 2], None, [["a"], ["b", "c"]]])
def test_what_is_not_text_is_not_printed_into_text(value):
    with pytest.raises(TracefoldError, match="'x'"):
        TraceCache().run(STRINGS, {"x": value})


def test_a_sequence_is_read_in_numeric_order(outputs):
    np.savez("in.npz", **{f"s.{index}": np.full(1 + index % 2, index) for index in sorted(range(12), key=str)})
    assert outputs(SEQUENCE)["y"].tolist() == [index for index in range(12) for _ in range(1 + index % 2)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["s.0", "s.2"], "where 's.1' should come"),
        (["s.1"], "where 's.0' should come"),
        (["s.0", "s.00"], "where 's.1' should come"),
        (["s", "s.0"], "has both"),
        ([], "Save its items as 's.0'"),
    ],
)
def test_a_sequence_with_gaps_is_refused(refusal, keys, message):
    np.savez("in.npz", **dict.fromkeys(keys, floats(2)))
    assert message in refusal(SEQUENCE)


def test_a_ragged_list_is_a_sequence():
    given = {"s": [floats(2), floats(3)]}
    assert entry(tracefold.optimize(SEQUENCE, inputs=given))["verification"].startswith("on the given inputs")
    assert_same(np.concatenate(given["s"]), TraceCache().run(SEQUENCE, given)[0])


def test_what_run_saves_is_taken_as_inputs(cli, outputs):
    kinds = "seq(float[?]) s, seq(float[?]) e, optional(float[2]) o, string[2] t, bfloat16[2] b"
    maker = f"""(float[2] x) => ({kinds}) {{ s = SequenceConstruct(x, x) e = SequenceEmpty()
        o = Optional<type=float[2]>() t = Cast<to=8>(x) b = Cast<to=16>(x) }}"""
    reader = f"""({kinds}) => (float[?] j, int64 n, bool h, float[2] u, float[2] c) {{
        j = ConcatFromSequence<axis=0>(s) n = SequenceLength(e) h = OptionalHasElement(o)
        u = Cast<to=1>(t) c = Cast<to=1>(b) }}"""
    np.savez("in.npz", x=[1, 2])
    cli("run", save(parse(maker), "maker.onnx"), "--inputs", "in.npz", "-o", ".")
    got = {name: array.tolist() for name, array in outputs(parse(reader), "maker.outputs.npz").items()}
    assert got == {"j": [1, 2, 1, 2], "n": 0, "h": False, "u": [1, 2], "c": [1, 2]}


@pytest.mark.parametrize(("key", "given"), [("string", {"b": 2}), ("int64", {9: 2})])
def test_maps_are_generated_and_given(outputs, key, given):
    model = vectorizer(key)
    assert outputs(model, None)["y"].all()  # The generated keys are those that the model looks for.
    assert entry(tracefold.optimize(model, inputs={"x": given}))["verification"].startswith("on the given inputs")
    assert TraceCache().run(model, {"x": given})[0].tolist() == [[0, 2]]
    np.savez("in.npz", x=json.dumps(given))
    assert outputs(model)["y"].tolist() == [[0, 2]]


@pytest.mark.parametrize("value", [floats(2), "[1]", "{}", '{"a": "b"}', "a", 3])
def test_what_is_no_map_is_refused(refusal, value):
    np.savez("in.npz", x=value)
    assert "map" in refusal(vectorizer())


@pytest.mark.parametrize(
    "model",
    [vectorizer(value="double"), parse("(string[2] x) => (bfloat16[2] y) { f = Cast<to=1>(x) y = Cast<to=16>(f) }")],
)
def test_inputs_are_not_advised_where_none_could_be_passed(cli, model):
    result = entry(tracefold.optimize(model))
    assert result["verified"] == "not verified"
    for message in (result["verification"], cli("run", save(model, "m.onnx"), status=1).stderr):
        assert "input 'x' is a" in message
        assert "--inputs" not in message


@pytest.mark.parametrize(("given", "has"), [({}, False), ({"x": None}, False), ({"x": [[1, 2]]}, True)])
@pytest.mark.parametrize("kind", ["float[1,2]", "seq(float[2])"])
def test_an_optional_is_left_out_or_none(kind, given, has):
    model = parse(f"(optional({kind}) x) => (bool y) {{ y = OptionalHasElement(x) }}")
    assert TraceCache().run(model, given)[0] == has
    assert entry(tracefold.optimize(model, inputs=given))["verified"] == "passed"


@pytest.mark.parametrize(("name", "dtype"), NARROW.items())
def test_types_that_numpy_lacks(outputs, name, dtype):
    model = parse(
        f"""({name}[n] x) => ({name}[n] y, float[n] f, seq(float[n]) s) {{ c = Cast<to=1>(x) f = Neg(c)
        y = Cast<to={TensorProto.DataType.Value(name.upper())}>(f) s = SequenceConstruct(f) }}""",
        opset=21,
    )
    x = np.array([1, -2, 3], np.int8)
    y, f, s = TraceCache().run(model, {"x": x.astype(dtype)})
    assert (y.dtype, y.tolist(), f.tolist(), s[0].tolist()) == (dtype, *[[-1, 2, -3]] * 3)
    assert TraceCache().run(model, {"x": x[:0]})[0].shape == (0,)
    for saved in (x, x.astype(dtype).view(f"V{np.dtype(dtype).itemsize}")):
        np.savez("in.npz", x=saved)
        assert outputs(model)["y"].tolist() == [-1, 2, -3]
    assert set(outputs(model, None)) == {"y", "f", "s.0"}


@pytest.mark.parametrize(("name", "value"), [("int4", 8), ("int4", 0.5), ("float8e4m3fn", 1000)])
def test_a_value_that_a_narrow_type_cannot_hold_is_refused(refusal, name, value):
    np.savez("in.npz", x=[value])
    assert "do not fit" in refusal(parse(f"({name}[1] x) => (float[1] y) {{ y = Cast<to=1>(x) }}", opset=21))


def test_a_float_without_infinity_does_not_saturate():
    model = parse("(float4e2m1[1] x) => (float[1] y) { y = Cast<to=1>(x) }", opset=23, ir_version=11)
    tracefold.optimize(model, inputs={"x": [6]})
    with pytest.raises(TracefoldError, match="do not fit"):
        tracefold.optimize(model, inputs={"x": [100]})


@pytest.mark.parametrize(
    "form", [lambda x: x.astype(">f4"), np.asfortranarray, lambda x: x.astype(ml_dtypes.bfloat16), np.ndarray.tolist]
)
def test_layout_and_byte_order_do_not_matter(form):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    narrowing = parse("(float[2,3] x) => (bfloat16[2,3] y) { n = Neg(x) y = Cast<to=16>(n) }")
    for model in (NEGATION, narrowing):
        assert TraceCache().run(model, {"x": form(x)})[0].tolist() == (-x).tolist()


def test_an_array_without_a_name_is_for_the_only_input(outputs, refusal):
    x = floats(2, 3)
    np.save("in.npy", np.asfortranarray(x).astype(">f4"))
    np.savez("in.npz", x)
    for file in ("in.npy", "in.npz"):
        assert_same(-x, outputs(NEGATION, file)["y"])
        assert_same(-x, TraceCache().run(NEGATION, file)[0])
    np.savez("in.npz", x, x)
    assert "inputs are: 'a', 'b'" in refusal(parse("(float[2,3] a, float[2,3] b) => (float[2,3] y) { y = Sub(a, b) }"))


def test_names_with_slashes_and_numbers(outputs):
    model = parse('(float[2] "/a/b:0", float[2] "c.0") => (float[2] "/y") { "/y" = Sub("/a/b:0", "c.0") }')
    np.savez("in.npz", **{"/a/b:0": [3, 3], "c.0": [1, 2]})
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.mkdir("a")
    assert outputs(model)["/y"].tolist() == [2, 1]


@pytest.mark.parametrize("content", [b"", b"1,2,3", b"\x93NUMPY\x01\x00\x04\x00{'a\n", b"PK\x03\x04"])
def test_a_file_of_something_else_is_refused(refusal, content):
    Path("in.npz").write_bytes(content)
    assert "numpy.savez" in refusal(NEGATION)


def test_run_blames_generated_inputs_only_where_there_are_some(cli):
    save(parse("() => (float y) { y = Gather(w, i) }", w=(2,), i=5), "m.onnx")
    message = cli("run", "m.onnx", status=1).stderr
    assert "onnxruntime cannot run it" in message
    assert "input" not in message.lower()
    save(parse("(float[2] x) => () { y = Neg(x) }"), "m.onnx")
    assert cli("run", "m.onnx", status=1).stderr == "error: m.onnx: cannot be run: it has no outputs.\n"
    save(parse("(float[n] x) => (float[?,?] y) { y = Reshape(x, s) }", s=[-1, 997]), "m.onnx")
    assert "pass --inputs" in cli("run", "m.onnx", status=1).stderr


def test_run_replaces_only_its_own_outputs(cli):
    save(parse("(float[2] x) => (float[2] x) { }"), "m.onnx")
    saved = Path("m.outputs.npz")
    for _ in range(2):
        cli("run", "m.onnx", "-o", ".")
    assert "holds the inputs" in cli("run", "m.onnx", "-o", ".", "--inputs", saved.absolute(), status=1).stderr
    assert "is not a folder" in cli("run", "m.onnx", "-o", saved, status=1).stderr
    np.savez(saved, mine=[1])
    assert "not written by tracefold" in cli("run", "m.onnx", "-o", ".", status=1).stderr
    assert list(np.load(saved)) == ["mine"]


def test_run_does_not_save_two_values_under_one_name(cli):
    model = parse('(float[2] x) => (seq(float[2]) s, float[2] "s.0") { s = SequenceConstruct(x) "s.0" = Neg(x) }')
    assert "'s.0'" in cli("run", save(model, "m.onnx"), "-o", "out", status=1).stderr
