"""The ways to walk a product, and which suits a problem. Nothing here knows the thread count.

All of them run the same driver and emitters, and differ in what is packed, how the lanes run and how K is blocked.
"""

import os
from typing import NamedTuple

from tilemma.codegen.copy import CACHE_LINE
from tilemma.codegen.mma import Schedule
from tilemma.gemm.problem import Matrix, Problem
from tilemma.gemm.routines import Kernel, Packer, Storage, storage_of
from tilemma.gemm.sizes import even_share, power_of_two_below
from tilemma.isa.base import InstructionSet, Step, Tile
from tilemma.runtime.cpu import Caches

E = lambda n, d: int(os.environ.get(n, d))
DEPTH_MULTIPLE = 64  # of every block of K, so that none ends inside a step, a stored group or a packer's vector
_BLOCK_DEPTH_BYTES = 2048  # of each of A's rows: a tile's rows then fill under half of the first-level cache
_STRIP_TILES = 8
_TINY, _LARGE_STACK = 8, 256  # exact-size code is compiled only for at least this many matrices, this small


class Method(NamedTuple):
    strategy: str
    kernel: Kernel
    pack_a: Packer | None
    pack_b: Packer | None
    depth: int
    most_columns: int
    strip_rows: int
    revisits_sums: bool = False  # so often that they need scratch memory, whose rows never share cache sets


