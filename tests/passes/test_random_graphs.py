import numpy as np
import pytest

from random_graphs import random_graph
from support import folded, session


def check(seed, **options):
    with np.errstate(all="ignore"):
        model, feeds = random_graph(seed)
    try:
        original = session(model)
        for feed in feeds:
            original.run(None, feed)
    except Exception:  # Each node ran alone, but onnxruntime's inference rejects the whole.
        return False
    folded(model, feeds, **options)
    return True


@pytest.mark.parametrize("start", range(0, 120, 20))
def test_random_graphs_keep_their_results(start):
    assert sum(check(seed) for seed in range(start, start + 20)) >= 15


def test_random_graphs_keep_their_results_under_pool():
    assert sum(check(seed, fold_policy="pool") for seed in range(200, 220)) >= 15


@pytest.mark.parametrize("seed", [2062, 3220])
def test_graphs_with_reshapes_that_only_load_while_their_targets_are_computed(seed):
    assert check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(300, 1500, 100))
def test_many_more_random_graphs(start):
    assert sum(check(seed) for seed in range(start, start + 100)) >= 85
