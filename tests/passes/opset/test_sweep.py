"""The onnx package's operator tests at other opsets: each result is valid and right, or is refused by name."""

import random
from collections import Counter

import pytest

from opset_sweep import TARGETS, cases, sweep


def checked(outcomes):
    """Assert that no outcome is wrong, and count those of each direction and status."""
    outcomes = list(outcomes)
    assert [each for each in outcomes if each.status == "wrong"] == []
    return Counter((each.is_down, each.status) for each in outcomes)


def test_a_sample_of_the_operator_tests():
    counts = checked(sweep(random.Random(0).sample(cases(), 15)))
    assert counts[True, "reference"] > 30


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_all_operator_tests(target):
    counts = checked(sweep(cases(), [target]))
    assert counts[True, "refused"] <= 0.15 * counts[True, "reference"]
    assert counts[False, "refused"] == 0
