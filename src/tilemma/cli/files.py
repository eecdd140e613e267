"""Reading an operand from a .npy file, or as `file:name` from a file of many, without running anything in either."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tilemma.formats.dense import Array
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.quant.files import opened
from tilemma.quant.gguf import from_gguf

# NumPy, zipfile and gguf let out whatever a damaged file first trips over.
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    SyntaxError,
    EOFError,
    RuntimeError,
    OSError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_SAFETENSORS_HEADER = 8  # where its JSON starts


def read_operand(text: str, raw_dtype: np.dtype[Any] | None) -> Array | QuantizedMatrix:
    """Read `file` or `file:name`. `raw_dtype` says what the elements are if NumPy saved them as plain bytes."""
    path, name = _split(text)
    start = _first_bytes(path)
    if start.startswith(b"GGUF"):
        return _read_gguf(path, name)
    if start[_SAFETENSORS_HEADER:] == b"{":
        return _read_safetensors(path, name)
    if start.startswith(b"PK"):
        return _typed(_read_npz(path, name), text, raw_dtype)
    if not start.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError(f"cannot read {path}: not a .npy, .npz, safetensors or GGUF file")
    if name is not None:
        raise ValueError(f"{path} is a .npy file, whose one array has no name; leave out ':{name}'")
    with _parsing(path, ".npy file of numbers"):  # unlike numpy.load, this has no path that unpickles
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    return _typed(array, text, raw_dtype)


def _split(text: str) -> tuple[Path, str | None]:
    """Paths and names may both hold colons, so the file is the longest start of `text` that exists."""
    drive = len(os.path.splitdrive(text)[0])
    for end in range(len(text), drive, -1):
        # Unlike Path.exists, this says no to a name that is too long for a file.
        if text[end : end + 1] in ("", ":") and os.path.exists(text[:end]):  # noqa: PTH110
            return Path(text[:end]), text[end + 1 :] if end < len(text) else None
    return Path(text), None


def _first_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():  # opening a pipe could wait for ever
            raise ValueError(f"cannot read {path}: not a regular file")
        with path.open("rb") as file:
            return file.read(_SAFETENSORS_HEADER + 1)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error


def _read_npz(path: Path, name: str | None) -> Array:
    with _parsing(path, ".npz file"):
        archive = zipfile.ZipFile(path)
    with archive:
        members = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        if not members:
            raise ValueError(f"cannot read {path}: a zip file with no arrays; save a PyTorch model as safetensors")
        member = _chosen(path, name, members) + ".npy"
        with _parsing(path, ".npz file of numbers"), archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _read_safetensors(path: Path, name: str | None) -> Array | QuantizedMatrix:
    with opened(path) as source:
        operand: Array | QuantizedMatrix = source.read(_chosen(path, name, source.entries))
    return operand


def _read_gguf(path: Path, name: str | None) -> Array | QuantizedMatrix:
    try:
        import gguf
    except ModuleNotFoundError:
        raise RuntimeError(f"reading {path} needs the gguf package (the gguf extra): pip install gguf") from None
    with _parsing(path, "GGUF file"):
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    tensor = tensors[_chosen(path, name, tensors)]
    if len(tensor.shape) > 2:
        raise ValueError(f"{path}:{name} has {len(tensor.shape)} dimensions; a GGUF tensor here may have one or two")
    operand: Array | QuantizedMatrix = from_gguf(tensor)
    return operand


def _chosen(path: Path, name: str | None, names: Collection[str]) -> str:
    if name is not None and name in names:
        return name
    fault = f"name a tensor, as {path}:NAME" if name is None else f"{path} has no tensor {name!r}"
    raise ValueError(f"{fault}; it holds {', '.join(names) or 'none'}")


@contextmanager
def _parsing(path: Path, kind: str) -> Iterator[None]:
    try:
        with np.errstate(over="raise"):  # a header's absurd shape would overflow with a warning
            yield
    except _DAMAGE as error:
        raise ValueError(f"cannot read {path}: not a complete {kind} ({error})") from error


def _typed(array: Array, source: str, raw_dtype: np.dtype[Any] | None) -> Array:
    if array.dtype.type is not np.void or array.dtype.names is not None:
        return array
    if raw_dtype is None:
        raise TypeError(
            f"{source} holds untyped {array.itemsize}-byte elements, which is how numpy.save writes bfloat16 and "
            "float8; say which with --raw-dtype, as in --raw-dtype bfloat16"
        )
    if raw_dtype.itemsize != array.itemsize:
        raise TypeError(f"{source} holds {array.itemsize}-byte elements, which cannot be --raw-dtype {raw_dtype}")
    return array.view(raw_dtype)
