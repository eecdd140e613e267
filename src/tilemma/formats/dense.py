"""Plain arrays, and turning what a user passes into one without changing what it means."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def dense_array(given: object, name: str) -> Array:
    """`numpy.asarray`, which by itself drops a mask and wraps a sparse matrix as one object."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise ValueError(f"{name} cannot be read as an array: {error}") from None
    if isinstance(given, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0) or the like")
    if _holds_masked_rows(given, array.ndim):
        raise TypeError(f"{name} holds masked arrays, whose masks would be ignored; pass each one's filled(0)")
    if array.dtype == object and not isinstance(given, np.ndarray):
        raise TypeError(f"{name} is a {type(given).__name__}; it must be a dense array of numbers")
    return array


def _holds_masked_rows(given: object, dimensions: int) -> bool:
    if dimensions < 2 or not isinstance(given, list | tuple):
        return False
    return any(isinstance(part, np.ma.MaskedArray) or _holds_masked_rows(part, dimensions - 1) for part in given)
