"""Sums between one native call and the next, and KUPL's hidden accumulator: one for each thread."""

import threading

import numpy as np

from tilemma.codegen.copy import CACHE_LINE


class Accumulator:
    """Row-major sums in `memory`. `holds` is the signature of the tiled store that can write them, or "" if empty."""

    __slots__ = ("holds", "memory", "nbytes")

    def __init__(self) -> None:
        self.holds = ""
        self.reallocate(0)

    def reallocate(self, nbytes: int) -> None:
        spare = np.empty(nbytes + CACHE_LINE, np.uint8)
        self.memory = spare[-spare.ctypes.data % CACHE_LINE :]
        self.nbytes = nbytes
        self.holds = ""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.accumulator = Accumulator()


this_thread = _PerThread()
