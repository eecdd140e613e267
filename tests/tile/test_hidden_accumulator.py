"""The accumulator between `mma` and `store`, and what the two refuse."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilemma import atoms
from tilemma.tile import make_layout, make_tensor, make_tiled_mma, make_tiled_store, mma, store
from tilemma.tile.accumulator import this_thread

pytestmark = pytest.mark.filterwarnings("error")

MMA = make_tiled_mma(atoms.MMA_32x16x1_F64F64F64, (1, 1, 4))
STORE = make_tiled_store(atoms.STORE_32x16_F64, (1, 1))


def full(shape, value, dtype=np.float64):
    return make_tensor(np.full(shape, value, dtype))


def operands():
    """C + A·B is 25 everywhere."""
    return {"d": full((32, 16), -1), "a": full((32, 4), 2), "b": full((4, 16), 3), "c": full((32, 16), 1)}


def stored():
    d = full((32, 16), -1)
    store(STORE, d)
    return np.asarray(d)


@pytest.fixture(autouse=True)
def _empty_afterwards():
    yield
    this_thread.accumulator.holds = ""


def test_mma_writes_no_memory_and_consumes_its_operands():
    d, a, b, c = operands().values()
    mma(MMA, d, a, b, c)
    assert_array_equal(d, -1)
    assert_array_equal(c, 1)
    a[...], c[...] = 0, 0
    assert_array_equal(stored(), 25)


def test_d_may_be_any_tensor():
    mma(MMA, *(operands() | {"d": make_tensor(b"xyz")}).values())
    assert_array_equal(stored(), 25)


def test_storing_to_c_chains_products():
    _, a, b, c = operands().values()
    for _ in range(3):
        mma(MMA, c, a, b, c)
        store(STORE, c)
    assert_array_equal(c, 73)


def test_the_result_may_overwrite_an_operand():
    a = full((32, 16), 2)
    mma(make_tiled_mma(MMA.atom, (1, 1, 16)), a, a, a[:16], a)
    store(STORE, a)
    assert_array_equal(a, 66)


def test_a_second_mma_warns_and_replaces_the_first():
    mma(MMA, *operands().values())
    with pytest.warns(RuntimeWarning, match="never stored") as caught:
        mma(MMA, *(operands() | {"c": full((32, 16), 100)}).values())
    assert caught[0].filename == __file__
    assert_array_equal(stored(), 124)


def test_a_store_empties_the_accumulator():
    mma(MMA, *operands().values())
    d = make_tensor(stored())
    d[...] = 5
    with pytest.raises(ValueError, match="nothing to store"):
        store(STORE, d)
    assert_array_equal(d, 5)


def test_each_thread_has_its_own():
    tiled = make_tiled_mma(atoms.MMA_32x16x512_F64F64F64, (1, 1, 1))

    def multiply(value):
        a, b, c = full((32, 512), value), full((512, 16), 1), full((32, 16), 0)
        for _ in range(100):
            mma(tiled, c, a, b, c)
            store(STORE, c)
        return np.unique(c).tolist()

    mma(MMA, *operands().values())
    with ThreadPoolExecutor(8) as pool:
        with pytest.raises(ValueError, match="nothing to store"):
            pool.submit(stored).result()
        assert list(pool.map(multiply, range(8))) == [[51200 * value] for value in range(8)]
    assert_array_equal(stored(), 25)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": full((32, 5), 2)}, ValueError, r"a has shape \(32, 5\).* needs \(32, 4\)"),
        ({"b": full((16, 4), 2)}, ValueError, r"b has shape \(16, 4\).* needs \(4, 16\)"),
        ({"c": full(512, 2)}, ValueError, r"c has shape \(512,\).* needs \(32, 16\)"),
        ({"a": full((32, 4), 2, np.float32)}, TypeError, "a has dtype float32.* needs float64"),
        ({"c": full((32, 16), 2, np.int64)}, TypeError, "c has dtype int64.* needs float64"),
        ({"b": np.ones((4, 16))}, TypeError, "b must be a tensor from make_tensor, got ndarray"),
        ({"d": None}, TypeError, "d must be a tensor"),
    ],
)
def test_a_refused_mma_keeps_the_last_result(change, error, message):
    mma(MMA, *operands().values())
    with pytest.raises(error, match=message):
        mma(MMA, *(operands() | change).values())
    assert_array_equal(stored(), 25)


@pytest.mark.parametrize("tiled", [STORE, MMA.atom, None])
def test_mma_needs_a_tiled_mma(tiled):
    with pytest.raises(TypeError, match="make_tiled_mma"):
        mma(tiled, *operands().values())


@pytest.mark.parametrize(
    ("tiled", "d", "error", "message"),
    [
        (MMA, full((32, 16), 7), TypeError, "make_tiled_store"),
        (make_tiled_store(atoms.STORE_16x64_F32, (1, 1)), full((16, 64), 7, "f4"), ValueError, "needs STORE_32x16_F64"),
        (make_tiled_store(STORE.atom, (2, 1)), full((64, 16), 7), ValueError, r"needs .* atom_shape \(1, 1\)"),
        (STORE, full((16, 32), 7), ValueError, r"d has shape \(16, 32\)"),
        (STORE, full((32, 16), 7, np.float32), TypeError, "d has dtype float32"),
        (STORE, np.full((32, 16), 7.0), TypeError, "d must be a tensor"),
        (STORE, make_tensor(np.frombuffer(np.full(512, 7.0).tobytes()).reshape(32, 16)), ValueError, "read-only"),
        (STORE, make_tensor(np.full(512, 7.0), make_layout((32, 16), (15, 1))), ValueError, "overlaps itself"),
    ],
)
def test_a_refused_store_writes_nothing_and_keeps_the_result(tiled, d, error, message):
    mma(MMA, *operands().values())
    stored()  # The same call on a good tensor must not let a bad one through.
    mma(MMA, *operands().values())
    with pytest.raises(error, match=message):
        store(tiled, d)
    assert_array_equal(d, 7)
    assert_array_equal(stored(), 25)
