"""The samples give the programs, and the very bytes, that they gave in the last release.

Users' histories hold these digests, so a change costs each of them a compile. Change a row only on purpose.
"""

import hashlib

import pytest

import tracefold
from support import SAMPLES, entry

PINNED = [
    ("shared_bias", {}, "5d1a45619f4e2f8e", "fe3e8724bd8316fc"),
    ("shared_bias", {"train": True, "optimizer": "adam"}, "11fc9391dac38fdc", "6f96c7f96d066f80"),
    ("shared_bias", {"dim": {"batch": 2}}, "117a5247fd795799", "73277eca8f520f70"),
    ("shared_bias", {"insert_constants": True}, "11fc9391dac38fdc", "66d44d419737ff4f"),
    ("five_classes", {}, "cee1efa2ccf9d888", "6b71cac258616edf"),
    ("five_classes", {"dynamic_batch": True}, "d17423d363ea2905", "c4de14ce6cda715a"),
    ("five_classes", {"keep_output": "features"}, "2781deca7fe2d62b", "430256666caf98bf"),
    ("five_classes", {"train": True, "head": 3}, "2c2738f98fa471a0", "1e85cf336c778692"),
    ("fixed_point", {}, "18bd3dab0aaf8dda", "8231f3cb55ad6bbd"),
    ("update_1", {"promote_input": "lr"}, "bee213155918e662", "18cd795b966da100"),
    ("update_1", {"promote_input": "lr", "fold_feeds": True}, "bee213155918e662", "18cd795b966da100"),
]


@pytest.mark.parametrize(("sample", "options", "program", "file"), PINNED)
def test_the_program_and_its_bytes(sample, options, program, file):
    result = tracefold.optimize(SAMPLES / f"{sample}.onnx", verify=False, **options)
    written = (result.step or result.model).SerializeToString()
    assert (entry(result)["program"], hashlib.sha256(written).hexdigest()[:16]) == (program, file)
