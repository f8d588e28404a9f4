"""Which examples share a batch, and which are held out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracefold.training.data.batching import Lengths, held_out, plan_batches


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 5), st.booleans())
def test_each_example_is_in_one_batch(lengths, size, may_pad):
    lengths = np.array(lengths)
    batches = plan_batches(len(lengths), size, Lengths(lengths, may_pad), np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) == len(plan_batches(len(lengths), size, Lengths(lengths, may_pad), None))
    assert all(len(rows) <= size and (may_pad or np.ptp(lengths[rows]) == 0) for rows in batches)


def test_batches_need_little_padding_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(5, 100, 1000)
    one, other = (plan_batches(1000, 16, Lengths(lengths, True), np.random.default_rng(seed)) for seed in (1, 2))
    assert sum(len(rows) * lengths[rows].max() for rows in one) < 1.15 * lengths.sum()
    assert not set(map(frozenset, one)) & set(map(frozenset, other))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=200), st.floats(0.05, 0.95))
def test_each_class_gives_its_share_and_keeps_an_example(classes, share):
    classes = np.array(classes)
    is_held_out = held_out(classes, share, 0)
    for each in set(classes):
        taken = is_held_out[classes == each]
        assert abs(taken.sum() - share * len(taken)) <= 1 + 1e-9
        assert not taken.all()


def test_the_split_follows_the_seed():
    first, again, other = (held_out(np.arange(100) % 2, 0.2, seed).tolist() for seed in (0, 0, 1))
    assert first == again != other
