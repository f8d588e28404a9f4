"""Symbolic sizes, checked by putting numbers in."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

import shape_trials
from tracefold.shapes import dims
from tracefold.shapes.equalities import Equalities

A, B = dims.unknown("a"), dims.unknown("b")
OPERATIONS = {
    "add": (lambda x, y: x + y, lambda x, y: x + y),
    "sub": (lambda x, y: x - y, lambda x, y: x - y),
    "mul": (lambda x, y: x * y, lambda x, y: x * y),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    "third": (lambda x, y: dims.floor_divide(x, 3), lambda x, y: x // 3),
}
TREES = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-4, 9),
    lambda trees: st.tuples(st.sampled_from(list(OPERATIONS)), trees, trees),
    max_leaves=6,
)


def evaluate(tree, a, b, side):
    if not isinstance(tree, tuple):
        return {"a": a, "b": b}.get(tree, tree)
    x, y = (evaluate(branch, a, b, side) for branch in tree[1:])
    return None if x is None or y is None else OPERATIONS[tree[0]][side](x, y)


def number(dim, a, b):
    return shape_trials.number(dim, {dims.lone_atom(A): a, dims.lone_atom(B): b})


@settings(max_examples=400)
@given(TREES, TREES, st.integers(0, 12), st.integers(0, 12))
def test_what_is_proved_holds_for_all_sizes(first, second, a, b):
    x, y = evaluate(first, A, B, 0), evaluate(second, A, B, 0)
    real_x, real_y = evaluate(first, a, b, 1), evaluate(second, a, b, 1)
    if x is not None and y is not None:
        assert number(x, a, b) == real_x
        assert dims.low(x) <= real_x <= dims.high(x)
        assert not dims.at_most(x, y) or real_x <= real_y
        assert (quotient := dims.divide(x, y)) is None or number(quotient, a, b) * real_y == real_x


def test_equal_sizes_are_recognized():
    assert (A + 1) * (A - 1) == A * A - 1
    assert dims.divide((A + 2) * (B + 1) * 6, (B + 1) * 2) == 3 * A + 6
    assert dims.floor_divide(4 * A + 3, 2) == 2 * A + 1
    assert dims.broadcast(A, dims.minimum(A, 512)) == A
    assert dims.broadcast(A, B) == dims.broadcast(B, dims.broadcast(A, B)) not in (A, B)


@settings(max_examples=400)
@given(TREES, TREES, TREES)
def test_an_equality_changes_no_size_wherever_it_holds(left, right, other):
    x, y, size = (evaluate(tree, A, B, 0) for tree in (left, right, other))
    if None in (x, y, size):
        return
    equalities = Equalities()
    equalities.equate(x, y)
    for a, b in product(range(6), repeat=2):
        if number(x, a, b) == number(y, a, b):
            assert number(equalities.simplify(size), a, b) == number(size, a, b)


def test_what_follows_from_an_equality():
    other = dims.unknown("c")
    equalities = Equalities()
    equalities.equate(dims.broadcast(A, B), A)
    assert equalities.simplify(dims.broadcast(dims.broadcast(other, B), A)) == dims.broadcast(A, other)
    assert equalities.simplify(B) == B  # It may be 1.
    equalities.equate(A * B, A * other)
    assert equalities.simplify(other) == other  # A may be 0.
    equalities.equate(6 * other, 6 * A + 12)
    assert equalities.simplify(dims.minimum(other, A)) == A
