import os
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
import safetensors.numpy

from support import assert_same, floats, parse, run, save, session
from tracefold import TracefoldError, load_feeds

X = {"x": floats(2, 3)}
ENDINGS = {"npz": ".feeds.npz", "safetensors": ".feeds.safetensors", "adapter": ".onnx_adapter"}


def model(seed):
    text = "(float[N,3] x) => (float[N,4] y) { m = MatMul(x, w) y = Mul(m, scale) }"
    return parse(text, w=floats(3, 4, seed=seed), scale=np.float32(seed + 2))


@pytest.fixture
def paths():
    return [save(model(seed), f"m{seed}.onnx") for seed in range(3)]


@pytest.mark.parametrize("name", ENDINGS)
def test_each_format_is_read_back_and_verified(cli, report, paths, name):
    cli("optimize", *paths, "--promote", "--feeds-format", name, "--verify", "-o", "out")
    entries = report("out/report.json")["models"]
    assert len({entry["output"] for entry in entries}) == 1
    for path, entry in zip(paths, entries, strict=True):
        assert entry["feeds"] == Path(path).stem + ENDINGS[name]
        program, feeds = Path("out", entry["output"]), Path("out", entry["feeds"])
        assert_same(run(path, X), run(program, X | load_feeds(feeds)), 1e-6)
        cli("verify", path, program, "--feeds", feeds)
    assert "differs from" in cli("verify", paths[0], program, "--feeds", feeds, status=3).stderr


def test_the_safetensors_library_reads_the_feeds(cli, paths):
    cli("optimize", *paths, "--promote", "--feeds-format", "safetensors", "-o", "out")
    arrays = safetensors.numpy.load_file("out/m1.feeds.safetensors")
    assert_same([floats(3, 4, seed=1), np.array(3, np.float32)], [arrays["w"], arrays["scale"]])


def test_onnxruntime_switches_between_adapters(cli, report, paths):
    cli("optimize", *paths, "--promote", "--feeds-format", "adapter", "-o", "out")
    entries = report("out/report.json")["models"]
    program = session(Path("out", entries[0]["output"]), optimized=True)
    with pytest.raises(Exception, match="needs an active adapter"):
        program.run(None, X)
    for path, entry in zip(paths, entries, strict=True):
        adapter, options = ort.LoraAdapter(), ort.RunOptions()
        adapter.Load(f"out/{entry['feeds']}")
        options.add_active_adapter(adapter)
        assert_same(run(path, X), program.run(None, X, options), 1e-6)


def test_feeds_in_the_earlier_format_go(cli, paths):
    for name, ending in ENDINGS.items():
        cli("optimize", paths[0], "--promote-input", "w", "--feeds-format", name, "-o", "out/m.onnx")
        assert sorted(os.listdir("out")) == sorted(["m.onnx", "m.report.json", f"m{ending}"])


@pytest.mark.parametrize("name", ["safetensors", "adapter"])
def test_a_truncated_file_is_a_clear_error(cli, paths, name):
    cli("optimize", paths[0], "--promote-input", "w", "--feeds-format", name, "-o", "m.onnx")
    feeds = Path(f"m{ENDINGS[name]}")
    feeds.write_bytes(feeds.read_bytes()[:-30])
    with pytest.raises(TracefoldError, match="is damaged"):
        load_feeds(feeds)


def test_what_a_format_cannot_hold_is_refused(cli):
    path = save(parse("(float[2] x) => (float[2] y) { y = Where(keep, x, x) }", keep=[True, False]), "m.onnx")
    result = cli("optimize", path, "--promote-input", "keep", "--feeds-format", "adapter", "-o", "o.onnx", status=1)
    assert "Pass --feeds-format npz or safetensors" in " ".join(result.stderr.split())
    assert os.listdir() == ["m.onnx"]
