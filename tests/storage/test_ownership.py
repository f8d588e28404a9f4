"""No file is removed or overwritten that the user did not name, and two writers leave one run's files."""

import errno
import logging
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import entry, floats, parse, run, save
from tracefold.storage import locks

X = {"x": floats(1, 40)}
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


def model(scale=2.0):
    graph = "(float[N,40] x) => (float[N,40] y) { a = MatMul(x, w) y = Mul(a, k) }"
    return parse(graph, w=floats(40, 40) * scale, k=scale)


def optimize(source, output, **options):
    return tracefold.optimize(source, output, verify=False, **options)


def promoted(path, scale=2.0):
    """Write a model whose feeds hold the only copy of `w`."""
    optimize(model(scale), path, promote_input="w")
    return path


def assert_computes(path, scale, feeds=None):
    feed = X | (tracefold.load_feeds(feeds) if feeds else {})
    np.testing.assert_allclose(run(path, feed)[0], run(model(scale), X)[0], 1e-5, 1e-5)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def linked(make):
    def reach():
        os.mkdir("elsewhere")
        make(os.path.abspath("net.onnx"), "elsewhere/net.onnx")
        return "elsewhere/net.onnx"

    return reach


@pytest.mark.parametrize(
    "reach", [lambda: "net.onnx", lambda: os.path.abspath("net.onnx"), linked(os.symlink), linked(os.link)]
)
@pytest.mark.parametrize("output", [".", "net"])
def test_an_inputs_side_files_survive_a_run_into_its_folder(reach, output):
    optimize(model(), "net.onnx", promote_input="w", train=True, trainable="k")
    source = reach()
    before = {name: Path(name).read_bytes() for name in ("net.feeds.npz", "net.step.onnx", "net.state.npz")}
    optimize(source, output)
    for options in ({"promote_input": "k"}, {"train": True, "trainable": "k"}):
        with pytest.raises(tracefold.TracefoldError, match=r"belongs to .*net\.onnx.*Choose another output"):
            optimize(source, output, **options)
    assert {name: Path(name).read_bytes() for name in before} == before


@pytest.mark.parametrize("output", ["out.onnx", "dir/", ".", "net.onnx"])
def test_the_result_can_be_fed_what_the_input_was(output):
    written = entry(optimize(promoted("net.onnx"), output))
    folder = Path(output if output.endswith("/") else ".")
    assert_computes(folder / written["output"], 2.0, folder / written["feeds"])
    assert_computes("net.onnx", 2.0, "net.feeds.npz")


def test_old_and_new_feeds_are_joined_also_through_a_link():
    os.symlink(promoted("v1/net.onnx"), "current.onnx")
    for _ in range(2):
        optimize("current.onnx", "out.onnx", promote_input="k")
        assert_computes("out.onnx", 2.0, "out.feeds.npz")


def test_feeds_at_the_output_stay_if_the_input_has_no_others():
    shutil.copy(promoted("out.onnx"), "copy.onnx")
    assert "were kept for the result" in entry(optimize("copy.onnx", "out.onnx"))["notes"][0]
    assert_computes("copy.onnx", 2.0, "out.feeds.npz")


def test_a_step_as_the_input_keeps_its_file_and_its_state():
    optimize(model(), "x.onnx", train=True)
    before = {name: Path(name).read_bytes() for name in ("x.step.onnx", "x.state.npz")}
    optimize("x.step.onnx", "x.onnx")
    assert {name: Path(name).read_bytes() for name in before} == before


def test_an_input_with_the_name_of_a_step_is_not_overwritten():
    save(model(), "x.step.onnx")
    before = everything()
    with pytest.raises(tracefold.TracefoldError, match=r"x\.step\.onnx: .* would be overwritten"):
        optimize("x.step.onnx", "x.onnx", train=True)
    assert everything() == before


USERS_FILES = {
    "out.feeds.npz": lambda name: np.savez(name, w=floats(40, 40)),
    "out.state.npz": lambda name: np.savez(name, w=floats(40, 40)),
    "out.step.onnx": lambda name: save(model(), name),
}


