"""Versions of ops that are newer than the rules."""

import numpy as np
import onnx
import pytest

import tracefold
from support import counts, ops, parse
from tracefold.ir import semantics as schemas

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="onnx does not know opset 29")


def optimized(model):
    return tracefold.optimize(model, verify=False).model


@pytest.fixture
def reviewed_to_18(monkeypatch):
    """Make every later opset stand for one that a future onnx package brings."""
    monkeypatch.setitem(schemas.NEWEST_REVIEWED, "", 18)
    schemas.signature.cache_clear()
    yield
    schemas.signature.cache_clear()


@pytest.mark.usefixtures("reviewed_to_18")
def test_only_ops_that_changed_after_the_newest_reviewed_opset_are_left_alone():
    graph = """(float[2,3] x) => (float[?,?] y, int64 n) { a = Neg(x) b = Neg(a) c = Reshape(b, same)
        k = Neg(one) y = Mul(c, k) n = Size(y) }"""
    assert ops(optimized(parse(graph, 18, same=[2, 3], one=1.0))) == counts("Mul")
    assert ops(optimized(parse(graph, 19, same=[2, 3], one=1.0))) == counts("Reshape Mul Size")


@pytest.mark.usefixtures("reviewed_to_18")
def test_no_rule_writes_an_op_that_changed_after_the_newest_reviewed_opset():
    graph = "(float[N] x) => (float[?] y, float[?] z) { y = Abs(x) z = Abs(x) }"
    assert ops(optimized(parse(graph, 18))) == counts("Abs Identity")
    assert ops(optimized(parse(graph, 19))) == counts("Abs*2")


@pytest.mark.usefixtures("reviewed_to_18")
def test_no_op_is_understood_in_a_version_that_was_not_reviewed():
    newest = onnx.defs.onnx_opset_version()
    for schema in onnx.defs.get_all_schemas():
        if not schema.domain:
            assert (schemas.signature(schema.name, "", newest) is None) == (schema.since_version > 18), schema.name


@needs_opset_29
def test_a_gemm_of_any_rank_has_no_known_shape():
    graph = "(float[2,3,4] x) => (int64[?] sizes) { y = Gemm(x, w, b) sizes = Shape(y) }"
    model = parse(graph, 29, w=(4, 5), b=np.zeros(5, np.float32))
    assert list(optimized(model).graph.node) == list(model.graph.node)


@needs_opset_29
def test_no_gemm_is_written_in_the_version_that_is_not_understood():
    graph = "(float[N,4] x) => (float[?,?] y) { a = MatMul(x, w) y = Add(a, b) }"
    assert ops(optimized(parse(graph, 28, w=(4, 3), b=(3,)))) == counts("Gemm")
    assert ops(optimized(parse(graph, 29, w=(4, 3), b=(3,)))) == counts("MatMul Add")
