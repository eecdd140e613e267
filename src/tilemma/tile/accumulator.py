"""Sums between one native call and the next: explicit accumulators, and KUPL's hidden one for each thread."""

import math
import threading
from typing import Any

from tilemma.runtime.aligned import aligned_zeros
from tilemma.tile.tensor import Tensor
from tilemma.tile.tiled import TiledMma


class Accumulator(Tensor):
    """A row-major tensor of sums, which `mma` writes when it is given as D. See `make_accumulator`."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Accumulator, (self.get_ptr(), self.layout)


def make_accumulator(tiled_mma: TiledMma) -> Accumulator:
    """Return M×N zeros for `mma(tiled_mma, acc, a, b, acc)` to add to and `store(tiled_store, d, acc)` to write."""
    if not isinstance(tiled_mma, TiledMma):
        raise TypeError(f"tiled_mma must come from make_tiled_mma(atom, atom_shape), got {tiled_mma!r}")
    shape, (dtype,) = tiled_mma.shape[:2], tiled_mma.store.dtypes
    return Accumulator(aligned_zeros(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape))


class HiddenAccumulator:
    """Row-major sums in `memory`. `holds` is the signature of the tiled store that can write them, or "" if empty."""

    __slots__ = ("holds", "memory", "nbytes")

    def __init__(self) -> None:
        self.holds = ""
        self.reallocate(0)

    def reallocate(self, nbytes: int) -> None:
        self.memory = aligned_zeros(nbytes)
        self.nbytes = nbytes
        self.holds = ""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.accumulator = HiddenAccumulator()


this_thread = _PerThread()
