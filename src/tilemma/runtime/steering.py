"""Where workers run, on Linux. Only the pool's own threads are ever moved.

They keep to the CPUs that their caller was allowed when it last changed CPU.
"""

from tilemma.ir import I32, I64, Function, Value
from tilemma.ir.record import Fields

_SET_BYTES = 128


def keep_away(worker: Fields, helpers: Value) -> None:
    """Let a worker run wherever its caller may, except on the caller's CPU if there are enough others.

    In a virtual machine Linux tends to wake a thread on its waker's CPU, and may leave the two there for a second.
    """
    function = worker.address.function
    cpu, allowed = _this_cpu(function), function.staging(_SET_BYTES)
    with function.when(cpu.ne(worker["avoided"]) & _fits_a_set(cpu)):
        worker["avoided"] = cpu
        with function.when(
            function.call("sched_getaffinity", I32, function.constant(I32, 0), _SET_BYTES, allowed).eq(0)
        ):
            count = function.variable(0)
            with function.loop(0, _SET_BYTES, 8) as offset:
                count.value = count.value + (allowed + offset).load(I64).intrinsic("ctpop")
            with function.when(count.value > helpers):
                word, bit = _place_in(allowed, cpu)
                word.store(word.load(I64) & ~bit)
            function.call("pthread_setaffinity_np", I32, worker["thread"], _SET_BYTES, allowed)


def pull_over(worker: Fields) -> None:
    """Lend the waiting caller's CPU to a worker that has lost its own, rather than wait out another's time slice."""
    function = worker.address.function
    cpu, only = _this_cpu(function), function.staging(_SET_BYTES)
    with function.when(_fits_a_set(cpu)):
        worker["avoided"] = -1
        only.store(function.constant(I64.vector(_SET_BYTES // 8), 0))
        word, bit = _place_in(only, cpu)
        word.store(bit)
        function.call("pthread_setaffinity_np", I32, worker["thread"], _SET_BYTES, only)


def _this_cpu(function: Function) -> Value:
    return function.call("sched_getcpu", I32).cast(I64)


def _fits_a_set(cpu: Value) -> Value:
    return (cpu >= 0) & (cpu < 8 * _SET_BYTES)


def _place_in(cpus: Value, cpu: Value) -> tuple[Value, Value]:
    return cpus + cpu // 64 * 8, cpus.function.index(1) << cpu % 64
