"""Our side of a race."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

import tilemma as tm
from tilemma import kupl
from tilemma.bench.contender import Contender
from tilemma.bench.problem import Problem


@cache
def _blas() -> Any:
    """Finding the loaded libraries takes longer than a point of the sweep."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Give tilemma and NumPy's BLAS the same number of threads. The other peers set their own."""
    previous = tm.get_num_threads()
    with _blas().limit(limits=threads):
        tm.set_num_threads(threads)
        try:
            yield
        finally:
            tm.set_num_threads(previous)


def matmul_contender(problem: Problem) -> Contender:
    a, b, matmul = problem.a, tm.pack(problem.b) if problem.row.packed else problem.b, tm.matmul
    if problem.row.with_out:
        out = problem.new_out()
        return Contender("tilemma", lambda: matmul(a, b, out=out), explain=lambda: tm.explain(a, b, out))
    return Contender("tilemma", lambda: matmul(a, b), explain=lambda: tm.explain(a, b))


def scaled_contender(problem: Problem) -> Contender:
    assert problem.parts and problem.row.scaling
    format, group = problem.row.scaling
    weights = tm.QuantizedMatrix.from_parts(*problem.parts, format=format, group=group)
    a, b, matmul = problem.a, tm.pack(weights), tm.matmul
    return Contender(
        "tilemma", lambda: matmul(a, b, quantize_a="int8"), explain=lambda: tm.explain(a, b, quantize_a="int8")
    )


def tile_contender(problem: Problem) -> Contender:
    """KUPL's 32×16×512 float64 atom, as an `mma` and a `store`."""
    out = problem.new_out()
    # The result goes to D rather than back to C, so that every call computes the same product.
    a, b, c, d = (kupl.make_tensor(array) for array in (problem.a, problem.b, problem.new_out(), out))
    tiled_mma = kupl.make_tiled_mma(kupl.KP36_32x16x512_F64F64F64, (1, 1, 1))
    tiled_store = kupl.make_tiled_store(kupl.KP36_32x16_F64_STORE, (1, 1))
    mma, store = kupl.mma, kupl.store

    def call() -> None:
        mma(tiled_mma, d, a, b, c)
        store(tiled_store, d)

    return Contender("tilemma", call, lambda _: out, lambda: tm.explain(problem.a, problem.b))
