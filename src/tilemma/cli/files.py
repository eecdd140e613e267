"""Reading .npy files without running anything in them, and writing files all or nothing."""

import errno
import os
import secrets
import shutil
import tokenize
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds. An unwritable path fails on entry."""
    target = Path(os.path.realpath(path))  # Write through a link rather than over it.
    draft = target.with_name(f".tilemma-{secrets.token_hex(8)}.tmp") if target.name else target
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "not a regular file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        file = draft.open("xb")
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
