import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tracefold
from support import assert_same, floats
from tracefold.storage.arrays import read_arrays, write_arrays, written_array_names

ARRAYS = {"file": floats(300, 5), "a/b:0.npy": np.array(True), "../é": np.zeros((0, 2), np.int8), "t": floats(2, 3).T}


def test_any_name_is_a_key_for_numpy_and_for_us():
    write_arrays(Path("a.npz"), ARRAYS)
    for arrays in (np.load("a.npz"), tracefold.load_feeds("a.npz")):
        assert list(arrays) == list(ARRAYS)
        assert_same(list(ARRAYS.values()), [arrays[name] for name in ARRAYS])


def test_load_feeds_takes_compressed_files_and_refuses_broken_ones():
    np.savez_compressed("a.npz", w=floats(9))
    assert_same(floats(9), tracefold.load_feeds("a.npz")["w"])
    os.truncate("a.npz", 50)
    with pytest.raises(tracefold.TracefoldError, match="is not an"):
        tracefold.load_feeds("a.npz")


@pytest.mark.parametrize("read", [read_arrays, tracefold.load_feeds])
def test_stored_and_compressed_members_may_share_a_file(read):
    np.savez("a.npz", stored=floats(9).astype(">f4"))
    with zipfile.ZipFile("a.npz", "a", zipfile.ZIP_DEFLATED) as archive, archive.open("packed.npy", "w") as member:
        np.save(member, floats(5))
    arrays = read("a.npz")
    assert_same([floats(9), floats(5)], [arrays["stored"], arrays["packed"]])


def test_a_damaged_array_is_refused():
    write_arrays(Path("a.npz"), {"w": np.frombuffer(b"before", np.uint8)})
    Path("a.npz").write_bytes(Path("a.npz").read_bytes().replace(b"before", b"after!"))
    with pytest.raises(tracefold.TracefoldError, match="CRC"):
        tracefold.load_feeds("a.npz")


def test_our_files_are_known_even_without_arrays():
    write_arrays(Path("empty.npz"), {})
    write_arrays(Path("ours.npz"), {"w": floats(2)})
    np.savez("theirs.npz", w=floats(2))
    names = [written_array_names(Path(f"{stem}.npz")) for stem in ("empty", "ours", "theirs", "missing")]
    assert names == [set(), {"w"}, None, None]
