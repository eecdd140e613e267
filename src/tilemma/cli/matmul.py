"""`tilemma matmul`: a product of .npy files."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tilemma as tm
from tilemma.cli.files import read_npy
from tilemma.cli.options import IsaOption, forced_isa, parse_dtype, parse_number
from tilemma.cli.terminal import one_line
from tilemma.quant.atomic import replacing


def matmul(
    a: Annotated[Path, typer.Argument(metavar="A.npy", help="The left operand.")],
    b: Annotated[Path, typer.Argument(metavar="B.npy", help="The right operand.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="C.npy", help="Where to write the result.")],
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="The result's dtype.")] = None,
    alpha: Annotated[str, typer.Option(metavar="NUMBER", help="Scale the product.")] = "1",
    bias: Annotated[Path | None, typer.Option(metavar="BIAS.npy", help="Add this, broadcast to the result.")] = None,
    activation: Annotated[str | None, typer.Option(metavar="NAME", help="relu, gelu, gelu_tanh or silu.")] = None,
    raw_dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="The dtype of inputs saved as untyped bytes, such as bfloat16.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use at most this many threads.")] = None,
    isa: IsaOption = None,
) -> None:
    """Compute activation(alpha * A @ B + bias) from .npy files."""
    raw = None if raw_dtype is None else parse_dtype(raw_dtype, "--raw-dtype")
    options: dict[str, Any] = {
        "dtype": None if dtype is None else parse_dtype(dtype, "--dtype"),
        "alpha": parse_number(alpha, "--alpha"),
        "bias": None if bias is None else read_npy(bias, raw),
        "activation": activation,
        "threads": threads,
    }
    left, right = read_npy(a, raw), read_npy(b, raw)
    with forced_isa(isa), replacing(output) as file:
        result = np.asarray(tm.matmul(left, right, **options))
        np.save(file, result, allow_pickle=False)
    print(one_line(f"{output}: {result.dtype} {result.shape}"))
