"""The command as a process: its signals, its terminal and its environment."""

import logging
import os
import signal
import subprocess
import sys

import pytest

from support import SAMPLES

MODEL = SAMPLES / "fixed_point.onnx"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

# Runs the command, but waits for a line of input before the work starts.
PAUSED = """
import os, sys
import tracefold.pipeline
from tracefold_cli.main import main

def paused(job, run=tracefold.pipeline.run):
    try:
        os.write(int(os.environ["READY"]), b"x")
        sys.stdin.readline()
    except KeyboardInterrupt:
        os.kill(os.getpid(), int(os.environ.get("SECOND_SIGNAL", 0)))
        open("cleaned", "w").close()
        raise
    return run(job)

tracefold.pipeline.run = paused
main()
"""


def paused_command(*, on_hangup=signal.SIG_DFL, output=subprocess.PIPE, **variables):
    ready, writer = os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-c", PAUSED, "optimize", MODEL, "-o", "out.onnx", "--no-verify"],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=os.environ | {"READY": str(writer), "TERM": "xterm"} | variables,
        pass_fds=[writer],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),
    )
    os.close(writer)
    with open(ready, "rb") as pipe:
        assert pipe.read(1) == b"x"
    return process


@posix
def test_a_hangup_interrupts_and_a_second_one_spares_the_cleanup():
    with paused_command(SECOND_SIGNAL=str(signal.SIGHUP.value)) as process:
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 130
    assert os.listdir() == ["cleaned"]


@posix
def test_under_nohup_a_hangup_changes_nothing():
    with paused_command(on_hangup=signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.communicate(b"\n")
    assert process.returncode == 0
    assert os.path.exists("out.onnx")


@posix
def test_the_work_goes_on_when_the_terminal_is_closed():
    terminal, device = os.openpty()
    with paused_command(output=device) as process:
        os.close(terminal)
        os.close(device)
        process.communicate(b"\n")
    assert process.returncode == 0
    assert os.path.exists("out.onnx")


def test_the_librarys_warnings_are_shown_even_when_quiet(cli, monkeypatch):
    from tracefold import pipeline

    def run_with_a_warning(job, run=pipeline.run):
        logging.getLogger("tracefold.programs").warning("waiting for %s", "a.db")
        logging.getLogger("tracefold").info("not shown")
        return run(job)

    monkeypatch.setattr(pipeline, "run", run_with_a_warning)
    for _ in range(2):
        assert cli("optimize", MODEL, "-q", "--no-verify").stderr == "warning: waiting for a.db\n"


def test_the_library_prints_no_warning_by_itself():
    code = "import logging, tracefold; logging.getLogger('tracefold').warning('waiting')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
