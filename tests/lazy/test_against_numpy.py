import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from support import floats
from tracefold import lazy
from tracefold.lazy import Tensor
from tracefold.lazy.elementwise import UFUNCS

DTYPES = st.sampled_from(["float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
quick = settings(max_examples=25)


@st.composite
def some_array(draw, shape=SHAPES, dtype=DTYPES):
    dtype = np.dtype(draw(dtype))
    elements = {
        "f": st.integers(-16, 16).map(lambda n: n / 4) | st.sampled_from([np.nan, np.inf]),
        "i": st.integers(-9, 9),
        "u": st.integers(0, 255),
        "b": st.booleans(),
    }
    return draw(arrays.arrays(dtype, shape, elements=elements[dtype.kind]))


def assert_like_numpy(function, *operands):
    """Where numpy makes floats of integers, the result is float32."""
    with np.errstate(all="ignore"):
        try:
            expected = np.asarray(function(*operands))
        except (TypeError, ValueError):
            assume(False)
        result = function(*(Tensor(operand).as_input() for operand in operands))
    assert isinstance(result, Tensor)
    assert result.shape == expected.shape or None in result.shape
    got = result.numpy()
    assert got.shape == expected.shape
    if expected.dtype.kind == "f" and operands[0].dtype.kind != "f":
        assert got.dtype == np.float32
        with np.errstate(all="ignore"):
            got, expected = got.astype(min(got.dtype, expected.dtype)), expected.astype(min(got.dtype, expected.dtype))
    elif expected.dtype != np.uint64 and operands[0].dtype != bool:
        assert got.dtype == expected.dtype
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(got.astype(float), expected.astype(float), tolerance, tolerance)


@pytest.mark.parametrize(
    "ufunc", [ufunc for ufunc in UFUNCS if ufunc is not np.matmul], ids=lambda ufunc: ufunc.__name__
)
@quick
@given(data=st.data())
def test_ufuncs(ufunc, data):
    dtype = st.just(data.draw(DTYPES))
    shapes = data.draw(arrays.mutually_broadcastable_shapes(num_shapes=ufunc.nin, min_side=0, max_side=3, max_dims=3))
    operands = [data.draw(some_array(shape, dtype)) for shape in shapes.input_shapes]
    if ufunc in (np.floor_divide, np.remainder):
        assume(np.isfinite(operands[1]).all())
    if ufunc is np.power and operands[1].dtype.kind != "f":
        operands[1] = np.minimum(operands[1], operands[1].dtype.type(5))
    assert_like_numpy(ufunc, *operands)


@quick
@given(data=st.data())
def test_matmul(data):
    dtype = st.just(data.draw(DTYPES))
    shapes = data.draw(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_side=3, max_dims=2))
    assert_like_numpy(np.matmul, *(data.draw(some_array(shape, dtype)) for shape in shapes.input_shapes))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin"])
@quick
@given(array=some_array(), keepdims=st.booleans(), data=st.data())
def test_reductions(name, array, keepdims, data):
    axes = st.none() | st.integers(-array.ndim, array.ndim - 1) if array.ndim else st.none()
    axis = data.draw(axes if name.startswith("arg") else axes | arrays.valid_tuple_axes(array.ndim))
    if name == "prod" and array.dtype.kind != "f":
        array = array % 2 + array % 3
    assert_like_numpy(lambda x: getattr(x, name)(axis, keepdims=keepdims), array)


@settings(max_examples=150)
@given(array=some_array(), data=st.data())
def test_basic_indexing(array, data):
    key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True))
    assert_like_numpy(lambda x: x[key], array)


@settings(max_examples=200)
@given(data=st.data())
def test_advanced_indexing(data):
    array = floats(3, 4, 3, 2)
    key = []
    for size in array.shape[: data.draw(st.integers(1, 4))]:
        places = st.integers(-size, size - 1)
        indices = arrays.arrays(int, st.sampled_from([(2,), (1,), (2, 1), (0,)]), elements=places)
        key.append(data.draw(places | st.slices(size) | indices | arrays.arrays(bool, size)))
    key.insert(data.draw(st.integers(0, len(key))), data.draw(st.sampled_from([None, ...])))
    assume(not any(np.size(item) == 0 for item in key) or not any(item is ... for item in key))
    try:
        array[tuple(key)]
    except IndexError:
        with pytest.raises(IndexError):
            Tensor(array)[tuple(key)].numpy()
    else:
        assert_like_numpy(lambda x: x[tuple(key)], array)