@pytest.mark.parametrize("name", USERS_FILES)
@pytest.mark.parametrize("output", ["out.onnx", "."])
def test_a_users_own_file_is_neither_removed_nor_overwritten(name, output):
    source = save(model(), "in/out.onnx")
    optimize(source, output, promote_input="k", train=True)
    USERS_FILES[name](name)
    before = everything()
    with pytest.raises(tracefold.TracefoldError, match=f"{name}: is not a side file that tracefold wrote"):
        optimize(source, output, promote_input="k", train=True)
    assert everything() == before
    assert f"{name} is not from this run, and was left as it is" in entry(optimize(source, output))["notes"]
    assert Path(name).read_bytes() == before[Path(name)]


@pytest.mark.parametrize(("name", "output"), [("report.json", "."), ("out.report.json", "out.onnx")])
def test_a_users_own_report_is_overwritten_only_when_named(name, output):
    Path(name).write_text('{"version": 3, "accuracy": 0.9}')
    before = everything()
    with pytest.raises(tracefold.TracefoldError, match=r"is not a tracefold report.*--report"):
        optimize(model(), output)
    assert everything() == before
    optimize(model(), output, report=name)
    optimize(model(), output)


@pytest.mark.parametrize("options", [{}, {"promote_input": "k", "feeds_format": "safetensors"}])
def test_feeds_whose_model_was_moved_away_are_not_removed(options):
    os.rename(promoted("out.onnx"), "best.onnx")
    optimize(model(3.0), "out.onnx", **options)
    assert_computes("best.onnx", 2.0, "out.feeds.npz")


def test_a_folder_and_a_file_as_outputs_leave_each_others_feeds():
    first = entry(optimize(save(model(), "in/a.onnx"), "out/", promote_input="w"))
    promoted("out/b.onnx")
    optimize(model(3.0), "out/a.onnx")
    for source, output in (("in/a.onnx", "out/a.onnx"), (save(model(), "in/b.onnx"), "out/")):
        with pytest.raises(tracefold.TracefoldError, match="belongs to"):
            optimize(source, output, promote_input="k")
    assert_computes(f"out/{first['output']}", 2.0, "out/a.feeds.npz")
    assert_computes("out/b.onnx", 2.0, "out/b.feeds.npz")


def test_a_run_into_the_inputs_folder_replaces_its_own_files():
    for scale in (2.0, 3.0):
        optimize(save(model(scale), "net.onnx"), ".", promote_input="k", train=True)
        assert tracefold.load_feeds("net.feeds.npz")["k"] == scale
    notes = entry(optimize("net.onnx", "."))["notes"]
    assert [note.split()[0] for note in notes] == ["net.feeds.npz", "net.step.onnx", "net.state.npz"]


@pytest.mark.parametrize("keep", [shutil.copy, os.rename])
@pytest.mark.parametrize("options", [{}, EXTERNAL])
def test_data_that_another_model_uses_stays(keep, options):
    optimize(save(model(), "a/m.onnx", **EXTERNAL), "out.onnx")
    keep("out.onnx", "out.onnx.bak")
    source = save(model(3.0), "b/m.onnx", **options)
    for _ in range(2):
        optimize(source, "out.onnx")
    assert_computes("out.onnx.bak", 2.0)
    assert_computes("out.onnx", 3.0)
    assert not os.path.exists("out.onnx.2.data")


def test_training_deletes_no_side_file_and_names_each():
    optimize(model(), "out.onnx", promote_input="k")
    result = tracefold.train(model(), {"x": floats(4, 40), "target": floats(4, 40)}, "out.onnx", verify=False)
    assert result.report["notes"] == ["out.feeds.npz is not from this run, and was left as it is"]
    assert tracefold.load_feeds("out.feeds.npz") == {"k": 2}


def test_a_checkpoint_with_the_name_of_a_state_is_not_overwritten():
    tracefold.train(model(), {"x": floats(4, 40), "target": floats(4, 40)}, checkpoint="out.state.npz", verify=False)
    with pytest.raises(tracefold.TracefoldError, match="is not a side file"):
        optimize(model(), "out.onnx", train=True)


