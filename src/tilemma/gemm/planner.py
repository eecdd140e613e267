"""Choose how to run a product. Everything here is a pure function.

Whatever shapes the result's bits (the step, the lanes and the blocks of K) is chosen before the thread count is seen.
"""

from typing import NamedTuple

from tilemma.codegen.copy import CACHE_LINE
from tilemma.codegen.mma import Schedule
from tilemma.gemm.problem import Epilogue, Matrix, Problem
from tilemma.gemm.routines import Finisher, Kernel, Packer, Storage
from tilemma.isa.base import InstructionSet, Step
from tilemma.runtime.cpu import Caches

PACKED_A_BYTES = 12 << 20
_PACKED_B_BYTES = 4 << 20
_SUMS_BYTES = 4 << 20
_BLOCK_DEPTH_BYTES = 2048  # of each of A's rows: a tile's rows then fill under half of the first-level cache
_STRIP_TILES = 8
_WORK_PER_THREAD = 1 << 20
_WORK_WITH_GIL = 1 << 17


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    strip_rows: int
    items: int = 1


class Recipe(NamedTuple):
    problem: Problem
    isa: str
    strategy: str
    kernel: Kernel
    pack_a: Packer | None
    pack_b: Packer | None
    finish: Finisher | None
    sums_in_out: bool
    blocks: Blocks
    threads: int
    keeps_gil: bool


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _even_share(extent: int, most: int, multiple: int, parts_multiple: int = 1) -> int:
    """The size of the fewest near-equal blocks of at most about `most`."""
    extent = max(extent, 1)
    parts = round_up(ceil_div(extent, max(most // multiple, 1) * multiple), parts_multiple)
    return round_up(ceil_div(extent, parts), multiple)


def plan(problem: Problem, isa: InstructionSet, caches: Caches, threads: int) -> Recipe:
    if problem.out.order == "depth":
        problem = problem.transposed
    steps = isa.steps_for(problem.a.element, problem.b.element, problem.sums)
    step = next(step for step in steps if step.pays_for(problem.rows, problem.columns, problem.depth))
    tile = step.tile
    most_depth = _BLOCK_DEPTH_BYTES // step.a.size
    depth = _even_share(problem.depth, most_depth, 16)
    a, packed_b = _storage(problem.a), Storage(step.b, "panels", tile.columns, step.group)
    reads_a_in_place = a == Storage(step.a, "depth") and not step.a_in_panels
    pack_a = None if reads_a_in_place else Packer(isa.unit, "a", a, _packed_a(step, most_depth))
    schedule = Schedule(step, tile, unroll=step.unroll, prefetch_result=True, prefetch_a=True)
    kernel = Kernel(schedule, pack_a.target if pack_a else a, packed_b)

    work = problem.items * problem.rows * problem.columns * max(problem.depth, 16)
    threads = max(min(threads, work // _WORK_PER_THREAD), 1)
    strip_rows = _STRIP_TILES * tile.rows
    # However large the cache, a block of B and one strip of its sums must fit the scratch memory.
    most_columns = min(
        min(caches.l2 // 2, _PACKED_B_BYTES) // (depth * step.b.size), _SUMS_BYTES // (strip_rows * step.sums.size)
    )
    columns = _even_share(problem.columns, most_columns, tile.columns, threads)
    rows = _even_share(problem.rows, _SUMS_BYTES // (columns * step.sums.size), strip_rows)
    sums_in_out = _can_hold_sums(problem)
    return Recipe(
        problem,
        isa.name,
        "blocked",
        kernel,
        pack_a,
        Packer(isa.unit, "b", _storage(problem.b), packed_b),
        _finisher(problem, isa, sums_in_out),
        sums_in_out,
        Blocks(rows, columns, depth, strip_rows),
        threads,
        work < _WORK_WITH_GIL,
    )


def _storage(matrix: Matrix) -> Storage:
    return Storage(matrix.element, matrix.order)


def _packed_a(step: Step, depth: int) -> Storage:
    if step.a_in_panels:
        return Storage(step.a, "panels", step.tile.rows, step.group)
    # The extra cache line keeps a tile's rows in different cache sets.
    return Storage(step.a, "rows", pitch=depth * step.a.size + CACHE_LINE)


def _can_hold_sums(problem: Problem) -> bool:
    out, sums = problem.out.element, problem.sums
    same_bits = (out.is_float, out.bits, out.swapped) == (sums.is_float, sums.bits, False)
    return same_bits and problem.out.order == "lanes" and not problem.epilogue.adds_old


def _finisher(problem: Problem, isa: InstructionSet, sums_in_out: bool) -> Finisher | None:
    if sums_in_out and problem.bias is None and problem.epilogue == Epilogue(problem.epilogue.working):
        return None

    def along_rows(matrix: Matrix) -> Storage:
        return _storage(matrix._replace(k=0))

    bias = problem.bias and along_rows(problem.bias)
    return Finisher(isa.unit, problem.sums, problem.epilogue, along_rows(problem.out), bias)
