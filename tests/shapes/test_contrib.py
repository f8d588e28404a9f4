"""The shapes of onnxruntime's own ops, against real runs."""

import numpy as np
import pytest

from support import floats, parse, run
from tracefold.shapes import contrib
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto

ARRAYS = {
    "x": floats(2, 3, 32),
    "v": floats(32),
    "w": floats(32, 96),
    "b": floats(96),
    "half": floats(2, 3, 16),
    "ids": np.ones((2, 3), np.int32),
    "packed": np.ones((32, 1, 16), np.uint8),
    "bytes": np.ones((32, 96), np.uint8),
    "table": floats(5, 32),
    "nibbles": np.ones((5, 16), np.uint8),
    "scales": floats(5, 1),
    "s": np.float32(0.1),
    "z": np.uint8(0),
    "lengths": np.full(2, 2, np.int32),
    "total": np.int32(3),
}
NODES = [
    "BiasGelu(x, v)",
    "SkipLayerNormalization(x, x, v)",
    "EmbedLayerNormalization(ids, , table, table, , v, v)",
    "MatMulNBits<K=32, N=32, bits=4, block_size=32>(x, packed, v)",
    "DynamicQuantizeMatMul(x, bytes, s)",
    "FusedMatMul<transA=1>(x, half)",
    "QLinearAdd(bytes, s, z, z, s, z, s, z)",
    "GatherBlockQuantized<block_size=32>(nibbles, ids, scales)",
    "Attention<num_heads=2>(x, w, b)",
    "MultiHeadAttention<num_heads=2>(x, x, half)",
    "GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, half, half, , , lengths, total)",
]
GRAPHS = [*(f"com.microsoft.{node}" for node in NODES), "SimplifiedLayerNormalization(x, v)"]


def model_of(node):
    outputs = "y, second, third" if "GroupQuery" in node or "Embed" in node else "y"
    return parse(f"() => (y) {{ {outputs} = {node} }}", 16, domains=["com.microsoft"], **ARRAYS)


@pytest.mark.parametrize("node", GRAPHS)
def test_the_first_output(node):
    model = decode(LazyProto(model_of(node)))
    facts, [result] = ShapeAnalysis(model).infer_all()[model.graph.outputs[0]], run(model_of(node))
    assert (facts.dtype.numpy(), facts.shape) == (result.dtype, result.shape)


def test_every_rule_is_tried():
    tried = {contrib._RULES[model_of(node).graph.node[0].op_type] for node in GRAPHS}
    assert tried == set(contrib._RULES.values())
