"""Shapes, strides and layouts."""

from tilemma.layout.layout import Layout, cosize, make_layout, size
from tilemma.layout.tuples import Int, Underscore, make_coord, make_shape, make_stride

__all__ = ["Int", "Layout", "Underscore", "cosize", "make_coord", "make_layout", "make_shape", "make_stride", "size"]
