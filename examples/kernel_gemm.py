"""A packed, threaded matrix product in a few lines."""

import numpy as np

import tilemma as tm

DEPTH, COLUMNS = 1024, 128  # a block of B that stays in the second-level cache


@tm.kernel
def gemm_kernel(a, b, c, tiled_mma):
    rows, columns, depth = tiled_mma.shape
    for j in tm.parallel(tm.ceil_div(c.shape[1], columns)):
        packed = tm.scratch(tiled_mma.layout_b, b.dtype)
        for p in range(tm.ceil_div(a.shape[1], depth)):
            packed[...] = tm.local_tile(b, (depth, columns), (p, j))
            for i in range(tm.ceil_div(c.shape[0], rows)):
                result = tm.local_tile(c, (rows, columns), (i, j))
                sums = tm.make_accumulator(tiled_mma)
                tm.mma(tiled_mma, sums, tm.local_tile(a, (rows, depth), (i, p)), packed, sums)
                result += sums


def gemm(a, b):
    atom = tm.best_atom(a.dtype, b.dtype)
    _, n, k = atom.shape
    c = np.zeros((a.shape[0], b.shape[1]), atom.dtypes[2])
    gemm_kernel(a, b, c, tm.make_tiled_mma(atom, (2, max(COLUMNS // n, 1), DEPTH // k)))
    return c


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, 700), np.float32), rng.standard_normal((700, 200), np.float32)
    print("largest error:", np.abs(gemm(a, b) - a @ b).max())
