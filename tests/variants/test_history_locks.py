"""A history that others hold, or that is halfway through a commit."""

import logging
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import tracefold
from support import COMMAND, layer, save
from tracefold.history import database as history
from tracefold.history.database import StoredHistory
from tracefold.storage import locks

PROBE = "import sqlite3; sqlite3.connect('h.db', timeout=0, isolation_level=None).execute('BEGIN IMMEDIATE')"


def step(w, output=None):
    return tracefold.optimize(layer(w=w), output, history="h.db", verify=False)


@pytest.fixture
def holder():
    step(1)
    with closing(sqlite3.connect("h.db", isolation_level=None)) as connection:
        yield connection


def test_reading_keeps_the_lock_of_another_thread(holder):
    holder.execute("BEGIN IMMEDIATE")
    assert len(StoredHistory("h.db").contents()) == 1
    assert b"locked" in subprocess.run([sys.executable, "-c", PROBE], capture_output=True).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "command", [["optimize", "m.onnx", "-q", "--no-verify", "--history"], ["history", "show"], ["history", "clear"]]
)
def test_a_wait_is_told_and_ends_on_a_signal(holder, command, number):
    save(layer(), "m.onnx")
    holder.execute("BEGIN EXCLUSIVE")
    with subprocess.Popen([*COMMAND, *command, "h.db"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "h.db: waiting for another run" in process.stderr.readline()
            process.send_signal(number)
            assert process.wait(60) == 130
        finally:
            process.kill()


@pytest.mark.parametrize("statements", [["BEGIN IMMEDIATE"], ["BEGIN", "SELECT * FROM programs"]])
def test_a_run_goes_on_when_a_writer_or_a_reader_has_left(holder, monkeypatch, statements):
    told = []

    def release(record):
        told.append(record)
        holder.execute("ROLLBACK")

    monkeypatch.setattr(locks, "QUIET_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("tracefold"), "filters", [release])
    for statement in statements:
        holder.execute(statement).fetchall()
    step(2)
    assert (len(told), StoredHistory("h.db").contents()[0].models) == (1, 2)


def test_a_wait_does_not_last_for_ever(holder, monkeypatch):
    monkeypatch.setattr(history, "_WAIT_SECONDS", 1)
    holder.execute("BEGIN IMMEDIATE")
    with pytest.raises(tracefold.TracefoldError, match="was locked for"):
        step(2, "out.onnx")
    assert os.listdir() == ["h.db"]


def test_a_commit_that_was_cut_short_is_rolled_back(holder):
    holder.execute("PRAGMA synchronous=OFF")  # The journal is then valid from the start.
    holder.execute("BEGIN IMMEDIATE")
    holder.execute("INSERT INTO programs VALUES ('p', 's', ?, '', '')", ["x" * 100_000])
    shutil.copy("h.db-journal", "cut.db-journal")
    size = os.path.getsize("h.db")
    holder.execute("COMMIT")
    Path("cut.db").write_bytes(Path("h.db").read_bytes()[:size])
    assert not StoredHistory("cut.db").knows("p")
    assert len(StoredHistory("cut.db").contents()) == 1


def test_a_foreign_database_with_a_log_is_left_as_it_is():
    with closing(sqlite3.connect("live.db", isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("CREATE TABLE notes (text)")
        os.mkdir("odd ?#% name")
        for name in ("live.db", "live.db-wal"):
            shutil.copy(name, "odd ?#% name")
    before = {path: path.read_bytes() for path in Path("odd ?#% name").iterdir()}
    with pytest.raises(tracefold.TracefoldError, match="is not a tracefold history"):
        StoredHistory("odd ?#% name/live.db")
    assert {path: path.read_bytes() for path in Path("odd ?#% name").iterdir()} == before
