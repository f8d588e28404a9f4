import json
import os
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from tracefold.runtime import sandbox
from tracefold_cli.main import cli as command

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["TRACEFOLD_DEBUG"] = "1"  # A bug in a rule raises.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TRACEFOLD_CACHE", "TRACEFOLD_HISTORY", "TRACEFOLD_LIMIT_SCALE", "COLUMNS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _one_child_process(monkeypatch):
    """`train` stops the idle child to free its memory, and each test would wait for another to start."""
    monkeypatch.setattr(sandbox, "shut_down", lambda: None)


@pytest.fixture
def cli():
    """Run the command in this process, and check its exit status."""

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke


@pytest.fixture
def report():
    return lambda path: json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.fixture
def sessions_created(monkeypatch):
    """Count the onnxruntime sessions that this process really creates."""
    import onnxruntime

    created = []

    class Counted(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            created.append(None)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Counted)
    return created