@quick
@given(array=some_array(), dtype=DTYPES)
def test_astype(array, dtype):
    array = np.abs(np.nan_to_num(array, posinf=3)).astype(array.dtype)
    np.testing.assert_array_equal(Tensor(array).astype(dtype).numpy(), array.astype(dtype), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T,
        lambda x: x.reshape(-1, 1),
        lambda x: x.reshape((1, x.size)).squeeze(),
        lambda x: x[None].transpose(-1, *range(x.ndim)),
        lambda x: np.swapaxes(x[None], 0, -1),
        lambda x: np.concatenate([x[None], x[None]], axis=-1),
        lambda x: np.stack([x, x], -1),
        lambda x: np.broadcast_to(x, (2, *x.shape)),
        lambda x: np.where(x > 0, x, x * x),
        lambda x: np.clip(x, 1, 2),
        lambda x: np.cumsum(x),
        lambda x: x[x > 1],
        lambda x: x[x > 1].sum(),
        lambda x: x.ravel()[x.argmax()],
    ],
)
@quick
@given(array=some_array())
def test_functions(function, array):
    assert_like_numpy(function, array)


def test_large_integers_stay_exact():
    array = np.array([2**60 + 1, 2**33, 2**31 + 5, -(2**60), 3, 2**60, 7, 8, 9])
    for function in (np.sum, np.max, np.min, np.argmax, lambda x: x // 7, lambda x: np.maximum(x, 4), np.sign):
        np.testing.assert_array_equal(function(Tensor(array)).numpy(), function(array))


def test_long_slices():
    array = floats(5000)
    for key in (slice(1, None), slice(None, None, -1), slice(-2, 3, -2)):
        np.testing.assert_array_equal(Tensor(array)[key].numpy(), array[key])


def test_mistakes_raise_what_numpy_raises():
    x = Tensor(floats(2, 3))
    for key in (2, (0, 0, 0), 0.5, [0, -3], np.ones(3, bool), (..., ...)):
        with pytest.raises(IndexError):
            x[key]
    for function in (lambda: x.reshape(4), lambda: x.sum(2), lambda: x[:0].max()):
        with pytest.raises(ValueError):
            function()
    with pytest.raises(TypeError):
        len(x[0, 0])


def test_other_functions_compute_the_tensor_and_never_change_it():
    array = floats(2, 3)
    x = Tensor(array) * 1
    np.testing.assert_array_equal(np.sort(x), np.sort(array))
    np.testing.assert_array_equal(np.hypot(x, 1), np.hypot(array, 1))
    assert np.allclose(x, array) and len(x) == len(list(x)) == 2
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 0)
    with pytest.raises(TypeError):
        np.add(array, 1, out=x)


def test_a_loop_over_batches_builds_two_models(monkeypatch):
    lazy.cache.clear()
    built, model = [], lazy.trace.Trace.model
    monkeypatch.setattr(lazy.trace.Trace, "model", lambda trace: built.append(trace) or model(trace))
    array = floats(64, 3)
    x = Tensor(array)
    for start in range(0, 64, 8):
        got = np.exp(x[start : start + 8] * (start + 1) / 64).mean()
        np.testing.assert_allclose(got.item(), np.exp(array[start : start + 8] * (start + 1) / 64).mean(), 1e-5)
    assert (len(built), lazy.cache.compiles, lazy.cache.hits) == (2, 2, 6)


def test_a_constant_that_starts_to_change_is_noticed():
    lazy.cache.clear()
    x = Tensor([1.0]).as_input()
    results = [float(1 / (x * scale)) for scale in (0.0, 0.0, 0.0, -0.0, 2.0)]
    assert results == [np.inf, np.inf, np.inf, -np.inf, 0.5]
