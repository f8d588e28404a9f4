"""A terminal gets a long log shortened."""

import os
import subprocess
import sys

import pytest

from support import COMMAND, parse, save

pty = pytest.importorskip("pty")
CHAIN = " ".join(f"x{index + 1} = Tanh(x{index})" for index in range(200))


def on_a_terminal(*arguments):
    leader, follower = pty.openpty()
    with subprocess.Popen([*COMMAND, *arguments], stdout=follower, stderr=subprocess.DEVNULL):
        os.close(follower)
        chunks = []
        with open(leader, "rb", buffering=0) as screen, pytest.raises(OSError):
            while True:
                chunks.append(screen.read(1 << 16))
    return b"".join(chunks).decode().splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does a closed terminal end a read with an error.")
def test_only_a_terminal_gets_a_shortened_log(cli):
    command = ["optimize", save(parse(f"(float[2] x0) => (float[2] x200) {{ {CHAIN} }}"), "m.onnx"), "--no-verify"]
    shortened = on_a_terminal(*command)
    assert len(shortened) < 24
    assert "... 183 more lines; --log or a pipe gets them all" in shortened
    assert len(on_a_terminal(*command, "--log")) == len(cli(*command).stdout.splitlines()) == 201
