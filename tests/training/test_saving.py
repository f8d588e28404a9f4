"""No steps are lost, however a run ends."""

import errno
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import COMMAND, floats, parse, save
from tracefold import TracefoldError
from tracefold.storage.arrays import write_arrays
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training import checkpoint

MODEL = parse('(float[N,3] x) => (float[N,2] y) { ["/body/MatMul"] h = MatMul(x, w) y = Add(h, b) }', w=(3, 2), b=(2,))
DATA = {"x": floats(8, 3), "target": floats(8, 2)}


def train(output="out/t.onnx", **options):
    return tracefold.train(MODEL, DATA, output, **({"epochs": 5, "verify": False} | options))


def steps_in(path):
    return len(np.load(path)["tracefold.losses"])


def stop_at(step, error=KeyboardInterrupt):
    def on_step(done, total, loss):
        if done == step:
            raise error

    return on_step


def disk_full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt(*arguments, **options):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("failure", "error"), [(interrupt, KeyboardInterrupt), (disk_full, TracefoldError)])
def test_a_run_survives_the_failure_to_write_its_model(monkeypatch, failure, error):
    def on_step(done, total, loss):
        if done == total:
            patch.setattr(LazyProto, "write", failure)

    with monkeypatch.context() as patch, pytest.raises(error, match=r"Add --resume to go on from out/t.checkpoint.npz"):
        train(on_step=on_step)
    assert train(resume=True).report["resumed_at"] == 5
    assert onnx.load("out/t.onnx") == train(None).model


def test_a_full_disk_sends_the_checkpoint_to_another(monkeypatch, caplog):
    def write_elsewhere_only(path, arrays):
        (disk_full if "out" in path.parts else write_arrays)(path, arrays)

    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))
    monkeypatch.setattr(checkpoint, "write_arrays", write_elsewhere_only)
    with pytest.raises(KeyboardInterrupt, match=r"Add --checkpoint .*scratch/c.npz --resume"):
        train(checkpoint="out/c.npz", on_step=stop_at(4))
    assert ["Training goes on" in message for message in caplog.messages] == [True]
    assert train(checkpoint="scratch/c.npz", resume=True).model == train(None).model


def test_a_second_interrupt_waits_for_the_checkpoint(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_arrays", lambda path, arrays: (interrupt(), write_arrays(path, arrays)))
    with pytest.raises(KeyboardInterrupt, match="after step 3"):
        train(on_step=stop_at(3))
    assert steps_in("out/t.checkpoint.npz") == 3


def test_an_error_in_a_callback_saves_a_checkpoint():
    with pytest.raises(ZeroDivisionError):
        train(on_step=stop_at(3, ZeroDivisionError))
    assert steps_in("out/t.checkpoint.npz") == 3


def test_a_new_run_does_not_overwrite_the_rescued_checkpoint_of_another():
    with pytest.raises(KeyboardInterrupt):
        train(on_step=stop_at(4))
    with pytest.raises(KeyboardInterrupt, match=r"--checkpoint out/t.checkpoint-2.npz --resume"):
        train(on_step=stop_at(1))
    assert (steps_in("out/t.checkpoint.npz"), steps_in("out/t.checkpoint-2.npz")) == (4, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_signals_save_a_checkpoint(number):
    np.savez("data.npz", **DATA)
    flags = "--data data.npz -o t.onnx --epochs 999999 --checkpoint c.npz --no-verify"
    command = [*COMMAND, "train", save(MODEL, "m.onnx"), *flags.split()]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not os.path.exists("c.npz"):
            time.sleep(0.05)
        process.send_signal(number)
        message = process.stderr.read()
    assert f"after step {steps_in('c.npz'):,}." in message


def test_checkpoints_of_many_short_epochs_take_linear_work(monkeypatch):
    saved = []
    monkeypatch.setattr(checkpoint.Checkpoint, "save", lambda self, path, limits: saved.append(len(self.epochs)))
    train(epochs=3000, checkpoint="c.npz")
    assert (saved[:100], saved[-1]) == (list(range(1, 101)), 3000)
    assert sum(saved) < 110 * 3000


def test_a_first_release_checkpoint_keeps_the_parameters_that_its_globs_chose():
    train(checkpoint="c.npz", epochs=2)  # `body.*` did not reach the matrix then.
    arrays = dict(np.load("c.npz"))
    record = json.loads(arrays["tracefold.checkpoint"].item())
    del record["parameters"]
    write_arrays(Path("c.npz"), arrays | {"tracefold.checkpoint": np.array(json.dumps(record))})
    assert train(checkpoint="c.npz", resume=True, freeze="body.*").model == train(None).model
