"""The example kernels against their yardsticks, on one thread. Needs PyTorch."""

import runpy
import time
import timeit
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import tilemma as tm
from tilemma.bench import timing

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def race(label, ours, theirs):
    start = time.perf_counter()
    ours()
    first = time.perf_counter() - start
    estimates = [timing.estimate(call, threaded=False) for call in (ours, theirs)]
    times = timing.race([ours, theirs], estimates, threaded=False, rounds=timing.MIN_ROUNDS)
    print(f"{label:<42}{timing.speed_ratio(*times):5.2f}x  compiled in {first - estimates[0]:.2f} s", flush=True)


@tm.kernel
def touch(a, b, c):
    c[0] = a[0] + b[0]


def main():
    tm.set_num_threads(1)
    torch.set_num_threads(1)
    gemm, grouped, attention = (
        runpy.run_path(str(EXAMPLES / f"kernel_{file}.py"))[name]
        for file, name in [("gemm", "gemm"), ("dequantize", "grouped"), ("attention", "attention")]
    )
    rng = np.random.default_rng(0)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        a, b = rng.standard_normal((2, 1024, 1024), np.float32).astype(dtype)
        race(f"GEMM, {a.dtype}, over tm.matmul", lambda a=a, b=b: gemm(a, b), lambda a=a, b=b: tm.matmul(a, b))
    (a, b), scales = rng.integers(-128, 128, (2, 1024, 1024), np.int8), rng.random((8, 1024), np.float32)
    race("Dequantising, over the int8 tm.matmul", lambda: grouped(a, b, scales), lambda: tm.matmul(a, b))
    qkv = rng.standard_normal((3, 8, 2048, 64), np.float32)
    tensors, fused = torch.from_numpy(qkv)[:, None], torch.nn.functional.scaled_dot_product_attention
    race("Attention, over PyTorch's", lambda: attention(*qkv), lambda: fused(*tensors))
    x, y, z = np.ones((3, 1))
    touch(x, y, z)
    print(f"A call with three arrays: {min(timeit.repeat(lambda: touch(x, y, z), number=10_000)) * 100:.2f} us")


if __name__ == "__main__":
    main()