def oriented(problem: Problem, isa: InstructionSet) -> Problem:
    """The problem or its transpose: the thin side becomes the rows, and otherwise `out` is written along its rows."""
    if problem.b.is_packed:
        return problem
    lanes = isa.unit.nbytes // problem.sums.size

    def is_thin(side: Problem) -> bool:
        """Whether streaming B pays even if `out` must then be written across its rows."""
        most_rows = {"lanes": 2 * lanes, "depth": lanes // 2}.get(side.b.order, 0)
        return side.rows <= most_rows and side.columns >= 4 * side.rows and side.depth >= 4 * lanes

    turned = problem.transposed
    if is_thin(problem) != is_thin(turned):
        return problem if is_thin(problem) else turned
    return turned if problem.out.order == "depth" and problem.columns > 1 else problem


def choose(problem: Problem, isa: InstructionSet, caches: Caches) -> Method:
    a, b, rows = problem.a, problem.b, problem.rows
    lanewise = isa.step_for(a.element, b.element, problem.sums, lanewise=True)
    if problem.items >= _LARGE_STACK and max(rows, problem.columns, problem.depth) <= _TINY and problem.sums_fit_out:
        return _tiny_stack(problem, lanewise)
    step = next(s for s in isa.steps_for(a.element, b.element, problem.sums) if s.pays_for(*problem[:3]))
    is_few = rows <= E("FEW", 24) and not step.is_matrix_unit
    if b.is_packed:
        if _can_read_panels(b, step) and is_few:
            return _few_rows(problem, isa, step, caches)
    elif b.order == "depth":
        vector_depth = lanewise.lanes * lanewise.group
        if is_few and problem.depth >= vector_depth * min(2 * rows, E("DOTK", 16)):
            return _dots(problem, isa, lanewise, caches)
    elif b.order == "lanes" and not step.is_matrix_unit:
        if _span(b, problem) <= E("SPAN", 2) * caches.l1:
            if _is_ready(b, lanewise.b, lanewise) or rows <= lanewise.tile.rows:
                return _small(problem, isa, lanewise, caches)
        elif is_few:
            return _few_rows(problem, isa, lanewise, caches)
    return _blocked(problem, isa, step, caches)


def _blocked(problem: Problem, isa: InstructionSet, step: Step, caches: Caches) -> Method:
    """A packed block of B fills half of the second-level cache, and strips of A sweep past it."""
    most_depth = E("KCB", _BLOCK_DEPTH_BYTES) // step.a.size
    depth = even_share(problem.depth, most_depth, DEPTH_MULTIPLE)
    panels = Storage(step.b, "panels", step.tile.columns, step.group)
    b = storage_of(problem.b)
    pack_b = None if b == panels else Packer(isa.unit, "b", b, panels)
    pack_a = _a_packer(problem, isa, step, most_depth, caches)
    schedule = Schedule(step, step.tile, unroll=E("U", step.unroll), prefetch_result=bool(E("PFC", 1)), prefetch_a=bool(E("PFA", 1)),
        prefetch_b=(0, E("PFB", 0)) if E("PFB", 0) else None, columns_outermost=bool(E("CO", 0)))
    kernel = Kernel(schedule, pack_a.target if pack_a else storage_of(problem.a), panels, bool(pack_b), b.order in ('lanes', 'depth') and bool(E('LA', 1)))
    most_columns = E("BB", caches.l2 // 2048) * 1024 // (depth * step.b.size)
    return Method("blocked", kernel, pack_a, pack_b, depth, most_columns, E("ST", _STRIP_TILES) * step.tile.rows, E("BSO", 0))


def _small(problem: Problem, isa: InstructionSet, step: Step, caches: Caches) -> Method:
    """B is read where it lies, since all of it stays in cache."""
    most_depth = _BLOCK_DEPTH_BYTES // step.a.size
    pack_a = _a_packer(problem, isa, step, most_depth, caches, in_panels=False)
    schedule = Schedule(step, _low_tile(problem.rows, step), unroll=min(step.unroll, E("U", 4)))
    kernel = Kernel(schedule, pack_a.target if pack_a else storage_of(problem.a), storage_of(problem.b))
    depth = even_share(problem.depth, most_depth, DEPTH_MULTIPLE)
    return Method("small", kernel, pack_a, None, depth, caches.l1, _STRIP_TILES * step.tile.rows)


def _few_rows(problem: Problem, isa: InstructionSet, step: Step, caches: Caches) -> Method:
    """B is read once, in the order that it is stored, with the lanes along its rows or panels."""
    b, tile = problem.b, _low_tile(problem.rows, step)
    if b.is_packed:
        most_depth = E("KCB", 8192) // step.a.size
        depth = even_share(problem.depth, most_depth, DEPTH_MULTIPLE)
        ahead = (E("PFN", 0) * tile.columns, E("PFB", 64))
        most_columns = 4 * caches.l2 // (problem.depth * b.element.size + 1)
    else:
        # A few of B's rows at a time are swept from end to end, while the sums wait in cache.
        most_depth, depth = DEPTH_MULTIPLE, E("KC", 16)
        ahead = (E("PFN", 256) // b.element.size, E("PFB", 0))
        most_columns = E("BB", caches.l2 // 4096) * 1024 // (max(problem.rows, 4) * step.sums.size)
    pack_a = None if _is_ready(problem.a, step.a, step) else _rows_packer(problem, isa, step, most_depth)
    schedule = Schedule(step, tile, columns_outermost=True, unroll=E("U", 2), prefetch_b=ahead if any(ahead) else None, locality=E('LOC', 2))
    kernel = Kernel(schedule, pack_a.target if pack_a else storage_of(problem.a), storage_of(b))
    return Method("few rows", kernel, pack_a, None, depth, most_columns, max(problem.rows, 1), problem.rows > 1 and not b.is_packed and E("SO", 1))


def _dots(problem: Problem, isa: InstructionSet, step: Step, caches: Caches) -> Method:
    """B is read once, a few columns at a time, with the lanes along K."""
    rows = 1 if problem.rows == 1 else E("TR", 3)
    tile = Tile(rows, E("TC", power_of_two_below(min((step.unit.registers - rows - 1) // rows, 8))))
    most_depth = E("KCB", 16384) // step.a.size
    depth = even_share(problem.depth, most_depth, DEPTH_MULTIPLE)
    is_ready = problem.a.order == "depth" and problem.a.element == step.a
    pack_a = None if is_ready else _rows_packer(problem, isa, step, most_depth)
    unroll = max(CACHE_LINE // (step.lanes * step.group * problem.b.element.size), 1)
    ahead = (E("PFN", 1) * tile.columns, E("PFB", 0))
    schedule = Schedule(step, tile, "k", columns_outermost=True, unroll=min(unroll, 4), prefetch_b=ahead if any(ahead) else None, locality=E('LOC', 2))
    kernel = Kernel(schedule, pack_a.target if pack_a else storage_of(problem.a), storage_of(problem.b))
    most_columns = 4 * caches.l2 // (depth * problem.b.element.size)
    return Method("dot products", kernel, pack_a, None, depth, most_columns, max(problem.rows, 1))


def _tiny_stack(problem: Problem, step: Step) -> Method:
    """One kernel, compiled for exactly this size, loops over the stack."""
    rows, columns, depth = problem[:3]
    vectors = min(-(-columns // step.lanes), step.tile.columns // step.lanes)
    tile = Tile(even_share(rows, step.tile.rows, 1), max(vectors, 1) * step.lanes)
    schedule = Schedule(step, tile, unroll=max(depth // step.group, 1))
    kernel = Kernel(schedule, storage_of(problem.a), storage_of(problem.b), shape=(rows, columns, depth))
    return Method("tiny stack", kernel, None, None, DEPTH_MULTIPLE, DEPTH_MULTIPLE, _TINY)


def _low_tile(rows: int, step: Step) -> Tile:
    """One or two rows need a wider tile, for enough sums to hide the instruction's latency."""
    if not 1 <= rows <= 2:
        return step.tile
    widening = power_of_two_below(max(E("LV", 8) * step.lanes // (rows * step.tile.columns), 1))
    return Tile(rows, widening * step.tile.columns)


def _span(matrix: Matrix, problem: Problem) -> int:
    """The bytes that a walk along K passes over. While they are few, no two of its lines evict each other."""
    return problem.depth * abs(matrix.k)


def _is_ready(matrix: Matrix, element: object, step: Step) -> bool:
    """Whether the step can load this operand with no decoding or interleaving."""
    return matrix.element == element and (step.group == 1 or matrix.order == "depth")


def _can_read_panels(b: Matrix, step: Step) -> bool:
    return (b.panel, b.group) == (step.tile.columns, step.group)


def _a_packer(
    problem: Problem, isa: InstructionSet, step: Step, depth: int, caches: Caches, *, in_panels: bool = True
) -> Packer | None:
    a = problem.a
    if step.a_in_panels and in_panels:
        return Packer(isa.unit, "a", storage_of(a), Storage(step.a, "panels", step.tile.rows, step.group))
    if _is_ready(a, step.a, step) and (a.order == "depth" or _span(a, problem) <= E("ASPAN", 2) * caches.l1) and E("DIRECT", 1):
        return None
    return _rows_packer(problem, isa, step, depth)


def _rows_packer(problem: Problem, isa: InstructionSet, step: Step, depth: int) -> Packer:
    # The extra cache line keeps a tile's rows in different cache sets.
    return Packer(isa.unit, "a", storage_of(problem.a), Storage(step.a, "rows", pitch=depth * step.a.size + CACHE_LINE))
