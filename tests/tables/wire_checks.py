"""Compares the model reader and writer with protobuf's, on any bytes."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from tracefold import TracefoldError
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import tensors
from tracefold.storage.reader import read_model


def seed_model():
    """A model with a large weight in every place that one can be."""

    def values(tag, dtype=np.float32):
        return np.array([tag, *[0] * 298, tag + 1], dtype)

    def constant(name, tag):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values(tag)))

    def output(name):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [300])]

    inner = helper.make_graph([constant("k", 1)], "a", [], output("k"))
    other = helper.make_graph([], "b", [], output("s"), [numpy_helper.from_array(values(2), "s")])
    initializers = [
        numpy_helper.from_array(values(3), "raw"),
        helper.make_tensor("typed", onnx.TensorProto.FLOAT, [300], values(4)),
        helper.make_tensor("wide", onnx.TensorProto.DOUBLE, [300], values(5, np.float64)),
        helper.make_tensor("varints", onnx.TensorProto.INT64, [1100], [0] * 1100),
        numpy_helper.from_array(np.array(True), "p"),
    ]
    nodes = [constant("c", 6), helper.make_node("If", ["p"], ["y"], then_branch=inner, else_branch=other)]
    opsets = [helper.make_opsetid("", 18)]
    function = helper.make_function("local", "F", [], ["f"], [constant("f", 7)], opsets)
    return helper.make_model(
        helper.make_graph(nodes, "g", [], output("y"), initializers), opset_imports=opsets, functions=[function]
    )


def _varint(number):
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7) if number > 0x7F else bytes([number])


def _delimited(number, body):
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def scrambled(message, rng):
    """Serialize a message in another valid way: shuffled, split, overridden and with unknown fields."""
    queues = []
    for field, value in message.ListFields():
        repeated = hasattr(value, "extend")
        if field.message_type is not None:
            parts = [_delimited(field.number, scrambled(item, rng)) for item in (value if repeated else [value])]
            parts += [_delimited(field.number, b"")] * (not repeated and rng.random() < 0.2)
        else:
            cut = rng.randrange(len(value) + 1) if repeated and rng.random() < 0.3 else 0
            pieces = [value[:cut], value[cut:]] if repeated else [value]
            if field.name == "raw_data" and rng.random() < 0.3:
                pieces.insert(0, bytes(rng.choice([8, 2000])))  # The last one counts.
            parts = [type(message)(**{field.name: piece}).SerializeToString() for piece in pieces]
        queues.append(parts)
    if rng.random() < 0.3:
        group = _varint(90 << 3 | 3) + _delimited(9, bytes(1500)) + _varint(90 << 3 | 4)
        queues.append([rng.choice([_delimited(91, bytes(1500)), _varint(92 << 3) + b"\x05", group])])
    data = b""
    while queues := [queue for queue in queues if queue]:
        data += rng.choice(queues).pop(0)
    return data


def _normal(model):
    """Packed floats are written back as the raw bytes that they are."""
    for tensor in tensors(model):
        for name, dtype in (("float_data", "<f4"), ("double_data", "<f8")):
            if getattr(tensor, name) and not tensor.HasField("raw_data"):
                packed = onnx.TensorProto()
                packed.CopyFrom(tensor)
                for field, _ in packed.ListFields():
                    if field.name != name:
                        packed.ClearField(field.name)
                packed.DiscardUnknownFields()
                tensor.raw_data = packed.SerializeToString()[-len(getattr(tensor, name)) * np.dtype(dtype).itemsize :]
                tensor.ClearField(name)
    return model.SerializeToString(deterministic=True)


def check_bytes(data):
    """Return "refused" or "agreed". Anything else that happens is a fault."""
    try:
        expected = onnx.ModelProto.FromString(data)
    except DecodeError:
        expected = None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "in.onnx")).write_bytes(data)
        try:
            lazy = read_model(path).lazy
        except TracefoldError:
            return "refused"
        assert expected is not None, "protobuf refuses what we read"
        lazy.write(written := Path(folder, "out.onnx"))
        assert lazy.size() == written.stat().st_size
        assert _normal(onnx.ModelProto.FromString(written.read_bytes())) == _normal(expected)
        with contextlib.suppress(TracefoldError):
            encode(decode(lazy)).to_bytes()
    return "agreed"
