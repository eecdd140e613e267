"""Prepared calls: the routine that suits some checked layouts, bound to the record that describes them."""

import math
from collections.abc import Callable
from functools import partial

from tilemma.formats.elements import Element
from tilemma.isa.base import InstructionSet
from tilemma.isa.generic import GENERIC
from tilemma.layout.layout import Layout, extents, reach
from tilemma.layout.slicing import split_strides
from tilemma.tile.atoms import CopyAtom, MmaAtom, transposed
from tilemma.tile.routines import (
    PACKING,
    PRODUCT,
    TRANSFER,
    FixedStrides,
    atom_step,
    compiled,
    packing_routine,
    product_routine,
    transfer_routine,
)
from tilemma.tile.tiled import TiledMma, TiledStore

Call = Callable[..., None]

# Below some microseconds of work, handing the GIL to another thread costs more than it frees.
_LONG_PRODUCT = 1 << 18  # multiply-adds
_LONG_TRANSFER = 1 << 15  # elements


def nested_strides(layout: Layout, first: int, second: int) -> tuple[int, ...] | None:
    """Return the strides of a matrix's layout as `((first, m), (second, n))`; None if it cannot be written so."""
    rows, columns = map(split_strides, layout.shape, layout.stride, (first, second))
    return rows + columns if rows and columns else None


def product_call(isa: InstructionSet, tiled: TiledMma, a: Layout, b: Layout) -> Call:
    """Return `call(sums, a, b)`, for layouts that have `nested_strides`."""
    atom, (m, n, _) = tiled.atom, tiled.atom_shape
    a_fixed, a_fields = _operand_strides("a", a, atom._a, atom.shape[0], atom._group)
    b_fixed, b_fields = _operand_strides("b", transposed(b), atom._b, atom.shape[1], atom._group)
    is_long = math.prod(tiled.shape) >= _LONG_PRODUCT
    record = PRODUCT.pack(is_long=is_long, m=m, n=n, depth=tiled.shape[2], **a_fields, **b_fields)
    return partial(
        compiled(product_routine, isa if _fills_steps(isa, atom) else GENERIC, atom, a_fixed, b_fixed), record
    )


def transfer_call(isa: InstructionSet, tiled: TiledStore, layout: Layout, *, is_store: bool) -> Call:
    """Return `call(sums, matrix)`, for a layout that has `nested_strides`."""
    atom, (m, n) = tiled.atom, tiled.atom_shape
    row, row_panel, column, column_panel = _byte_strides(layout, atom._sums, *atom.shape)
    is_long = math.prod(tiled.shape) >= _LONG_TRANSFER
    record = TRANSFER.pack(
        is_long=is_long, m=m, n=n, row=row, row_panel=row_panel, column=column, column_panel=column_panel
    )
    return partial(compiled(transfer_routine, isa, atom, column == atom._sums.size, is_store), record)


def packing_call(
    isa: InstructionSet, atom: CopyAtom, target: Layout, source: Layout
) -> Callable[..., bool | None] | None:
    """Return `call(target, source)`, or None unless `target` has the atom's panels and `source` plain strides."""
    size, (width, group) = atom._element.size, atom.shape[::-1] if atom._is_b else atom.shape
    if atom._is_b:
        target, source = transposed(target), transposed(source)
    packed, plain = nested_strides(target, width, group), nested_strides(source, 1, 1)
    if packed is None or plain is None:
        return None
    (outer, panel, inner, step), (extent, depth) = packed, extents(source)
    if outer != group or (group > 1 and inner != 1) or (depth > group and step != width * group):
        return None
    written, read = reach(target), reach(source)
    record = PACKING.pack(
        is_long=extent * depth >= _LONG_TRANSFER,
        extent=extent,
        depth=depth,
        outer=plain[1] * size,
        k=plain[3] * size,
        panel=panel * size,
        behind=(read.start - written.stop) * size,
        ahead=(read.stop - written.start) * size,
    )
    dense_axis = "k" if plain[3] == 1 else "outer" if plain[1] == 1 else ""
    return partial(compiled(packing_routine, isa, size, width, group, dense_axis), record)


def _fills_steps(isa: InstructionSet, atom: MmaAtom) -> bool:
    """Whether the step reads nothing beyond the atom. Another set's `best_atom` may be too narrow or too low."""
    step, (rows, columns, _) = atom_step(isa, atom), atom.shape
    tile, heights = step.tile_within(rows, columns), step.heights(rows)
    return columns % step.lanes == tile.columns % step.lanes == 0 and rows in heights and tile.rows in heights


def _byte_strides(layout: Layout, element: Element, first: int, second: int) -> list[int]:
    strides = nested_strides(layout, first, second)
    assert strides is not None
    return [stride * element.size for stride in strides]


def _operand_strides(
    name: str, layout: Layout, element: Element, width: int, group: int
) -> tuple[FixedStrides, dict[str, int]]:
    """Return the strides to compile in, which are those that allow vector loads, and the record's fields."""
    outer, panel, inner, step = _byte_strides(layout, element, width, group)
    size = element.size
    is_grouped = group == 1 or inner == size
    is_dense = outer == (group * size if is_grouped else size)
    own_step = width * group * size
    fixed = FixedStrides(
        outer if is_dense else None,
        size if is_grouped else None,
        own_step if is_grouped and is_dense and step == own_step else None,
    )
    return fixed, {f"{name}_outer": outer, f"{name}_panel": panel, f"{name}_inner": inner, f"{name}_step": step}
