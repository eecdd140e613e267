"""The generated half of the thread pool: how a caller and its workers share one job's tasks.

A caller offers its job to idle workers, works on it itself, and takes back the offers that nobody accepted. It never
waits for a worker to wake, and concurrent callers simply find fewer idle workers. Each thread has its own range of
tasks, so it meets the same data on every call, and moves on to the others' ranges when its own is done.

A job may ask for OpenMP's threads instead (see `runtime.openmp`). Each then stands in for an idle worker, whose scratch
memory it uses.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from tilemma.ir import I32, I64, PTR, VOID, Function, Index, Module, Record, Value, select
from tilemma.ir.record import Fields
from tilemma.runtime import openmp, steering
from tilemma.runtime.compiler import HOST_ARCHITECTURE, Routine
from tilemma.runtime.symbols import STEERS_WORKERS
from tilemma.runtime.threads import MAX_THREADS

SCRATCH_BYTES = 24 << 20
"""What each thread of a job may use."""

DONE, NOT_PROVIDED, RAISED = range(3)
ON_OPENMP = 1 << 16
"""Added to a job's threads, to run it on OpenMP's team if that is known and large enough."""

WORKER_BYTES = 128  # two cache lines, since some CPUs fetch them in pairs
_JOB_BYTES = WORKER_BYTES * (MAX_THREADS + 32)  # the job, then each thread's next task; a whole number of pages
ARENA_BYTES = _JOB_BYTES + SCRATCH_BYTES

POOL = Record("workers provided free_arenas nap_lock")
WORKER = Record(
    "mailbox sleeping lock arena thread avoided"
)  # the mailbox holds 0, an offered job, or an accepted job plus 1
JOB = Record("next_arena work context tasks threads joined cancelled float_mode thread_state beats")

_IDLE_SPINS = 4000  # about 100 µs: long enough to bridge the Python between two products
_WAIT_SPINS = 8000
_NAP_MICROSECONDS = 30
_NAPS_BETWEEN_SIGNAL_CHECKS = 512
_COST_BETWEEN_SIGNAL_CHECKS = 1 << 31  # multiply-adds: some 50 ms


class Member:
    """Begins the function that each thread of a job runs."""

    def __init__(self, module: Module, name: str, attributes: tuple[str, ...] = ()) -> None:
        self.function = module.function(name, VOID, PTR, I64, PTR, attributes=attributes)
        job, self._slot, arena = self.function.arguments
        self._job = JOB.at(job)
        self._cost = self.function.variable(0)
        self.context = self._job.pointer("context")
        self._beats = JOB.at(arena).place("beats")  # shows a waiting caller that this thread is running
        self.scratch = arena + _JOB_BYTES

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that this thread claims."""
        function, tasks, threads = self.function, self._job["tasks"], self._job["threads"]
        with function.loop(self._slot, self._slot + threads) as turn:
            owner = select(turn < threads, turn, turn - threads)
            end = _range_start(owner + 1, tasks, threads)
            with function.forever() as leave_if:
                task = _next_task(self._job, owner).atomic_update("add", 1)
                leave_if(task >= end)
                yield task

    def checkpoint(self, cost: Index) -> None:
        """Count work done, in multiply-adds or their worth, and return if a signal handler has raised."""
        function = self.function
        self._cost.value = spent = self._cost.value + cost
        self._beats.store(spent)
        with function.when(spent > _COST_BETWEEN_SIGNAL_CHECKS):
            self._cost.value = function.index(0)
            with function.when(self._slot.eq(0)):
                _check_signals(self._job)
            with function.when(self._job.place("cancelled").atomic_load().ne(0)):
                function.return_()

    def run_nested(self, run: int, job: Sequence[Index], provide: Value, threads_object: Value) -> None:
        """From a job's caller, `run(*job)` another, and return if it raised. `provide` is `pool.provide`."""
        function, raised = self.function, self._job.place("cancelled")
        function.call("PyEval_RestoreThread", VOID, self._job.pointer("thread_state"))
        with function.forever() as leave_if:
            status = function.call(function.constant(PTR, run), I64, *job)
            raised.store(status.eq(RAISED).cast(I64))
            leave_if(status.ne(NOT_PROVIDED))
            answer = function.call("PyObject_CallOneArg", PTR, provide, threads_object)
            raised.store(answer.eq(0).cast(I64))
            leave_if(answer.eq(0))
            function.call("Py_DecRef", VOID, answer)
        function.call("PyEval_SaveThread", PTR)
        with function.when(raised.load(I64).ne(0)):
            function.return_()


def _range_start(slot: Value, tasks: Value, threads: Value) -> Value:
    """Rounded up, so that the caller, who starts first, never has the shorter range."""
    return (slot * tasks + threads - 1) // threads


