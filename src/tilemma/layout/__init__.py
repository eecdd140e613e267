"""Shapes, strides and layouts."""
