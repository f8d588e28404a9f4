import os
from pathlib import Path

import numpy as np
import pytest

import tracefold
from support import assert_same, floats
from tracefold.storage.arrays import write_arrays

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
