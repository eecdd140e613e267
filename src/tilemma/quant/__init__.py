"""Quantising matrices, and reading and writing quantised ones."""
