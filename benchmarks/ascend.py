"""The Ascend object's speed as a share of `tilemma.matmul`'s, on one thread, binding included."""

from functools import partial

import numpy as np

import tilemma as tm
from tilemma import ascend
from tilemma.bench.timing import MIN_ROUNDS, estimate, race, speed_ratio

SIZE, BASE = 1024, {"base_m": 128, "base_n": 256, "base_k": 128}
PARTIAL = ascend.get_mm_config(ascend.MatmulConfigMode.CONFIG_MDL, ascend.MatmulFuncParams(is_partial_output=True))


def whole(mm, a, b, c):
    mm.set_tensor_a(a)
    mm.set_tensor_b(b)
    mm.iterate_all(c)


def by_tile(mm, a, b, c, sequential=False):
    mm.set_tensor_a(a)
    mm.set_tensor_b(b)
    while mm.iterate():
        mm.get_tensor_c(c, 0, sequential)


def product(size, dtype, result, base, config=None):
    mm = ascend.Matmul(dtype, dtype, result, config=config)
    mm.init(ascend.TCubeTiling(m=size, n=size, ka=size, **base))
    return mm, *np.random.default_rng(0).integers(-9, 9, (2, size, size)).astype(dtype)


def large(dtype, result):
    mm, a, b = product(SIZE, dtype, result, BASE)
    c, tile = np.empty((SIZE, SIZE), result), np.empty(BASE["base_m"] * BASE["base_n"], result)
    calls = {
        "matmul": partial(tm.matmul, a, b, c, threads=1),
        "iterate_all": partial(whole, mm, a, b, c),
        "iterate loop": partial(by_tile, mm, a, b, c),
        "Partial Output loop": partial(by_tile, *product(SIZE, dtype, result, BASE, PARTIAL), tile, True),
    }
    estimates = [estimate(call, threaded=False) for call in calls.values()]
    times = race(list(calls.values()), estimates, threaded=False, rounds=MIN_ROUNDS)
    for name, seconds in zip(calls, times, strict=True):
        print(f"{np.dtype(dtype).name:<8}{name:<21}{min(seconds) * 1e3:6.1f} ms {speed_ratio(seconds, times[0]):5.2f}x")


def tiny():
    size, base = 256, dict.fromkeys(BASE, 16)
    call = partial(by_tile, *product(size, np.float16, np.float32, base, PARTIAL), np.empty(256, np.float32), True)
    print(f"iterate and get_tensor_c at 16x16x16: {estimate(call, threaded=False) / (size // 16) ** 3 * 1e6:.1f} us")


if __name__ == "__main__":
    large(np.float16, np.float32)
    large(np.int8, np.int32)
    tiny()
