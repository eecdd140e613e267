"""Timing calls fairly on a noisy machine."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence

Call = Callable[[], object]

MIN_ROUNDS = 11
_MAX_ROUNDS = 101
_MIN_RACE_SECONDS = 0.4  # Short calls get more rounds, which cost little.
_BATCH_SECONDS = 0.002
_SAMPLES_AFTER_PAUSE = 5
_PAUSE_STEP_SECONDS = 0.012  # Longer than a scheduler tick, at which other threads' CPU time is counted.
_MAX_PAUSE_STEPS = 40


def pause() -> None:
    """Sleep until the last contender's workers have stopped spinning."""
    for _ in range(_MAX_PAUSE_STEPS):
        before = time.process_time()
        time.sleep(_PAUSE_STEP_SECONDS)
        if time.process_time() - before < _PAUSE_STEP_SECONDS / 10:
            return


def estimate(call: Call, *, threaded: bool) -> float:
    """Roughly the seconds that a warm call takes: the best of a few, since noise only adds time."""
    if threaded:
        pause()
    timer = timeit.Timer(call)
    samples: list[float] = []
    deadline = time.perf_counter() + 10 * _BATCH_SECONDS
    while len(samples) < 2 or time.perf_counter() < deadline:
        samples.append(timer.timeit(1))
    return max(min(samples), 1e-8)


def race(calls: Sequence[Call], estimates: Sequence[float], *, threaded: bool, rounds: int) -> list[list[float]]:
    """For each call, its seconds in each of at least `rounds` rounds."""
    timers = [timeit.Timer(call) for call in calls]
    batches = [math.ceil(_BATCH_SECONDS / seconds) for seconds in estimates]
    times: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    deadline = time.perf_counter() + _MIN_RACE_SECONDS
    while len(times[0]) < rounds or (time.perf_counter() < deadline and len(times[0]) < _MAX_ROUNDS):
        for index in order:
            if threaded:
                pause()
            samples = timers[index].repeat(_SAMPLES_AFTER_PAUSE if threaded else 1, batches[index])
            times[index].append(statistics.median(samples) / batches[index])
        # Of two contenders, each always follows the other; more take turns at following each other.
        order[1:] = order[2:] + order[1:2]
    return times


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Our speed over theirs. Pairing the rounds cancels the machine's drift."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))
