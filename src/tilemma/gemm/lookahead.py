"""While one block of B is multiplied, the kernel prefetches the source of the next, a few lines before each tile.

Packing alone would wait on memory with the multipliers idle, and the kernel would then leave the memory idle.
"""

from tilemma.codegen.copy import CACHE_LINE
from tilemma.ir import Function, Record, Value
from tilemma.ir.record import Fields

CURSOR = Record("run line runs_left")


def new_cursor(function: Function) -> Fields:
    return CURSOR.at(function.allocate(f"[{CURSOR.nbytes} x i8]"))


def aim(cursor: Fields, call: Fields, block: Value) -> None:
    cursor["run"], cursor["line"], cursor["runs_left"] = block, 0, call["ahead_runs"]


def emit_burst(cursor: Fields, call: Fields) -> None:
    """The block is `ahead_runs` runs of `ahead_lines` cache lines, `ahead_step` bytes apart."""
    function = cursor.address.function
    with function.when(cursor["runs_left"] > 0):
        run, first = cursor.pointer("run"), cursor["line"]
        cursor["line"] = end = first + call["ahead_burst"]
        with function.loop(first, end) as line:
            (run + line * CACHE_LINE).prefetch(locality=2)
        with function.when(end >= call["ahead_lines"]):
            cursor["run"], cursor["line"], cursor["runs_left"] = run + call["ahead_step"], 0, cursor["runs_left"] - 1
