"""What Partial Output is for: int8 weights with one scale per K block, dequantised before the blocks are summed."""

import numpy as np

from tilemma import ascend

M, N, K, GROUP = 100, 200, 320, 128  # the last group is short
random = np.random.default_rng(0)
a, b = random.integers(-128, 128, (M, K), np.int8), random.integers(-128, 128, (K, N), np.int8)
scales = random.uniform(0.001, 0.01, (-(-K // GROUP), N)).astype(np.float32)

params = ascend.MatmulFuncParams(is_partial_output=True)
mm = ascend.Matmul(np.int8, np.int8, np.int32, config=ascend.get_mm_config(ascend.MatmulConfigMode.CONFIG_MDL, params))
mm.init(ascend.get_tiling(M, N, K, np.int8, base_k=GROUP))
mm.set_tensor_a(a, False)
mm.set_tensor_b(b, False)
c = np.zeros((M, N), np.float32)
for tile in mm.tiles():  # the vector unit's share of the work, on an NPU
    c[tile.rows, tile.cols] += tile.data.astype(np.float32) * scales[tile.k, tile.cols]
mm.end()

weights = b * scales.repeat(GROUP, axis=0)[:K].astype(np.float64)
np.testing.assert_allclose(c, a @ weights, atol=1e-3)
print(f"The sum of {len(scales)} dequantised K blocks matches NumPy")
