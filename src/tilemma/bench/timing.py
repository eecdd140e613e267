"""Timing calls fairly on a noisy machine."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

Call = Callable[[], object]

MIN_ROUNDS = 11
_MAX_ROUNDS = 101
_SAMPLES_AFTER_PAUSE = 5
_PAUSE_STEP_SECONDS = 0.012  # Longer than a scheduler tick, at which other threads' CPU time is counted.
_MAX_PAUSE_STEPS = 40
_ROUNDS_BEFORE_RETIRING = 3
BEATEN = 1.1  # A peer that takes this many times another's time in every round cannot be the fastest.


class Pace(NamedTuple):
    """Seconds to spend on each step. Short calls get more rounds, until the race's time is used."""

    batch: float
    estimate: float
    race: float


THOROUGH = Pace(batch=0.002, estimate=0.02, race=0.4)
QUICK = Pace(batch=0.0005, estimate=0.001, race=0.0)


def pause() -> None:
    """Sleep until the last contender's workers have stopped spinning."""
    for _ in range(_MAX_PAUSE_STEPS):
        before = time.process_time()
        time.sleep(_PAUSE_STEP_SECONDS)
        if time.process_time() - before < _PAUSE_STEP_SECONDS / 10:
            return


def estimate(call: Call, *, threaded: bool, pace: Pace = THOROUGH) -> float:
    """Roughly the seconds that a warm call takes: the best of a few, since noise only adds time."""
    if threaded:
        pause()
    timer = timeit.Timer(call)
    samples: list[float] = []
    deadline = time.perf_counter() + pace.estimate
    while len(samples) < 2 or time.perf_counter() < deadline:
        samples.append(timer.timeit(1))
    return max(min(samples), 1e-8)


def race(
    calls: Sequence[Call],
    estimates: Sequence[float],
    *,
    threaded: bool,
    rounds: int,
    pace: Pace = THOROUGH,
    retires: bool = False,
) -> list[list[float]]:
    """For each call, its seconds in each of at least `rounds` rounds.

    The first call is ours. With `retires`, a peer that another has beaten in every round leaves a long race early.
    """
    timers = [timeit.Timer(call) for call in calls]
    batches = [math.ceil(pace.batch / seconds) for seconds in estimates]
    times: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    deadline = time.perf_counter() + pace.race
    while len(times[0]) < rounds or (time.perf_counter() < deadline and len(times[0]) < _MAX_ROUNDS):
        for index in order:
            if threaded:
                pause()
            samples = timers[index].repeat(_SAMPLES_AFTER_PAUSE if threaded else 1, batches[index])
            times[index].append(statistics.median(samples) / batches[index])
        # Of two contenders, each always follows the other; more take turns at following each other.
        order[1:] = order[2:] + order[1:2]
        if retires and _ROUNDS_BEFORE_RETIRING <= len(times[0]) < rounds and time.perf_counter() > deadline:
            rivals = [times[index] for index in order[1:]]
            order[1:] = [index for index in order[1:] if not any(_beats(each, times[index]) for each in rivals)]
    return times


def _beats(winner: Sequence[float], loser: Sequence[float]) -> bool:
    return all(slow > BEATEN * fast for fast, slow in zip(winner, loser, strict=True))


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Our speed over theirs. Pairing the rounds cancels the machine's drift."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))
