"""A row's random operands, and the check that every contender's result must pass."""

from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilemma.bench.suite import DTYPE_NAMES, Row

Array = NDArray[Any]

# Rounding error allowed, in units of the accumulator's epsilon times |row of a| · |column of b|.
_SUM_TOLERANCE = 8


def _epsilon(dtype: np.dtype[Any]) -> float:
    finfo: Any = ml_dtypes.finfo  # Only some versions annotate it.
    return float(finfo(dtype).eps)


def _random(generator: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], transposed: bool) -> Array:
    if transposed:
        return _random(generator, (*shape[:-2], shape[-1], shape[-2]), dtype, False).mT
    if dtype.kind == "i":
        # The whole range, so that a peer which saturates is found out.
        limits = np.iinfo(dtype)
        return np.asarray(generator.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values: Array = generator.random(shape) if dtype == np.float64 else generator.random(shape, np.float32)
    values -= 0.5
    return values.astype(dtype, copy=False)


class Problem:
    """Seeded operands for a row, shared by all its contenders."""

    def __init__(self, row: Row) -> None:
        self.row = row
        m, n, k = row.shape
        stack = () if row.batch is None else (row.batch,)
        dtype = np.dtype(DTYPE_NAMES[row.dtype])
        generator = np.random.default_rng(0)
        self.a = _random(generator, (*stack, m, k), dtype, row.transposed_a)
        self.b = _random(generator, (*stack, k, n), dtype, row.transposed_b)
        self.result_shape = (*stack, m, n)
        self.is_integer = dtype.kind == "i"
        self.result_dtype = dtype if dtype.itemsize >= 4 else np.dtype(np.int32 if self.is_integer else np.float32)

    def new_out(self) -> Array:
        return np.zeros(self.result_shape, self.result_dtype)

    @cached_property
    def _expected(self) -> Array:
        if self.is_integer and self.a.itemsize >= 4:
            # This wraps as we do, and is quicker than NumPy's integer matmul.
            return np.asarray(np.einsum("...ik,...kj->...ij", self.a, self.b))
        # float64 holds sums of narrow integers exactly.
        return self.a.astype(np.float64, copy=False) @ self.b.astype(np.float64, copy=False)

    @cached_property
    def _tolerance(self) -> Array:
        rows = np.linalg.norm(self.a.astype(self.result_dtype, copy=False), axis=-1, keepdims=True)
        columns = np.linalg.norm(self.b.astype(self.result_dtype, copy=False), axis=-2, keepdims=True)
        return np.asarray(_SUM_TOLERANCE * _epsilon(self.result_dtype) * rows * columns)

    def fault(self, result: Array) -> str | None:
        """What is wrong with a result, or None when it is right."""
        if result.shape != self.result_shape:
            return f"shape {result.shape} instead of {self.result_shape}"
        if self.is_integer:
            right = result == self._expected
        else:
            tolerance = self._tolerance
            if result.dtype == self.a.dtype != self.result_dtype:
                # PyTorch answers in the operands' narrow type, and may round partial sums to it too.
                size = np.abs(self._expected)
                tolerance = tolerance + _epsilon(result.dtype) * (size + 4 * size.mean())
            right = np.abs(result.astype(np.float64, copy=False) - self._expected) <= tolerance
        wrong = right.size - np.count_nonzero(right)
        return f"{wrong} of {right.size} elements differ from the reference" if wrong else None
