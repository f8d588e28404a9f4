"""The command as a process: its signals, its terminal and its environment."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, SAMPLES, shell
from tracefold.compiler.compiler import Compiler
from tracefold.runtime_import import OLDEST

MODEL = SAMPLES / "fixed_point.onnx"

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

# Runs the command, but waits for a line of input before the work starts.
PAUSED = """
import os, sys
from tracefold.compiler.compiler import Compiler
from tracefold_cli.main import main

def paused(compiler, models, read_all=Compiler.read_all):
    try:
        os.write(int(os.environ["READY"]), b"x")
        sys.stdin.readline()
    except KeyboardInterrupt:
        os.kill(os.getpid(), int(os.environ.get("SECOND_SIGNAL", 0)))
        open("cleaned", "w").close()
        raise
    return read_all(compiler, models)

Compiler.read_all = paused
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
    def read_with_a_warning(compiler, models, read_all=Compiler.read_all):
        logging.getLogger("tracefold.variants").warning("waiting for %s", "a.db")
        logging.getLogger("tracefold").info("not shown")
        return read_all(compiler, models)

    monkeypatch.setattr(Compiler, "read_all", read_with_a_warning)
    for _ in range(2):
        assert cli("optimize", MODEL, "-q", "--no-verify").stderr == "warning: waiting for a.db\n"


def test_the_library_prints_no_warning_by_itself():
    code = "import logging, tracefold; logging.getLogger('tracefold').warning('waiting')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


def with_stand_in(source, **variables):
    """Return an environment in which `import onnxruntime` runs `source`, so that the real one never loads."""
    Path("stand_in").mkdir()
    Path("stand_in", "onnxruntime.py").write_text(source)
    kept = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    folders = filter(None, [os.path.abspath("stand_in"), os.environ.get("PYTHONPATH")])
    return kept | {"PYTHONPATH": os.pathsep.join(folders)} | variables


NOTES_TELEMETRY = """
import os
with open("seen", "w") as file:
    file.write(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
os._exit(0)
"""


@pytest.mark.parametrize("command", ["optimize", "run"])
@pytest.mark.parametrize(("variables", "seen"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_set_it(command, variables, seen):
    shell(command, MODEL, env=with_stand_in(NOTES_TELEMETRY, **variables))
    assert Path("seen").read_text() == seen


@pytest.mark.parametrize(
    "use",
    [
        "tracefold.optimize(model)",
        "tracefold.TraceCache().load(model)",
        "(tracefold.lazy.Tensor(1) + 1).numpy()",
        "tracefold.train(model, {})",
        "tracefold.optimize(model, 'o.onnx', promote_input='*', feeds_format='adapter', verify=False, fold=False)",
    ],
)
def test_the_library_switches_telemetry_off(use):
    code = f"import sys, tracefold; model = sys.argv[1]; {use}"
    subprocess.run([sys.executable, "-c", code, MODEL], env=with_stand_in(NOTES_TELEMETRY), check=True)
    assert Path("seen").read_text() == "1"


@pytest.mark.parametrize("variables", [{}, {"ORT_DISABLE_TELEMETRY": ""}])
def test_the_callers_environment_is_left_as_it_was(variables):
    code = "import os; old = dict(os.environ); import tracefold.runtime_import; print(old == os.environ)"
    result = subprocess.run([sys.executable, "-c", code], env=with_stand_in("", **variables), capture_output=True)
    assert result.stdout.split() == [b"True"]


def test_a_broken_onnxruntime_is_a_plain_error():
    result = shell("run", MODEL, env=with_stand_in("raise ImportError('libcudart.so is missing')"))
    assert result.returncode == 1
    assert result.stderr.startswith("error: a package is missing or broken: libcudart.so is missing")


@pytest.mark.parametrize(("command", "status"), [(["optimize", "--verify"], 3), (["run"], 1)])
def test_an_onnxruntime_that_would_compute_wrongly_is_not_used(command, status):
    old = """__version__ = '1.31.1'
set_seed = set_default_logger_severity = print
get_available_providers = lambda: ['CPUExecutionProvider']"""
    result = shell(*command, MODEL, env=with_stand_in(old))
    assert result.returncode == status
    assert "onnxruntime 1.31.1 is too old; install 1.32 or later" in " ".join(result.stderr.split())


def test_pip_asks_for_the_onnxruntime_that_the_code_does():
    assert '"onnxruntime>={}.{}"'.format(*OLDEST) in (ROOT / "pyproject.toml").read_text()
