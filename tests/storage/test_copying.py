"""Weights on their way to the output: transposed late, hashed on a second thread, copied by the kernel."""

import os
import resource
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tracefold
from support import entry, floats, parse, save, shell, weights
from tracefold.weights import spans

LAYERS = "(float[N,1100] x) => (float[N,1100] y) { t = Transpose(w) a = MatMul(x, t) b = MatMul(a, v) y = Add(b, c) }"


def large(path="m.onnx", **options):
    """A model that is large enough to be written by two threads."""
    return save(parse(LAYERS, w=(1300, 1100), v=(1300, 1100), c=(1100,)), path, **options)


@pytest.mark.parametrize("shape", [(64, 64), (70, 3001), (20_000, 65), (513, 300), (3, 9000)])
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float32, np.int64, np.complex128, ml_dtypes.int4])
def test_a_transposed_weight_is_the_same_from_a_file_and_from_memory(dtype, shape):
    array = np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)
    name = np.dtype(dtype).name.replace("float32", "float")
    model = parse(f"() => ({name}[{shape[1]},{shape[0]}] t) {{ t = Transpose(w) }}", 21, w=array)
    from_file = tracefold.optimize(save(model, "m.onnx"), "out.onnx", verify=False)
    assert weights("out.onnx")["t"].tobytes() == weights(from_file.model)["t"].tobytes() == array.T.tobytes()
    assert entry(from_file)["program"] == entry(tracefold.optimize(model, verify=False))["program"]


@pytest.mark.parametrize(("start", "length"), [(0, 1), (3, 17), (395, 128), (7, 129), (27_990, 100), (0, None)])
def test_any_part_of_a_transposed_matrix_can_be_read(start, length):
    array = floats(100, 70)
    Path("m.bin").write_bytes(b"head" + array.tobytes())
    payload = spans.Transposed(spans.Span(spans.Source(Path("m.bin")), 4, array.nbytes), rows=100, width=4)
    assert bytes(spans.read(payload, start, length)) == array.T.tobytes()[start:][:length]


def test_transposed_weights_are_merged_only_if_they_are_equal_throughout():
    array = floats(100, 70)
    other = array.copy()
    other[30, 20] += 1
    graph = """(float[70,100] x) => (float[70,100] y) { t = Transpose(w) u = Transpose(other)
        a = Add(x, t) b = Mul(a, u) y = Sub(b, equal) }"""
    result = tracefold.optimize(save(parse(graph, w=array, other=other, equal=array.T), "m.onnx"), verify=True)
    assert sorted(w.tobytes() for w in weights(result.model).values()) == sorted([array.T.tobytes(), other.T.tobytes()])


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True}])
def test_hashing_on_the_way_gives_the_digest_that_hashing_first_does(options):
    on_the_way = tracefold.optimize(large(**options), "out.onnx", verify=True)
    first = tracefold.optimize("m.onnx", "folder/", verify=False)
    assert entry(on_the_way)["program"] == entry(first)["program"]
    np.testing.assert_array_equal(weights("out.onnx")["t"], weights("m.onnx")["w"].T)


@pytest.mark.parametrize("system", ["has no kernel copy", "refuses it", "stops halfway", "starts no thread"])
def test_the_bytes_are_the_same_on_any_system(system, monkeypatch):
    tracefold.optimize(large(), "a.onnx", verify=False)

    def copy_file_range(source, target, count, offset, position):
        if system == "refuses it" or count < 5_000_000:
            raise OSError(18, "Invalid cross-device link")
        return os.pwrite(target, os.pread(source, count // 2, offset), position)

    def start(thread):
        raise RuntimeError("can't start new thread")

    if system == "starts no thread":
        monkeypatch.setattr(threading.Thread, "start", start)
    elif system == "has no kernel copy":
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    else:
        monkeypatch.setattr(os, "copy_file_range", copy_file_range, raising=False)
    tracefold.optimize("m.onnx", "b.onnx", verify=False)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_a_changed_input_is_noticed_on_the_second_thread():
    result = tracefold.optimize(large(), verify=False)
    os.truncate("m.onnx", 100)
    threads = threading.active_count()
    with pytest.raises(tracefold.TracefoldError, match="changed while"):
        result.save("out.onnx")
    assert (os.listdir(), threading.active_count()) == (["m.onnx"], threads)


@pytest.mark.parametrize("room", [1_000_000, 8_000_000])
def test_a_disk_that_fills_while_both_threads_work(room):
    result = shell("optimize", large(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    [line] = result.stderr.splitlines()
    assert (result.returncode, "Free some space" in line, os.listdir()) == (1, True, ["m.onnx"])


def test_ctrl_c_in_the_middle_of_writing_leaves_the_earlier_output(cli, monkeypatch):
    cli("optimize", large(), "--no-verify")
    before = {name: Path(name).read_bytes() for name in os.listdir()}

    def copy_file_range(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "copy_file_range", copy_file_range, raising=False)
    cli("optimize", "m.onnx", "--no-verify", "--no-fold", status=130)
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before
