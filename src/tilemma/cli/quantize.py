"""`tilemma quantize`: a checkpoint's weights, a tensor at a time."""

import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import Progress

import tilemma as tm
from tilemma.cli.options import IsaOption, forced_isa
from tilemma.cli.terminal import one_line
from tilemma.formats.dense import Array
from tilemma.formats.quantized import Group, checked_group, format_of
from tilemma.quant.container import Tensor
from tilemma.quant.entries import Entry, QuantizedEntry
from tilemma.quant.files import creating, opened

_WEIGHT_TYPES = ("F64", "F32", "F16", "BF16")  # float8 weights mean nothing without their own scales
_ELEMENTS_AT_ONCE = 1 << 20


def quantize(
    model: Annotated[Path, typer.Argument(metavar="MODEL.safetensors", help="A checkpoint with (N, K) weights.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.safetensors", help="Where to write.")],
    format_: Annotated[
        str, typer.Option("--format", metavar="NAME", help="int8, int4, uint4, nf4, fp8_e4m3, mxfp8 or mxfp4.")
    ] = "int4",
    group: Annotated[
        str, typer.Option(metavar="SIZE", help="Weights to a scale: a number, -1 for a row, or a block as 128x128.")
    ] = "32",
    keep: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these as they are, as in '*embed*'. Repeatable.")
    ] = None,
    isa: IsaOption = None,
) -> None:
    """Quantise every 2-D float tensor of a safetensors file, and keep the rest."""
    size = _parse_group(group)
    _planned((1, 1), format_, size)  # checks the options, even for a file with no weights
    with forced_isa(isa), opened(model) as source:
        for pattern in keep or ():
            if not any(fnmatchcase(name, pattern) for name in source.entries):
                raise typer.BadParameter(f"no tensor's name matches {pattern!r}", param_hint="--keep")
        planned = {
            name: _planned((entry.shape[0], entry.shape[1]), format_, size)
            for name, entry in source.entries.items()
            if _is_weight(entry) and not any(fnmatchcase(name, pattern) for pattern in keep or ())
        }
        errors = {}
        console = Console(stderr=True)
        with (
            creating(output, source.entries | planned, source.metadata) as write,
            Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            task = progress.add_task("Quantising", total=sum(entry.nbytes for entry in source.entries.values()))
            for name, entry in source.entries.items():
                value = source.read(name)
                if name in planned:
                    value, errors[name] = _quantized(value, name, format_, size)
                write(name, value)
                del value  # before the next is read
                progress.advance(task, entry.nbytes)
    _report(source.entries, source.entries | planned, errors, output)


def _parse_group(text: str) -> Group:
    try:
        rows, cross, columns = text.lower().partition("x")
        return (int(rows), int(columns)) if cross else int(rows)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a size; try 32, -1 or 128x128", param_hint="--group") from None


def _planned(shape: tuple[int, int], format_: str, group: Group) -> QuantizedEntry:
    return QuantizedEntry(format_, shape, checked_group(group, format_of(format_), shape, 1), 1)


def _is_weight(entry: Entry) -> bool:
    return isinstance(entry, Tensor) and entry.type in _WEIGHT_TYPES and len(entry.shape) == 2 and entry.nbytes > 0


def _quantized(weight: Array, name: str, format_: str, group: Group) -> tuple[tm.QuantizedMatrix, float]:
    """The matrix, and the norm of its error over the weight's."""
    try:
        matrix = tm.quantize(weight, format_, group=group, axis=1)
    except ValueError as error:
        raise ValueError(f"cannot quantise {name!r}: {error}; --keep would leave it as it is") from None
    exact, rounded = weight.reshape(-1), matrix.dequantize().reshape(-1)
    signal = noise = 0.0
    for start in range(0, exact.size, _ELEMENTS_AT_ONCE):
        part = exact[start : start + _ELEMENTS_AT_ONCE].astype(np.float64)
        signal += float(np.square(part).sum())
        noise += float(np.square(part - rounded[start : start + _ELEMENTS_AT_ONCE]).sum())
    return matrix, math.sqrt(noise / signal) if signal else 0.0


def _report(before: dict[str, Entry], after: dict[str, Entry], errors: dict[str, float], output: Path) -> None:
    """Plain lines with the name last, so that a name of any length is printed whole."""
    rows = [("shape", "from", "to", "bytes before", "bytes after", "error", "tensor")]
    for name, old in before.items():
        new = after[name]
        shape = "x".join(map(str, old.shape)) or "scalar"
        to, error = (_kind(new), f"{errors[name]:.2%}") if name in errors else ("kept", "-")
        rows.append((shape, _kind(old), to, f"{old.nbytes:,}", f"{new.nbytes:,}", error, one_line(name)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, name in rows:
        print(*(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)), name, sep="  ")
    old_bytes, new_bytes = (sum(entry.nbytes for entry in entries.values()) for entries in (before, after))
    print(one_line(f"{output}: {len(errors)} of {len(before)} tensors quantised, {old_bytes:,} to {new_bytes:,} bytes"))


def _kind(entry: Entry) -> str:
    return entry.type.lower() if isinstance(entry, Tensor) else entry.to_json()["format"]