def _next_task(job: Fields, slot: Value) -> Value:
    return job.address + (slot + 1) * WORKER_BYTES


def _check_signals(job: Fields) -> None:
    function, state = job.address.function, job.pointer("thread_state")
    with function.when(state.ne(0) & job["cancelled"].eq(0)):
        function.call("PyEval_RestoreThread", VOID, state)
        job.place("cancelled").atomic_store(function.call("PyErr_CheckSignals", I32).cast(I64))
        function.call("PyEval_SaveThread", PTR)


def _relax(function: Function) -> None:
    if HOST_ARCHITECTURE == "x86_64":
        function.call("llvm.x86.sse2.pause", VOID)
    elif HOST_ARCHITECTURE == "aarch64":
        function.call("llvm.aarch64.isb", VOID, function.constant(I32, 15))  # `yield` is a no-op on most cores


def _save_float_mode(place: Value) -> None:
    if HOST_ARCHITECTURE == "x86_64":
        place.function.call("llvm.x86.sse.stmxcsr", VOID, place)
    elif HOST_ARCHITECTURE == "aarch64":
        place.store(place.function.call("llvm.aarch64.get.fpcr", I64))


def _adopt_float_mode(place: Value) -> None:
    if HOST_ARCHITECTURE == "x86_64":
        place.function.call("llvm.x86.sse.ldmxcsr", VOID, place)
    elif HOST_ARCHITECTURE == "aarch64":
        place.function.call("llvm.aarch64.set.fpcr", VOID, place.load(I64))


def _is_offer(mail: Value) -> Value:
    return mail.ne(0) & (mail & 1).eq(0)


@cache
def worker_routine() -> Routine:
    module = Module()
    function = module.function("worker", VOID, PTR)
    worker = WORKER.at(function.arguments[0])
    mailbox, sleeping = worker.place("mailbox"), worker.place("sleeping")
    spins = function.variable(0)
    with function.forever():
        offer = mailbox.atomic_load()
        with function.when(_is_offer(offer)):
            spins.value = function.index(0)
            with function.when(mailbox.compare_and_swap(offer, offer + 1)):
                job = JOB.at(offer.cast(PTR))
                _adopt_float_mode(job.place("float_mode"))
                slot = job.place("joined").atomic_update("add", 1)
                function.call(job.pointer("work"), VOID, job.address, slot, worker.pointer("arena"))
                mailbox.atomic_store(0)
        _relax(function)
        spins.value = spins.value + 1
        with function.when(spins.value > _IDLE_SPINS):
            spins.value = function.index(0)
            # Whoever clears `sleeping` decides: a caller releases the lock, the worker itself does not wait for it.
            sleeping.atomic_store(1)
            waits = function.variable(1)
            with function.when(_is_offer(mailbox.atomic_load())):
                waits.value = 1 - sleeping.atomic_update("xchg", 0)
            with function.when(waits.value.ne(0)):
                function.call("PyThread_acquire_lock", I32, worker.pointer("lock"), function.constant(I32, 1))
    return Routine(module)


def run_routine(pool_address: int) -> Routine:
    """`run(work, context, tasks, threads)`, called with the GIL. It keeps the GIL if `threads` is 0.

    It gives DONE, RAISED with Python's error set, or NOT_PROVIDED, having done nothing, to ask for `pool.provide`.
    """
    module = Module()
    _emit_stand_in(module, pool_address)
    function = module.function("run", I64, PTR, PTR, I64, I64)
    work, context, tasks, request = function.arguments
    wanted = request & (ON_OPENMP - 1)
    pool = POOL.at(function.constant(PTR, pool_address))
    job = JOB.at(pool.pointer("free_arenas"))
    with function.when(job.address.eq(0) | (wanted - 1 > pool["provided"])):
        function.return_(NOT_PROVIDED)
    pool["free_arenas"] = job["next_arena"]
    threads = select(wanted > 0, wanted, 1)
    job["work"], job["context"], job["tasks"], job["threads"] = work, context, tasks, threads
    job["joined"], job["cancelled"], job["thread_state"] = 1, 0, 0
    with function.loop(0, threads) as slot:
        _next_task(job, slot).store(_range_start(slot, tasks, threads))
    entries, borrows = openmp.ENTRIES.at(function.constant(PTR, openmp.ENTRIES_ADDRESS)), function.variable(0)
    parallel = entries.pointer("GOMP_parallel")
    with function.when((request > ON_OPENMP + 1) & parallel.ne(0)):
        borrows.value = (function.call(entries.pointer("omp_get_max_threads"), I32).cast(I64) >= threads).cast(I64)
    visited = _offer(pool, job, select(borrows.value.eq(0), threads - 1, 0))
    with function.when(wanted > 0):
        job["thread_state"] = function.call("PyEval_SaveThread", PTR)
    with function.either(borrows.value.eq(0)) as (own_team, borrowed_team):
        with own_team:
            function.call(work, VOID, job.address, 0, job.address)
        with borrowed_team:
            _save_float_mode(job.place("float_mode"))
            default = function.constant(I32, 0)  # the whole team: a smaller one would make libgomp end the rest
            function.call(parallel, VOID, Value(function, PTR, "@stand_in"), job.address, default, default)
    _await_workers(pool, job, visited)
    with function.when(wanted > 0):
        function.call("PyEval_RestoreThread", VOID, job.pointer("thread_state"))
    job["next_arena"], pool["free_arenas"] = pool["free_arenas"], job.address
    function.return_(select(job["cancelled"].eq(0), DONE, RAISED))
    return Routine(module)


