"""Our reader and writer against protobuf's: they agree, or we refuse."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.reader import read_model
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Span
from wire_checks import check_bytes, scrambled, seed_model

SEEDS = st.integers(0, 2**32)
DTYPES = [dtype for dtype in DataType if dtype not in (DataType.UNDEFINED, DataType.STRING)]


def test_weights_everywhere_become_references():
    onnx.save(seed_model(), "m.onnx")
    lazy = read_model("m.onnx").lazy
    assert [type(payload) for payload in lazy.payloads] == [Span] * 7
    assert lazy.proto.ByteSize() < 2500


@settings(max_examples=150)
@given(SEEDS)
def test_any_field_order_with_repeats_and_unknown_fields(seed):
    assert check_bytes(scrambled(seed_model(), random.Random(seed))) == "agreed"


@settings(max_examples=300)
@given(SEEDS)
def test_damaged_bytes(seed):
    rng = random.Random(seed)
    data = bytearray(scrambled(seed_model(), rng))
    headers = [index for index in range(len(data)) if any(data[index : index + 4])]  # Most weights are zeros.
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(headers)
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    assert check_bytes(bytes(data)) in ("agreed", "refused")


def test_truncation_anywhere():
    data = seed_model().SerializeToString()
    ends = [end for end in range(len(data)) if any(data[max(end - 4, 0) : end + 4]) or end % 97 == 0]
    verdicts = [check_bytes(data[:end]) for end in ends]
    assert verdicts.count("agreed") <= 1  # Only the function can be cut off whole.


def test_nesting_beyond_protobufs_limit_is_refused():
    def field(number, body):
        return onnx.TensorProto(raw_data=body).SerializeToString().replace(b"\x4a", bytes([number << 3 | 2]), 1)

    graph = field(5, onnx.numpy_helper.from_array(np.zeros(300, "f"), "w").SerializeToString())
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    with pytest.raises(DecodeError):
        onnx.ModelProto.FromString(data := b"\x08\x08" + field(7, graph))
    assert check_bytes(data) == "refused"


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_raw_and_typed_fields(dtype, raw):
    array = (np.arange(5001) % 2 + (dtype.name == "FLOAT8E8M0")).astype(dtype.numpy())
    tensor = onnx.numpy_helper.from_array(array, "w") if raw else onnx.helper.make_tensor("w", dtype, [5001], array)
    graph = onnx.helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="w")], [tensor])
    onnx.save(onnx.helper.make_model(graph), "m.onnx")
    model = decode(read_model("m.onnx").lazy)
    assert model.graph.outputs[0].weight.numpy().tobytes() == array.tobytes()
    encode(model).write(Path("out.onnx"))
    assert onnx.numpy_helper.to_array(onnx.load("out.onnx").graph.initializer[0]).tobytes() == array.tobytes()
    assert Path("out.onnx").stat().st_size <= Path("m.onnx").stat().st_size
