"""An int8 product that scales each block of K before adding it: Partial Output, in one kernel."""

import numpy as np

import tilemma as tm

GROUP = 128


@tm.kernel
def grouped_kernel(a, b, scales, c, tiled_mma):
    rows, columns, _ = tiled_mma.shape
    for i, j in tm.parallel(tm.ceil_div(c.shape[0], rows), tm.ceil_div(c.shape[1], columns)):
        total = tm.zeros((rows, columns), np.float32)
        for g in range(scales.shape[0]):
            part = tm.make_accumulator(tiled_mma)
            a_tile, b_tile = tm.local_tile(a, (rows, GROUP), (i, g)), tm.local_tile(b, (GROUP, columns), (g, j))
            tm.mma(tiled_mma, part, a_tile, b_tile, part)
            total += part.astype(np.float32) * tm.local_tile(scales, (1, columns), (g, j))
        tm.local_tile(c, (rows, columns), (i, j))[...] = total  # an edge tile drops what lies outside


def grouped(a, b, scales):
    """`a @ (b * scales)`, for int8 (M, K) and (K, N), with one row of scales for every GROUP rows of b."""
    atom = tm.best_atom(a.dtype, b.dtype)
    m, n, k = atom.shape
    c = np.empty((a.shape[0], b.shape[1]), np.float32)
    grouped_kernel(a, b, scales, c, tm.make_tiled_mma(atom, (tm.ceil_div(128, m), tm.ceil_div(128, n), GROUP // k)))
    return c


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (200, 300), np.int8), rng.integers(-128, 128, (300, 150), np.int8)
    scales = rng.random((3, 150), np.float32) / 1000
    print("largest error:", np.abs(grouped(a, b, scales) - a @ (b * scales.repeat(GROUP, axis=0)[:300])).max())
