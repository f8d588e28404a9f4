"""Sessions stay on the cores that the process is allowed."""

import json
import os
import subprocess
import sys

import pytest

from support import SAMPLES
from tracefold.runtime import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the affinity as Linux gives it")

# Prints the cores of the threads that a session adds, here and in a child that was idle before the restriction.
RESTRICTED = """
import json, os, sys
from pathlib import Path
from tracefold.runtime import sandbox
from tracefold.runtime import sessions
from tracefold.storage.reader import read_model

def threads(process):
    return set(map(int, os.listdir(f"/proc/{process}/task")))

model = Path(sys.argv[1])
sandbox.warm_up()
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
before = threads("self")
kept = sessions.create_session(read_model(model).lazy, "model", ["CPUExecutionProvider"])
added = threads("self") - before
with sandbox.session(model, 0):
    [child] = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    used = set().union(*map(os.sched_getaffinity, threads(child)))
print(json.dumps({"added": len(added), "child": sorted(used)}))
"""


def test_one_allowed_core_means_no_thread_elsewhere():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_OP_NUM_THREADS")}
    printed = subprocess.check_output(
        [sys.executable, "-c", RESTRICTED, SAMPLES / "shared_bias.onnx"],
        env=environment | {"ORT_DISABLE_TELEMETRY": "1"},
    )
    assert json.loads(printed) == {"added": 0, "child": [min(os.sched_getaffinity(0))]}


@pytest.mark.parametrize(
    ("allowed", "asked", "count"),
    [(range(8), "", 0), ([0, 4], "", 1), ([0, 1, 4, 5, 6], "", 3), ([0, 1, 2], "2", 2), ([0, 1], "16", 2)],
)
def test_a_thread_for_each_allowed_physical_core(monkeypatch, tmp_path, allowed, asked, count):
    for cpu in range(8):  # four cores with two hyperthreads each
        topology = tmp_path / f"cpu{cpu}" / "topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sysconf", lambda name: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed))
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", asked)
    assert cores.thread_count() == count
