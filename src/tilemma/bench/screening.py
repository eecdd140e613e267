"""Choosing the peers worth racing: those that are right, and near the best."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from tilemma.bench import subject, timing
from tilemma.bench.contender import Contender
from tilemma.bench.peers import Peer
from tilemma.bench.problem import Problem
from tilemma.bench.suite import Row

_PROBE_OPERATIONS = 1 << 25  # A fifth of a second for a scalar loop.
_HOPELESS = 3.0  # A cut-down problem only hints at the real one, so this margin is wide.
_OFF_THE_PACE = 1.5
_WIDE = 256  # From this shortest side on, peers keep their order.


@dataclass(frozen=True)
class Entrant:
    contender: Contender
    seconds: float  # A rough time for one call.


@dataclass(frozen=True)
class Dropped:
    name: str
    reason: Literal["wrong result", "failed", "slower"]
    detail: str


class Screening:
    """The peers of one run, and what has been learnt about them."""

    def __init__(self, peers: Sequence[Peer], pace: timing.Pace) -> None:
        self.peers, self.pace = peers, pace
        self._hopeless: dict[Hashable, list[Dropped]] = {}

    def screen(self, problem: Problem, threads: int) -> tuple[list[Entrant], list[Dropped]]:
        dropped = self._probe(problem.row)
        skip = {each.name for each in dropped}
        entrants, later = _heat(problem, self.peers, threads, _OFF_THE_PACE, skip, self.pace)
        return entrants, dropped + later

    def _probe(self, row: Row) -> list[Dropped]:
        """A peer without a kernel for this CPU can take minutes a call, so each kind of row is tried cut down first."""
        probe = row.cut_down(_PROBE_OPERATIONS)
        if probe == row:
            return []
        kind = row.series, min(*row.shape, _WIDE).bit_length()
        if kind not in self._hopeless:
            with subject.thread_count(1):
                _, dropped = _heat(Problem(probe), self.peers, 1, _HOPELESS, (), timing.THOROUGH)
            # A refusal is quick, and may be of this shape alone.
            self._hopeless[kind] = [each for each in dropped if each.reason != "failed"]
        return self._hopeless[kind]


def _heat(
    problem: Problem, peers: Sequence[Peer], threads: int, margin: float, skip: Collection[str], pace: timing.Pace
) -> tuple[list[Entrant], list[Dropped]]:
    outcomes: list[Entrant | Dropped] = []
    for peer in peers:
        try:
            contenders = [each for each in peer.contenders(problem, threads) if each.name not in skip]
        except Exception as error:  # A broken installation must not end the run.
            outcomes.append(Dropped(peer.name, "failed", str(error)))
        else:
            outcomes += [_try_out(contender, problem, threads, pace) for contender in contenders]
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


def _try_out(contender: Contender, problem: Problem, threads: int, pace: timing.Pace) -> Entrant | Dropped:
    try:
        result = contender.result()
    except Exception as error:  # Libraries refuse shapes and dtypes with exceptions of their own.
        return Dropped(contender.name, "failed", str(error))
    if fault := problem.fault(result):
        return Dropped(contender.name, "wrong result", fault)
    return Entrant(contender, timing.estimate(contender.call, threaded=threads > 1, pace=pace))
