"""Sums and multiples of tensors."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilemma as tm
from tilemma import kupl

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int32]
VIEWS = [lambda x: x, lambda x: x[::-1, ::-1], lambda x: x.T]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(DTYPES), st.integers(0, 40), st.integers(1, 40), st.sampled_from(VIEWS), st.sampled_from(VIEWS))
def test_arithmetic_rounds_and_wraps_as_numpy_does(dtype, rows, columns, view_of_a, view_of_c):
    memory = np.random.default_rng(rows).uniform(-100, 100, (3, 41, 41)).astype(dtype)
    expected = memory.copy()
    a, b, c = view_of_a(memory[0]), memory[1], view_of_c(memory[2])
    view_of_c(expected[2])[:rows, :columns] = (a + dtype(3) * b)[:rows, :columns]
    a, b, c = (tm.make_tensor(matrix[:rows, :columns]) for matrix in (a, b, c))
    c[...] = a + 3 * b
    assert memory.tobytes() == expected.tobytes()


def test_an_expression_is_lazy_and_may_overlap_its_target(isa):
    values = np.arange(81.0).reshape(9, 9)
    t, turned = tm.make_tensor(values), tm.make_tensor(values.T)
    total = t - np.float64(2) * turned
    assert isinstance(total, kupl.TensorAdd)
    assert isinstance(np.float64(2) * t, kupl.TensorScalMul)
    values += 1
    expected = values - 2 * values.T
    t[...] = total
    assert_array_equal(values, expected)


@pytest.mark.parametrize(("shape", "stride"), [((4, (2, 3)), (2, (1, 8))), ((2, 3, 4), (1, 2, 6)), (12, 2), ((), ())])
def test_any_rank_and_nesting(shape, stride):
    t = tm.make_tensor(np.arange(1, 25), tm.make_layout(shape, stride))
    before = np.array(t)
    t *= 2
    t -= 1
    assert_array_equal(t, 2 * before - 1)


def test_a_sum_built_in_a_loop_stays_bounded():
    total = t = tm.make_tensor(np.arange(3))
    for _ in range(1500):
        total = total + t
    assert_array_equal(total, [0, 1501, 3002])


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        (2.5, TypeError, "an integer"),
        (300, ValueError, "does not fit"),
        ("2", TypeError, "got str"),
        (np.ones(3, np.int32), TypeError, "dtypes"),
        (np.ones(4, np.int8), ValueError, "shapes"),
    ],
)
def test_unlike_operands_are_refused(other, error, message):
    with pytest.raises(error, match=message):
        tm.make_tensor(np.ones(3, np.int8)) * other
