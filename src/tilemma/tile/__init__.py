"""Tensors, atoms and the tiled operations on them."""

from tilemma.layout import Int, Layout, make_layout, make_shape, make_stride
from tilemma.tile.atoms import Ops
from tilemma.tile.operations import mma, store
from tilemma.tile.tensor import Tensor, make_tensor
from tilemma.tile.tiled import make_tiled_mma, make_tiled_store

__all__ = [
    "Int",
    "Layout",
    "Ops",
    "Tensor",
    "make_layout",
    "make_shape",
    "make_stride",
    "make_tensor",
    "make_tiled_mma",
    "make_tiled_store",
    "mma",
    "store",
]
