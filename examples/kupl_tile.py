"""KUPL's 32×16×512 float64 tile, ported line by line from C++."""

import numpy as np

from tilemma.kupl import *

random = np.random.default_rng(0)
data_a, data_b, data_c = random.random(32 * 512), random.random(512 * 16), random.random(32 * 16)
expected = data_c.reshape(32, 16) + data_a.reshape(512, 32).T @ data_b.reshape(512, 16)

a = make_tensor(data_a, make_layout(make_shape(Int(32), Int(512)), make_stride(Int(1), Int(32))))
b = make_tensor(data_b, make_layout(make_shape(Int(512), Int(16)), make_stride(Int(16), Int(1))))
c = make_tensor(data_c, make_layout(make_shape(Int(32), Int(16)), make_stride(Int(16), Int(1))))
tiled_mma = make_tiled_mma(Ops(KP36_32x16x512_F64F64F64), make_shape(Int(1), Int(1), Int(1)))
tiled_store = make_tiled_store(Ops(KP36_32x16_F64_STORE), make_shape(Int(1), Int(1)))
mma(tiled_mma, c, a, b, c)  # or tensor_tiled_mma, with MMA_32x16x512_F64F64F64
store(tiled_store, c)  # or tensor_tiled_store, with STORE_32x16_F64

np.testing.assert_allclose(np.asarray(c), expected, rtol=1e-13)
print(f"C + A·B matches NumPy; the largest difference is {np.abs(np.asarray(c) - expected).max():.1e}")
