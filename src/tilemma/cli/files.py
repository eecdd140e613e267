"""Reading .npy files without running anything in them."""

import tokenize
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read_npy(path: Path, raw_dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """Map a .npy file. `raw_dtype` says what its elements are if the file calls them plain bytes."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot read {path}: not a regular file")
    try:
        # Unlike numpy.load, this has no path that unpickles. A header's absurd shape would overflow with a warning.
        with np.errstate(over="raise"):
            array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, ArithmeticError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"cannot read {path}: not a complete .npy file of numbers ({error})") from error
    if array.dtype.type is not np.void or array.dtype.names is not None:
        return array
    if raw_dtype is None:
        raise TypeError(
            f"{path} holds untyped {array.itemsize}-byte elements, which is how numpy.save writes bfloat16 and float8; "
            "say which with --raw-dtype, as in --raw-dtype bfloat16"
        )
    if raw_dtype.itemsize != array.itemsize:
        raise TypeError(f"{path} holds {array.itemsize}-byte elements, which cannot be --raw-dtype {raw_dtype}")
    return array.view(raw_dtype)
