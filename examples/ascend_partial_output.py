"""Ascend's Partial Output loop: each `iterate` yields the product of one K block, and the caller adds them up."""

import numpy as np

from tilemma import ascend

M, N, K, BASE = 128, 128, 256, 64
random = np.random.default_rng(0)
a, b = random.uniform(-1, 1, (M, K)).astype(np.float16), random.uniform(-1, 1, (K, N)).astype(np.float16)
partials = np.empty(M * N * (K // BASE), np.float32)

params = ascend.MatmulFuncParams(iterate_order=ascend.IterateOrder.UNDEF, is_partial_output=True)
config = ascend.get_mm_config(ascend.MatmulConfigMode.CONFIG_MDL, params)
mm = ascend.Matmul(np.float16, np.float16, np.float32, config=config)
mm.init(ascend.TCubeTiling(m=M, n=N, ka=K, kb=K, base_m=BASE, base_n=BASE, base_k=BASE))
mm.set_tensor_a(a, False)
mm.set_tensor_b(b, False)
offset = 0
while mm.iterate():
    mm.get_tensor_c(partials[offset:], False, True)  # dst, en_atomic, en_sequential_write
    offset += BASE * BASE
mm.end()

# Under ORDER_M the K block varies fastest, then the tile's row, then its column.
tiles = partials.reshape(N // BASE, M // BASE, K // BASE, BASE, BASE).sum(axis=2)
c = tiles.transpose(1, 2, 0, 3).reshape(M, N)

np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)
print(f"The sum of {offset // BASE**2} partial tiles matches NumPy")
