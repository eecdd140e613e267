"""The functions that exist only inside kernels. Their bodies are in `language.operations`."""

from typing import Annotated, Any, NoReturn

Constant = Annotated[Any, "tilemma.Constant"]
"""Annotates a kernel's parameter whose value is compiled in, so that it may size a tile."""


def _outside(name: str) -> NoReturn:
    raise TypeError(f"tm.{name} works only inside a @tm.kernel function, or a helper that one calls")


def ceil_div(a: int, b: int, /) -> int:
    """`a / b` rounded up: the number of tiles of size `b` that cover `a`. It works outside kernels too."""
    return -(-a // b)


def parallel(*extents: int) -> Any:
    """`for i, j in parallel(m, n):` runs the iterations, which must be independent, on the thread pool."""
    _outside("parallel")


def zeros(shape: Any, dtype: Any) -> Any:
    """A tile of zeros."""
    _outside("zeros")


def full(shape: Any, value: Any, dtype: Any) -> Any:
    """A tile of one value."""
    _outside("full")


def arange(count: int, /) -> Any:
    """The int32 tile 0, 1, …, of shape (1, count). Its `T` is a column."""
    _outside("arange")


def scratch(layout: Any, dtype: Any) -> Any:
    """A tensor of zeros to pack into, with a shape or a layout such as `tiled_mma.layout_b`."""
    _outside("scratch")


def exp(x: Any, /) -> Any:
    """Of each element of a tile."""
    _outside("exp")


def sqrt(x: Any, /) -> Any:
    """Of a number, or of each element of a tile."""
    _outside("sqrt")


def maximum(a: Any, b: Any, /) -> Any:
    """Element by element. NaN wins, as in NumPy."""
    _outside("maximum")


def minimum(a: Any, b: Any, /) -> Any:
    """Element by element. NaN wins, as in NumPy."""
    _outside("minimum")


def where(condition: Any, a: Any, b: Any, /) -> Any:
    """Element by element, `a` where the condition holds and else `b`."""
    _outside("where")


def take(table: Any, indices: Any, /) -> Any:
    """The entries of a 1-D tensor at a tile of indices, each from 0 to its length less one."""
    _outside("take")