@pytest.mark.parametrize("flag", ["-o", "--report"])
@pytest.mark.parametrize("name", ["net.feeds.npz", "base/m.onnx", "base/weights.bin", "in.npz", "bake.npz"])
def test_no_named_output_replaces_a_file_that_the_run_reads(cli, flag, name):
    optimize(model(), "net.onnx", promote_input="k")
    save(onnx.load("net.onnx"), "base/m.onnx", **EXTERNAL)
    np.savez("in.npz", **X)
    np.savez("bake.npz", w=floats(40, 40))
    before = everything()
    flags = ["--base", "base/m.onnx", "--inputs", "in.npz", "--bake", "bake.npz", flag, name]
    assert "is needed as another file" in cli("optimize", "net.onnx", *flags, status=1).stderr
    assert everything() == before


def another_tool_writes(path):
    save(model(9.0), path)


def another_tool_edits_a_weight(path):
    """Keep the file's size."""
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 1
    Path(path).write_bytes(data)
    os.utime(path, (time.time() + 1,) * 2)


def an_older_file_is_moved_to(path):
    Path(path).write_bytes(b"mine")
    os.utime(path, (1000, 1000))


@pytest.mark.parametrize("change", [another_tool_edits_a_weight, an_older_file_is_moved_to])
@pytest.mark.parametrize("flags", [[], ["-o", "out/"]])
def test_an_unnamed_output_replaces_only_what_tracefold_left(cli, change, flags):
    arguments = ["optimize", save(model(), "m.onnx"), "--no-verify", *flags]
    cli(*arguments)
    [written] = [path for path in Path().rglob("*.onnx") if path.name != "m.onnx"]
    change(written)
    before = everything()
    assert "would be overwritten" in " ".join(cli(*arguments, status=1).stderr.split())
    assert everything() == before


def test_another_tools_result_is_replaced_only_when_named(cli):
    save(model(), "m.onnx")
    another_tool_writes("m.opt.onnx")
    assert "pass -o m.opt.onnx" in " ".join(cli("optimize", "m.onnx", status=1).stderr.split())
    assert_computes("m.opt.onnx", 9.0)
    cli("optimize", "m.onnx", "-o", "m.opt.onnx")
    assert_computes("m.opt.onnx", 2.0)


@pytest.mark.parametrize("output", [[], ["-o", "."]])
@pytest.mark.parametrize("report", [[], ["--report", "r/r.json"], ["--report", "r/r.md"]])
@pytest.mark.parametrize("storage", ["--external-data", "--no-external-data"])
def test_one_command_runs_again_on_a_new_export(cli, output, report, storage):
    for scale in (2.0, 3.0):
        source = save(model(scale), "_m [1].onnx")
        cli("optimize", source, *output, *report, storage, "--promote-input", "k", "--train", "--no-verify")
    [feeds] = Path().glob("*.feeds.npz")
    assert tracefold.load_feeds(feeds) == {"k": 3}


def test_it_runs_again_after_a_failure_and_without_its_report(cli):
    cli("optimize", save(model(), "m.onnx"), "--no-verify")
    cli("optimize", save(model(3.0), "m.onnx"), "--no-verify", "--max-compiles", 0, status=3)
    cli("optimize", "m.onnx", "--no-verify")
    os.remove("m.opt.report.json")
    cli("optimize", "m.onnx", "--no-verify")
    assert_computes("m.opt.onnx", 3.0)


def edit_model(result):
    result.model.metadata_props.add(key="names", value="cat,dog")


EDITS = {
    "model": edit_model,
    "feeds": lambda result: result.feeds["k"].fill(5),
    "step": lambda result: setattr(result, "step", None),
    "state": lambda result: result.state.pop("w"),
}


@pytest.mark.parametrize("member", EDITS)
def test_an_edited_result_is_not_saved_as_if_it_were_not(member):
    source = model()
    source.graph.initializer.append(onnx.helper.make_tensor("nan", 1, [1], [np.nan]))
    source.graph.output.append(onnx.helper.make_tensor_value_info("nan", 1, [1]))
    result = optimize(source, None, promote_input="k", train=True, trainable="w")
    assert all([result.model, result.feeds, result.step, result.state])
    assert len(result.save("read.onnx")) == 5
    EDITS[member](result)
    with pytest.raises(tracefold.TracefoldError, match=f"`result.{member}` has been edited"):
        result.save("edited.onnx")
    assert not list(Path().glob("edited*"))


