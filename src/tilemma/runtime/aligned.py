"""Memory that starts on a cache line."""

import numpy as np

from tilemma.formats.dense import Array

CACHE_LINE = 64


def aligned_zeros(nbytes: int) -> Array:
    spare = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -spare.ctypes.data % CACHE_LINE
    return spare[start : start + nbytes]
