"""The thread pool and its scratch memory: the Python half. `runtime.team` is the generated half.

Workers are bare native threads, so they never need the GIL and never delay the interpreter's exit.
"""

import ctypes
import os
from functools import cache

import numpy as np

from tilemma.runtime import team
from tilemma.runtime.compiler import compile_lock
from tilemma.runtime.symbols import keep_forever, python_api
from tilemma.runtime.threads import MAX_THREADS

_HUGE_PAGE = 2 << 20


def _forever(nbytes: int, alignment: int) -> int:
    """The address of zeroed memory. Its pages cost nothing until touched, and NumPy asks for huge ones."""
    block = np.zeros(nbytes + alignment, np.uint8)
    keep_forever(block)
    return -(-int(block.ctypes.data) // alignment) * alignment


def _word(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def _held_lock() -> int:
    lock: int | None = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    if not lock:
        raise MemoryError("no lock could be allocated for the thread pool")
    python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


class _Pool:
    def __init__(self) -> None:
        self.address = _forever(team.WORKER_BYTES * MAX_THREADS, team.WORKER_BYTES)
        self.field("nap_lock").value = _held_lock()
        self.run = team.run_routine(self.address).address
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def field(self, name: str) -> ctypes.c_int64:
        return _word(self.address + team.POOL.offsets[name])

    def _forget_workers(self) -> None:
        self.field("workers").value = self.field("provided").value = 0

    def add_arena(self) -> None:
        arena = _forever(team.ARENA_BYTES, _HUGE_PAGE)
        free, link = self.field("free_arenas"), _word(arena + team.JOB.offsets["next_arena"])
        # Callers change this list under the GIL, which no thread gives up between these plain assignments.
        link.value = free.value
        free.value = arena

    def start_workers(self, count: int) -> None:
        start = python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        started = self.field("workers")
        while started.value < count:
            worker = self.address + team.WORKER_BYTES * (started.value + 1)
            # A forked child keeps the scratch memory of its parent's workers.
            arena = _word(worker + team.WORKER.offsets["arena"]).value or _forever(team.ARENA_BYTES, _HUGE_PAGE)
            ctypes.memmove(worker, team.WORKER.pack(arena=arena, lock=_held_lock(), avoided=-1), team.WORKER.nbytes)
            thread = start(team.worker_routine().address, worker)
            if thread == -1:
                break  # the system allows no more threads; those there are take the others' tasks
            _word(worker + team.WORKER.offsets["thread"]).value = thread
            started.value += 1
        self.field("provided").value = max(count, self.field("provided").value)


_pool = cache(_Pool)


def run_address() -> int:
    """The native `run` that `team.run_routine` describes."""
    with compile_lock:
        return _pool().run


def provide(threads: int) -> None:
    """Make ready what a job found missing: scratch memory for its caller, and its workers."""
    with compile_lock:
        pool = _pool()
        if not pool.field("free_arenas").value:
            pool.add_arena()
        pool.start_workers(threads - 1)
