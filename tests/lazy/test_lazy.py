import operator

import numpy as np
import onnx
import pytest

from support import floats, golden, run
from tracefold import TracefoldError, lazy
from tracefold.lazy import Tensor, op


@pytest.fixture(autouse=True)
def _fresh_cache():
    lazy.cache.clear()


@pytest.mark.parametrize("trace_first", [True, False])
@pytest.mark.parametrize(
    ("name", "operands", "values"),
    [
        ("promote_both.trace", [(1.0, 2.0), (3.0, 4.0), ([[1.0, 2.0, 3.0]], 5.0)], [2, 12, [[5, 10, 15]]]),
        ("promote_one.trace", [(1.0, 2.0), (1.0, 3.0)], [2, 3]),
    ],
)
def test_traces(name, operands, values, trace_first):
    text = ""
    for (a, b), value in zip(operands, values, strict=True):
        result = Tensor(a) * Tensor(b)
        text += result.trace() if trace_first else ""
        assert result.numpy().tolist() == value
        text += "" if trace_first else result.trace()
    assert text == golden(name)


def test_promotion_by_hand():
    result = Tensor(10.0).as_input() * Tensor(5.0)
    assert (result.trace(), result.numpy()) == (golden("promote_manual.trace"), 50)


def test_nothing_runs_until_asked_and_results_become_inputs(sessions_created):
    square = Tensor([1.0, 2.0]) ** 2
    assert (square.shape, square.dtype, sessions_created) == ((2,), np.float32, [])
    square.numpy()[0] = 99
    assert (square + 1).trace().startswith("lazyTrace_3(%0: float)")
    assert (square + 1).numpy().tolist() == [2, 5]


def descend(steps):
    x, y = Tensor(floats(16, 4)), Tensor(floats(16, 1, seed=1))
    w = Tensor(np.zeros((4, 1), np.float32)).as_input()
    for step in range(steps):
        w = w - 0.02 * 0.999**step * (op("Transpose", x) @ (x @ w - y))
        w.numpy()
    return w.numpy()


def test_a_thousand_update_steps_take_two_sessions(sessions_created):
    promoted = descend(1000)
    assert len(sessions_created) == lazy.cache.compiles == 2
    lazy.cache.clear()
    with lazy.no_promotion():
        baked = descend(1000)
    assert len(sessions_created) - 2 == lazy.cache.compiles == 1000
    np.testing.assert_allclose(promoted, baked, 1e-5)
    np.testing.assert_allclose(promoted, np.linalg.lstsq(floats(16, 4), floats(16, 1, seed=1))[0], 1e-3)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
)
@pytest.mark.parametrize(
    ("a", "b"), [([-7.0, 2, 3], 2), ([-7, 2, 3], 2), ([-7, 2, 3], 2.5), ([-7, 2, 3], np.float32([2, 2, -4]))]
)
def test_operators_follow_numpy(name, a, b):
    apply = getattr(operator, name)
    np.testing.assert_allclose(apply(Tensor(a), b).numpy(), apply(np.array(a), b), 1e-6)
    np.testing.assert_allclose(apply(b, Tensor(a)).numpy(), apply(b, np.array(a)), 1e-6)


def test_any_op():
    x = Tensor([[3.0, 1, 2]])
    values, indices = op("TopK", x, [2], outputs=2)
    assert [array.tolist() for array in lazy.compute(values, indices)] == [[[3, 2]], [[0, 2]]]
    assert op("Clip", x, None, 2).numpy().tolist() == [[2, 1, 2]]
    assert op("Cast", op("LeakyRelu", -x, alpha=2), to=np.int32).numpy().tolist() == [[-6, -2, -4]]
    assert [op("Reshape", x, shape).numpy().shape for shape in ([3], [3, 1], [1, 3])] == [(3,), (3, 1), (1, 3)]


def test_a_random_tensor_is_drawn_once():
    noise = op("RandomNormal", shape=[5])
    np.testing.assert_array_equal((noise * 2).numpy(), noise.numpy() * 2)


def test_mistakes_are_reported_where_they_are_made():
    with pytest.raises(TracefoldError, match=r"Add cannot take float32\[2\], float32\[3\]"):
        Tensor([1.0, 2]) + Tensor([1.0, 2, 3])
    with pytest.raises(TracefoldError, match="Did you mean 'Softmax'"):
        op("softmax", Tensor([1.0]))


def test_a_long_chain_needs_no_recursion():
    total = one = Tensor(1.0)
    for _ in range(2000):
        total = total + one
    assert float(total) == 2001


def test_export():
    earlier = Tensor([1.0, 2]) * 2
    earlier.numpy()
    model = (Tensor([0.0, 0]).as_input("x") + earlier).to_onnx()
    onnx.checker.check_model(model, full_check=True)
    assert run(model, {"x": np.float32([10, 20])})[0].tolist() == [12, 24]


def test_a_big_endian_array_keeps_its_values():
    assert (Tensor(np.array([1, 2], ">f4")) + 1).numpy().tolist() == [2, 3]
