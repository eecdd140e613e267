"""Prepared calls: the routine that suits some checked layouts, bound to the record that describes them."""

import math
from collections.abc import Callable
from functools import partial

from tilemma.formats.elements import Element
from tilemma.isa.base import InstructionSet
from tilemma.layout.layout import Layout
from tilemma.layout.slicing import split_strides
from tilemma.tile.atoms import transposed
from tilemma.tile.routines import PRODUCT, TRANSFER, FixedStrides, compiled, product_routine, transfer_routine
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
    return partial(compiled(product_routine, isa, atom, a_fixed, b_fixed), record)


def transfer_call(isa: InstructionSet, tiled: TiledStore, layout: Layout, *, is_store: bool) -> Call:
    """Return `call(sums, matrix)`, for a layout that has `nested_strides`."""
    atom, (m, n) = tiled.atom, tiled.atom_shape
    row, row_panel, column, column_panel = _byte_strides(layout, atom._sums, *atom.shape)
    is_long = math.prod(tiled.shape) >= _LONG_TRANSFER
    record = TRANSFER.pack(
        is_long=is_long, m=m, n=n, row=row, row_panel=row_panel, column=column, column_panel=column_panel
    )
    return partial(compiled(transfer_routine, isa, atom, column == atom._sums.size, is_store), record)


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