def test_saving_a_result_spares_the_files_that_its_options_name():
    np.savez("inputs.npz", **X)
    result = tracefold.optimize(model(), inputs="inputs.npz", verify=False)
    with pytest.raises(tracefold.TracefoldError, match="is needed as another file"):
        result.save("out.onnx", report="inputs.npz")


def test_one_file_under_two_spellings_is_not_written_twice():
    os.mkdir("real")
    os.symlink("real", "link")
    with pytest.raises(tracefold.TracefoldError, match="is needed as another file"):
        optimize(model(), "real/m.onnx", report="link/m.onnx")


def before_rename(monkeypatch, number, action):
    replace, calls = os.replace, []

    def counted(source, target):
        calls.append(target)
        if len(calls) == number:
            action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", counted)


RENAMES = range(1, 9)  # Four old files go, and four new ones come.


@pytest.fixture
def replacement():
    optimize(save(model(), "a/m.onnx", **EXTERNAL), "out.onnx", promote_input="k")
    return optimize(save(model(3.0), "b/m.onnx", **EXTERNAL), None, promote_input="k")


@pytest.mark.parametrize("number", RENAMES)
def test_a_rename_that_fails_leaves_the_old_files(monkeypatch, replacement, number):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    before = everything()
    before_rename(monkeypatch, number, fail)
    with pytest.raises(tracefold.TracefoldError, match="Free some space"):
        replacement.save("out.onnx")
    assert everything() == before


@pytest.mark.parametrize("number", RENAMES)
def test_ctrl_c_between_two_renames_leaves_the_old_files(monkeypatch, replacement, number):
    before = everything()
    before_rename(monkeypatch, number, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        replacement.save("out.onnx")
    assert everything() == before
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number", range(1, 5))
def test_ctrl_c_while_the_input_is_replaced_leaves_the_new_files(monkeypatch, replacement, number):
    before_rename(monkeypatch, number, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        optimize("out.onnx", "out.onnx", promote_input="w")
    assert_computes("out.onnx", 2.0, "out.feeds.npz")
    assert len(onnx.load("out.onnx").graph.input) == 3


@pytest.mark.parametrize("number", [1, 5, 7])
def test_a_second_writer_waits_for_the_first(monkeypatch, replacement, number):
    other = threading.Thread(target=optimize(model(4.0), None, promote_input="w").save, args=["out.onnx"])
    waiting = threading.Event()
    monkeypatch.setattr(locks.Wait, "has_lasted", lambda self, seconds: waiting.set())

    def start_other():
        other.start()
        assert waiting.wait(60)

    before_rename(monkeypatch, number, start_other)
    replacement.save("out.onnx")
    other.join()
    assert_computes("out.onnx", 4.0, "out.feeds.npz")


def test_a_wait_for_the_folder_is_told_and_can_be_interrupted(monkeypatch):
    def interrupt(record):
        assert "waiting for another run" in record.getMessage()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(locks, "QUIET_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("tracefold"), "filters", [interrupt])
    with locks.try_lock(Path()), pytest.raises(KeyboardInterrupt):
        optimize(model(), "out.onnx")
    assert os.listdir() == []


@pytest.mark.parametrize("models", [["missing.onnx"], ["a.onnx", "b.onnx"]])
def test_the_ort_format_is_refused_before_any_work(cli, models):
    assert "ORT format, which tracefold does not write" in cli("optimize", *models, "-o", "out.ORT", status=1).stderr
    assert os.listdir() == []


def test_the_data_for_train_serves_as_inputs(cli):
    np.savez("data.npz", x=floats(4, 40), target=floats(4, 40))
    path = save(model(), "m.onnx")
    assert "on the given inputs" in cli("optimize", path, "--train", "--inputs", "data.npz", "--verify").stderr
    assert "'target' is not an input" in cli("optimize", path, "--inputs", "data.npz", status=1).stderr


def test_a_data_file_gets_a_name_that_onnx_accepts():
    optimize(save(model(), "m.onnx", **EXTERNAL), "v1..onnx")
    assert_computes(onnx.load("v1..onnx"), 2.0)
