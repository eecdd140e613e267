"""Time products that alternate with PyTorch's own operations, both on two threads."""

import statistics
from functools import partial

import torch
from tables import print_sections

import tilemma as tm
from tilemma.bench import timing

THREADS = 2
ROUNDS = 31
SHAPES = (1, 1536, 576), (16, 1536, 576), (256, 256, 256), (512, 1536, 576)


def in_turn(first, second):
    first()
    second()


def alternating_over_apart(ours, theirs):
    """The time of the two calls in turn, over the sum of their times alone. Above 1, they get in each other's way."""
    calls = [partial(in_turn, ours, theirs), ours, theirs]
    estimates = [timing.estimate(call, threaded=True) for call in calls]
    times = timing.race(calls, estimates, threaded=True, rounds=ROUNDS)
    return statistics.median(together / (first + second) for together, first, second in zip(*times, strict=True))


def alternating():
    yield "f32, alternating with `torch.mm`: time over the sum of the two alone", "Tensors", "NumPy arrays"
    torch.set_num_threads(THREADS)
    tm.set_num_threads(THREADS)
    for m, n, k in SHAPES:
        a, b = torch.randn(m, k), torch.randn(k, n)
        theirs, packed = partial(torch.mm, a, b), tm.pack(b)
        ratios = [alternating_over_apart(partial(tm.matmul, left, packed), theirs) for left in (a, a.numpy())]
        yield f"{m}×{n}×{k}", *(f"{ratio:.2f}" for ratio in ratios)


if __name__ == "__main__":
    print_sections(__doc__, alternating)
