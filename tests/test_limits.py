"""Small models that ask for endless work or memory."""

import resource

import onnx
import pytest

import tracefold
from support import FUNCTION, entry, ops, parse, save, shell


@pytest.mark.parametrize("callee", ["F{next}", "F{i}"])
def test_functions_that_expand_without_end_are_left(callee):
    name = [callee.format(i=i, next=i + 1) for i in range(60)]
    bodies = "".join(
        FUNCTION + f"F{i} (v) => (w) {{ a = local.{name[i]}(v) w = local.{name[i]}(a) }}" for i in range(60)
    )
    model = parse(
        "() => (float[2] y) { y = local.F0(c) }" + bodies + FUNCTION + "F60 (v) => (w) { w = Sin(v) }",
        domains=["local"],
        c=(2,),
    )
    result = tracefold.optimize(model)
    assert result.model.ByteSize() <= model.ByteSize() + 4096
    assert "expand without end" in entry(result)["verification"]


TERABYTE = "() => (float y) { f = ConstantOfShape<value=float[1] {1}>(s) e = Exp(f) y = ReduceSum<keepdims=0>(e) }"
LOOP = """() => (float[?] y) {{ y = Loop({}, go, c) <body = b (int64 i, bool on, float[?] v)
    => (bool more, float[?] w) {{
    more = Identity(on) w = {} }}> }}"""


@pytest.mark.parametrize("policy", ["fuse", "pool"])
def test_a_terabyte_fill_is_left_and_not_verified(policy):
    result = tracefold.optimize(parse(TERABYTE, s=[2**19, 2**19]), fold_policy=policy)
    assert result.model.ByteSize() < 400
    assert entry(result)["verified"] == "not verified"
    assert "GiB of memory" in entry(result)["verification"]


@pytest.mark.parametrize("trips", ['""', "n"])
def test_an_endless_loop_is_left_and_not_verified(trips, monkeypatch):
    monkeypatch.setenv("TRACEFOLD_LIMIT_SCALE", "0.3")
    result = tracefold.optimize(parse(LOOP.format(trips, "Neg(v)"), n=2**63 - 1, go=True, c=(1,)))
    assert "more than 10,000 trips" in entry(result)["left"][0]["reason"]
    assert "takes more than" in entry(result)["verification"]


def test_a_loop_that_doubles_its_value_is_left(monkeypatch):
    monkeypatch.setenv("TRACEFOLD_LIMIT_SCALE", "0.2")
    result = tracefold.optimize(parse(LOOP.format("n", "Concat<axis=0>(v, v)"), n=60, go=True, c=(1,)))
    assert ops(result.model)["Loop"] == 1
    assert entry(result)["verified"] == "not verified"


def capped(*arguments):
    """Run the command with 2 GiB of address space."""
    return shell(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)))


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("ConstantOfShape(s)", {"s": [2**19, 2**19]}),
        ("Expand(c, s)", {"c": 1.0, "s": [2**19, 2**19]}),
        ("Tile(c, s)", {"c": [[1.0]], "s": [2**19, 2**19]}),
        ("Range(c, end, c)", {"c": 1.0, "end": 2.0**38}),
        ("Pad(c, s)", {"c": [1.0], "s": [0, 2**38]}),
        ("OneHot(i, s, c)", {"i": [0], "s": 2**38, "c": [0.0, 1]}),
    ],
)
def test_any_way_to_a_terabyte_ends_well_under_a_memory_cap(report, node, constants):
    model = parse(f"() => (float y) {{ big = {node} y = ReduceSum<keepdims=0>(big) }}", **constants)
    result = capped("optimize", save(model, "m.onnx"), "-q")
    assert (result.returncode, report("m.opt.report.json")["models"][0]["verified"]) == (0, "not verified")
    assert ops(onnx.load("m.opt.onnx")) == ops(model)


def test_a_tensor_that_claims_a_terabyte_is_refused():
    model = parse("(float[1] x) => (float[?] y) { y = Add(x, w) }", w=[1.0])
    model.graph.initializer[0].dims[0] = 2**38
    result = capped("optimize", save(model, "m.onnx"))
    assert (result.returncode, "has 4 bytes where its shape" in result.stderr) == (1, True)


def nested(levels):
    nodes = "y0 = Neg(x)"
    for level in range(levels):
        nodes = f"""y{level + 1} = If(p) <then_branch = a () => (float[2] y{level}) {{ {nodes} }},
            else_branch = b () => (float[2] e{level}) {{ e{level} = Abs(x) }}>"""
    return save(parse(f"(float[2] x, bool p) => (float[2] y{levels}) {{ {nodes} }}"), "m.onnx")


def test_subgraphs_may_nest_thirty_deep_and_no_deeper(cli):
    cli("optimize", nested(10), "--verify")
    cli("optimize", nested(30), "--no-verify")  # Some releases of onnxruntime take too long to load this.
    assert onnx.load("m.opt.onnx").graph == onnx.load("m.onnx").graph
    assert "nested more than 30 deep" in cli("optimize", nested(31), status=1).stderr
