"""Only a few files are open at once, whichever threads open and read them."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tracefold.weights import spans


@pytest.fixture
def paths(monkeypatch):
    monkeypatch.setattr(spans, "_most_open", lambda: 2)
    spans.close_sources()
    paths = [Path(f"{i}.bin") for i in range(20)]
    for i, path in enumerate(paths):
        path.write_bytes(bytes([i]))
    return paths


def open_files(paths):
    return sum(os.path.realpath(link) in map(os.path.realpath, paths) for link in Path("/dev/fd").iterdir())


def test_threads_do_not_close_a_file_that_another_is_opening(paths):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            values = list(pool.map(lambda path: spans.Source(path).read(0, 1)[0], paths * 100))
    finally:
        sys.setswitchinterval(interval)
    assert values == list(range(20)) * 100


@pytest.mark.skipif(sys.platform != "linux", reason="lists the open files")
def test_a_file_in_use_stays_open_and_is_closed_later(paths):
    busy = spans.Source(paths[0])
    with busy.opened() as file, ThreadPoolExecutor(1) as pool:
        others = list(pool.map(spans.Source, paths[1:]))
        assert (file.closed, open_files(paths)) == (False, 2)
    assert [source.read(0, 1)[0] for source in others] == list(range(1, 20))
    assert (file.closed, open_files(paths)) == (True, 2)
