"""When two results count as equal."""

import numpy as np
import pytest

from support import floats
from tracefold.runtime.tolerance import Tolerance, compare


@pytest.mark.parametrize(
    ("want", "got", "agree"),
    [
        (np.float32([100, 1]), np.float32([100.005, 1]), True),
        (np.float32([100, 1]), np.float32([100.1, 1]), False),
        (np.float16([1]), np.float16([1.005]), True),
        (np.float64([1]), np.float64([1 + 1e-8]), False),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, -0.0]), True),
        (np.float32([np.inf, 1]), np.float32([np.inf, 2]), False),
        (np.float32([1, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.int64([10**9]), np.int64([10**9 + 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        (np.float32([1]), np.float64([1]), False),
        ([np.float32([1])], [], False),
        ([{"a": 0.5}], [{"a": 0.6}], False),
    ],
)
def test_what_counts_as_equal(want, got, agree):
    assert (compare(want, got, Tolerance()).problem is None) == agree


@pytest.mark.parametrize("outlier", [-1e9, 500.0, -np.inf])
def test_one_large_element_does_not_hide_the_errors_of_the_others(outlier):
    want = floats(8, 50)
    got = want + np.float32(0.01)
    want[0, 0] = got[0, 0] = outlier
    assert compare(want, got, Tolerance()).problem


def test_logits_that_are_mostly_masked_are_still_compared():
    want = floats(8, 50)
    got = -want
    want[:, 5:] = got[:, 5:] = -1e9
    assert compare(want, got, Tolerance()).problem


def test_large_channels_do_not_hide_a_small_one():
    want = floats(50, 4) * np.float32([100, 100, 100, 1])
    got = want + np.float32([0, 0, 0, 0.005])
    assert compare(want, got, Tolerance()).problem


def test_rounding_passes_in_small_probabilities():
    want = np.abs(floats(8, 50)) * np.float32(1e-6)
    assert compare(want, want + np.float32(1.5e-7), Tolerance()).problem is None
    assert compare(want, want + np.float32(1e-5), Tolerance()).problem


@pytest.mark.parametrize(
    ("tolerance", "error", "agree"),
    [
        (Tolerance(rtol=1e-4), 0.009, True),
        (Tolerance(rtol=1e-4), 0.011, False),
        (Tolerance(rtol=1e-4, atol=0.01), 0.019, True),
        (Tolerance(rtol=0, atol=0.01), 0.011, False),
    ],
)
def test_a_tolerance_that_is_set_goes_by_the_largest_value(tolerance, error, agree):
    assert (compare(np.float32([100, 0]), np.float32([100, error]), tolerance).problem is None) == agree


def test_the_error_is_the_largest_between_finite_values():
    assert compare(np.float32([np.inf, 1, 2]), np.float32([np.inf, 1.25, 2.5]), Tolerance(atol=1)) == (None, 0.5)


def test_a_mostly_quiet_signal_is_judged_by_its_loud_parts():
    speech = np.random.default_rng(0).standard_normal((2, 1, 8000), np.float32) * np.float32(1e-3)
    speech[..., :1000] *= 300
    assert compare(speech, speech + np.float32(1e-5), Tolerance()).problem is None
    assert compare(speech, speech + np.float32(1e-3), Tolerance()).problem is not None


def test_a_loud_channel_does_not_excuse_the_others():
    want = np.random.default_rng(0).standard_normal((2000, 6), np.float32)
    want[:, 0] *= 200
    assert compare(want, want + np.float32(1e-3), Tolerance()).problem is not None
