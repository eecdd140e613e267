"""Atoms: the smallest tiles that `mma` and `store` work in, as data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemma.formats.elements import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32, Element, dtype_named
from tilemma.layout.layout import Layout


@dataclass(frozen=True, repr=False)
class StoreAtom:
    """Writes a tile of sums, `shape` = (m, n), whose one type is in `dtypes`."""

    name: str
    shape: tuple[int, int]
    _sums: Element

    @property
    def dtypes(self) -> tuple[np.dtype[Any]]:
        return (dtype_named(self._sums),)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class MmaAtom:
    """A product of `shape` = (m, n, k). `dtypes` are A's, B's and C's; `store` is the atom that writes its result."""

    name: str
    shape: tuple[int, int, int]
    store: StoreAtom
    _a: Element
    _b: Element
    _group: int  # consecutive k that lie together in the atom's own layouts

    @property
    def dtypes(self) -> tuple[np.dtype[Any], np.dtype[Any], np.dtype[Any]]:
        return dtype_named(self._a), dtype_named(self._b), *self.store.dtypes

    @property
    def layout_a(self) -> Layout:
        """The layout in which A is read fastest."""
        return panel_layout(self.shape[0], 1, self.shape[2], self._group)

    @property
    def layout_b(self) -> Layout:
        """The layout in which B is read fastest."""
        return transposed(panel_layout(self.shape[1], 1, self.shape[2], self._group))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Ops:
    """KUPL's tag around an atom. A bare atom does wherever this does."""

    atom: MmaAtom | StoreAtom

    def __post_init__(self) -> None:
        if not isinstance(self.atom, MmaAtom | StoreAtom):
            raise TypeError(f"Ops takes an atom such as MMA_32x16x1_F64F64F64 or STORE_32x16_F64, got {self.atom!r}")


def panel_layout(width: int, panels: int, depth: int, group: int) -> Layout:
    """Return the (outer, k) layout of consecutive panels, in which each outer position holds `group` k together."""
    outer = (width, group) if panels == 1 else ((width, panels), (group, width * depth))
    k = (depth, width) if group == 1 else ((group, depth // group), (1, width * group))
    return Layout((outer[0], k[0]), (outer[1], k[1]))


def transposed(layout: Layout) -> Layout:
    return Layout(layout.shape[::-1], layout.stride[::-1])


STORE_32x16_F64 = StoreAtom("STORE_32x16_F64", (32, 16), FLOAT64)
STORE_16x64_F32 = StoreAtom("STORE_16x64_F32", (16, 64), FLOAT32)
STORE_16x64_INT32 = StoreAtom("STORE_16x64_INT32", (16, 64), INT32)
STORE_32x32_INT32 = StoreAtom("STORE_32x32_INT32", (32, 32), INT32)

MMA_32x16x1_F64F64F64 = MmaAtom("MMA_32x16x1_F64F64F64", (32, 16, 1), STORE_32x16_F64, FLOAT64, FLOAT64, 1)
MMA_32x16x512_F64F64F64 = MmaAtom("MMA_32x16x512_F64F64F64", (32, 16, 512), STORE_32x16_F64, FLOAT64, FLOAT64, 1)
MMA_16x64x2_BF16BF16F32 = MmaAtom("MMA_16x64x2_BF16BF16F32", (16, 64, 2), STORE_16x64_F32, BFLOAT16, BFLOAT16, 2)
MMA_16x64x1_BF16BF16F32 = MmaAtom("MMA_16x64x1_BF16BF16F32", (16, 64, 1), STORE_16x64_F32, BFLOAT16, BFLOAT16, 1)
MMA_16x64x4_INT8INT8INT32 = MmaAtom("MMA_16x64x4_INT8INT8INT32", (16, 64, 4), STORE_16x64_INT32, INT8, INT8, 4)
MMA_32x32x4_INT8INT8INT32 = MmaAtom("MMA_32x32x4_INT8INT8INT32", (32, 32, 4), STORE_32x32_INT32, INT8, INT8, 4)