def _emit_stand_in(module: Module, pool_address: int) -> None:
    """What each of OpenMP's threads runs. The first of them is the job's caller."""
    function = module.function("stand_in", VOID, PTR)
    job, pool = JOB.at(function.arguments[0]), POOL.at(function.constant(PTR, pool_address))
    entries = openmp.ENTRIES.at(function.constant(PTR, openmp.ENTRIES_ADDRESS))
    slot, workers = function.call(entries.pointer("omp_get_thread_num"), I32).cast(I64), pool["workers"]
    with function.when(slot.eq(0)):
        function.call(job.pointer("work"), VOID, job.address, 0, job.address)
        function.return_()
    own_mode = function.staging(8)
    with function.when(slot < job["threads"]), function.loop(0, workers) as turn:
        worker = _worker(pool, (slot - 1 + turn) % workers)
        with function.when(worker.place("mailbox").compare_and_swap(0, job.address.cast(I64) + 1)):
            _save_float_mode(own_mode)
            _adopt_float_mode(job.place("float_mode"))
            function.call(job.pointer("work"), VOID, job.address, slot, worker.pointer("arena"))
            _adopt_float_mode(own_mode)
            worker.place("mailbox").atomic_store(0)
            function.return_()


def _worker(pool: Fields, index: Value) -> Fields:
    return WORKER.at(pool.address + (index + 1) * WORKER_BYTES)


def _offer(pool: Fields, job: Fields, helpers: Value) -> Value:
    """Offer the job to idle workers, and give the number of workers visited."""
    function = job.address.function
    visited, missing = function.variable(0), function.variable(helpers)
    with function.when(helpers > 0):
        _save_float_mode(job.place("float_mode"))
    with function.forever() as leave_if:
        leave_if(missing.value.eq(0) | (visited.value >= pool["workers"]))
        worker = _worker(pool, visited.value)
        visited.value = visited.value + 1
        with function.when(worker.place("mailbox").compare_and_swap(0, job.address.cast(I64))):
            missing.value = missing.value - 1
            if STEERS_WORKERS:
                steering.keep_away(worker, helpers)
            with function.when(worker.place("sleeping").atomic_update("xchg", 0).ne(0)):
                function.call("PyThread_release_lock", VOID, worker.pointer("lock"))
    return visited.value


def _await_workers(pool: Fields, job: Fields, visited: Value) -> None:
    function, offer = job.address.function, job.address.cast(I64)
    with function.loop(0, visited) as index:
        _worker(pool, index).place("mailbox").compare_and_swap(offer, 0)
    with function.loop(0, visited) as index:
        worker = _worker(pool, index)
        beats = JOB.at(worker.pointer("arena")).place("beats")
        rounds, seen = function.variable(0), function.variable(-1)
        with function.forever() as leave_if:
            leave_if(worker.place("mailbox").atomic_load().ne(offer + 1))
            with function.when(rounds.value.eq(0)):
                seen.value = beats.atomic_load()
            _relax(function)
            rounds.value = rounds.value + 1
            if STEERS_WORKERS:
                with function.when(rounds.value.eq(_WAIT_SPINS) & beats.atomic_load().eq(seen.value)):
                    steering.pull_over(worker)
            with function.when(rounds.value >= _WAIT_SPINS):
                # The worker may be waiting for this very core. Nobody ever releases this lock.
                no = function.constant(I32, 0)
                function.call("PyThread_acquire_lock_timed", I32, pool.pointer("nap_lock"), _NAP_MICROSECONDS, no)
                with function.when((rounds.value % _NAPS_BETWEEN_SIGNAL_CHECKS).eq(0)):
                    _check_signals(job)
