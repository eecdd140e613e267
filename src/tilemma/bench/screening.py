"""Choosing the peers worth racing: those that are right, and near the best."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from tilemma.bench import timing
from tilemma.bench.contender import Contender
from tilemma.bench.peers import Peer
from tilemma.bench.problem import Problem

_PROBE_OPERATIONS = 1 << 25  # A fifth of a second for a scalar loop.
_HOPELESS = 3.0  # A cut-down problem only hints at the real one, so this margin is wide.
_OFF_THE_PACE = 1.5


@dataclass(frozen=True)
class Entrant:
    contender: Contender
    seconds: float  # A rough time for one call.


@dataclass(frozen=True)
class Dropped:
    name: str
    reason: Literal["wrong result", "failed", "slower"]
    detail: str


def screen(problem: Problem, peers: Sequence[Peer], threads: int) -> tuple[list[Entrant], list[Dropped]]:
    """A peer without a kernel for this CPU can take minutes a call, so a cut-down problem comes first."""
    dropped: list[Dropped] = []
    probe = problem.row.cut_down(_PROBE_OPERATIONS)
    if probe != problem.row:
        _, dropped = _heat(Problem(probe), peers, threads, _HOPELESS, skip=())
    entrants, later = _heat(problem, peers, threads, _OFF_THE_PACE, skip={each.name for each in dropped})
    return entrants, dropped + [each for each in later if each not in dropped]


def _heat(
    problem: Problem, peers: Sequence[Peer], threads: int, margin: float, skip: Collection[str]
) -> tuple[list[Entrant], list[Dropped]]:
    outcomes: list[Entrant | Dropped] = []
    for peer in peers:
        try:
            contenders = [each for each in peer.contenders(problem, threads) if each.name not in skip]
        except Exception as error:  # A broken installation must not end the run.
            outcomes.append(Dropped(peer.name, "failed", str(error)))
        else:
            outcomes += [_try_out(contender, problem, threads) for contender in contenders]
    right = [each for each in outcomes if isinstance(each, Entrant)]
    dropped = [each for each in outcomes if isinstance(each, Dropped)]
    best = min((each.seconds for each in right), default=0.0)
    shape = "x".join(map(str, problem.row.shape))
    dropped += [
        Dropped(each.contender.name, "slower", f"{each.seconds / best:.1f}x the best peer's time at {shape}")
        for each in right
        if each.seconds > margin * best
    ]
    return [each for each in right if each.seconds <= margin * best], dropped


def _try_out(contender: Contender, problem: Problem, threads: int) -> Entrant | Dropped:
    try:
        result = contender.result()
    except Exception as error:  # Libraries refuse shapes and dtypes with exceptions of their own.
        return Dropped(contender.name, "failed", str(error))
    if fault := problem.fault(result):
        return Dropped(contender.name, "wrong result", fault)
    return Entrant(contender, timing.estimate(contender.call, threaded=threads > 1))
