import numpy as np
import pytest

import tracefold
from support import counts, floats, ops, parse, weights


def two_layers():
    text = """(float[N,64] x) => (float[N,64] y) {
        p = MatMul(x, w) h = Add(p, b) r = Relu(h) y = Einsum<equation="ij,kj->ik">(r, v) }"""
    model = parse(text, w=floats(64, 64) / 8, b=(64,), v=floats(64, 64, seed=1) / 8)
    for node, name in zip(
        model.graph.node, ["/body/fc/MatMul", "/body/fc/Add", "/act/Relu", "/head/Einsum"], strict=True
    ):
        node.name = name
    return model


@pytest.mark.parametrize("pattern", ["MatMul", "/body/*", "p", "w", "body", "body.fc", "*.fc.weight"])
def test_a_layer_is_named_in_many_ways_even_if_folding_fuses_it(pattern):
    stored = weights(tracefold.optimize(two_layers(), float16=True, keep_float32=pattern, verify=False).model)
    assert (stored["w"].dtype, stored["v"].dtype) == (np.float32, np.float16)


def test_an_op_type_names_a_layer_that_folding_gives_another_op():
    model = parse('(float[N,64] x) => (float[N,64] y) { y = Einsum<equation="ij,jk->ik">(x, w) }', w=floats(64, 64) / 8)
    result = tracefold.optimize(model, float16=True, keep_float32="Einsum", verify=False).model
    assert (ops(result), weights(result)["w"].dtype) == (counts("MatMul"), np.float32)


def test_a_pattern_must_match():
    with pytest.raises(tracefold.TracefoldError, match="--keep-float32 'Matmul' matches no op type"):
        tracefold.optimize(two_layers(), float16=True, keep_float32=["Relu", "Matmul"])


def test_it_needs_a_lower_precision():
    with pytest.raises(tracefold.TracefoldError, match="--keep-float32 needs --float16 or --weights"):
        tracefold.optimize(two_layers(), keep_float32="Relu")
