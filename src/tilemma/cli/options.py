"""Options that several commands share, and the parsing of their values."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

import numpy as np
import typer

import tilemma as tm
from tilemma.bench.suite import DTYPE_NAMES

IsaOption = Annotated[str | None, typer.Option(metavar="NAME", help="Use this instruction set; see `tilemma info`.")]


def forced_isa(name: str | None) -> AbstractContextManager[object]:
    return nullcontext() if name is None else tm.use_isa(name)


def parse_dtype(name: str, option: str) -> np.dtype[Any]:
    name = DTYPE_NAMES.get(name, name)
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  Slow to import; it teaches NumPy these names.
    try:
        return np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise typer.BadParameter(f"{name!r} is not a dtype; try float32 or bfloat16", param_hint=option) from None


def parse_number(text: str, option: str) -> int | float:
    """An int where the text is one, since an integer product takes only an integer scale."""
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number", param_hint=option) from None
