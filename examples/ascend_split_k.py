"""Split-K: each thread plays one core, with an object of its own, and adds its share into C atomically."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilemma import ascend

M, N, K, CORES = 64, 64, 4001, 4
random = np.random.default_rng(0)
a, b = random.uniform(-1, 1, M * K).astype(np.float16), random.uniform(-1, 1, K * N).astype(np.float16)
c = np.zeros(M * N, np.float32)
tiling = ascend.get_tiling(M, N, K, np.float16, single_core_k=-(-K // CORES), used_core_num=CORES)


def run_core(block_index):
    start = block_index * tiling.single_core_k
    mm = ascend.Matmul(np.float16, np.float16, np.float32)
    mm.init(tiling)
    mm.set_tensor_a(a[start:], False)
    mm.set_tensor_b(b[start * N :], False)
    mm.set_tail(-1, -1, min(tiling.single_core_k, K - start))
    mm.iterate_all(c, 1)  # en_atomic = 1 adds
    mm.end()


with ThreadPoolExecutor(CORES) as pool:
    list(pool.map(run_core, range(tiling.used_core_num)))

expected = a.reshape(M, K).astype(np.float64) @ b.reshape(K, N).astype(np.float64)
np.testing.assert_allclose(c.reshape(M, N), expected, atol=1e-3)
print(f"The sum of {CORES} cores' shares of K matches NumPy")
