"""Offset arithmetic shared by Python-side layouts and generated code."""

from typing import Any


def offset(coord: Any, shape: Any, stride: Any) -> Any:
    """Return the offset of `coord` under `shape:stride`, without checking anything.

    Each argument is a leaf or a nested tuple of leaves. Leaves meet only `+ * // %`, so IR values serve as well as
    ints. A single index into a nested mode is split with the first sub-index fastest; the last sub-mode takes the
    whole quotient, and its extent is never read.
    """
    if not isinstance(stride, tuple):
        return coord * stride
    if not stride:
        return 0
    parts = coord if isinstance(coord, tuple) else split_index(coord, shape)
    total = offset(parts[0], shape[0], stride[0])
    for mode in range(1, len(stride)):
        total = total + offset(parts[mode], shape[mode], stride[mode])
    return total


def split_index(index: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return one index for each mode of a non-empty `shape`, the first varying fastest."""
    parts = []
    for mode in shape[:-1]:
        extent = product(mode)
        parts.append(index % extent)
        index = index // extent
    return (*parts, index)


def product(shape: Any) -> Any:
    """Return the product of every leaf of `shape`."""
    if not isinstance(shape, tuple):
        return shape
    if not shape:
        return 1
    total = product(shape[0])
    for mode in shape[1:]:
        total = total * product(mode)
    return total
