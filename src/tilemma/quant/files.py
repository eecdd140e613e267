"""`save` and `load`: matrices and arrays as a versioned safetensors file. docs/files.md defines the format."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilemma.formats.dense import Array
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.quant.atomic import replacing
from tilemma.quant.container import Reader, Tensor, Writer, parse_object
from tilemma.quant.entries import Entry, QuantizedEntry

_VERSION = 1
_VERSION_KEY, _MATRICES_KEY = "tilemma.version", "tilemma.matrices"


def save(path: str | os.PathLike[str], matrices: Mapping[str, QuantizedMatrix | Array]) -> None:
    """Write quantised matrices and plain arrays to a safetensors file. On any error, `path` is left as it was."""
    if not isinstance(matrices, Mapping):
        raise TypeError(f"matrices is a {type(matrices).__name__}; it must be a dict such as {{'weight': q}}")
    values = dict(matrices)
    with creating(Path(path), {name: _entry_of(name, value) for name, value in values.items()}, {}) as write:
        for name, value in values.items():
            write(name, value)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read what `save` wrote, or any safetensors file as plain arrays. The results own their memory."""
    with opened(Path(path)) as source:
        return {name: source.read(name) for name in source.entries}


class Source:
    """A file whose every declaration has been checked, and whose data has not yet been read."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._path = path
        with _naming(path):
            self._reader = Reader(file)
            self.metadata = dict(self._reader.metadata)
            self.entries = _entries(self._reader.tensors, _take_descriptions(self.metadata))

    def read(self, name: str) -> Any:
        entry = self.entries[name]
        with _naming(self._path):
            if isinstance(entry, Tensor):
                return self._reader.read(name)
            parts = {part: self._reader.read(f"{name}.{part}") for part in entry.parts}
        with _naming(self._path, f"malformed matrix {name!r}: "):
            return entry.assembled(parts)


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    if path.exists() and not path.is_file():  # opening a pipe could wait for ever
        raise ValueError(f"cannot read {path}: not a regular file")
    with path.open("rb") as file:
        yield Source(file, path)


@contextmanager
def creating(
    path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, Any], None]]:
    """Yields a function to call once with each entry's name and value. The file appears when the block succeeds."""
    tensors: dict[str, Tensor] = {}
    for name, entry in entries.items():
        if isinstance(entry, Tensor):
            tensors[name] = entry
            continue
        for part, tensor in entry.parts.items():
            if (full_name := f"{name}.{part}") in entries:
                raise ValueError(f"the name {full_name!r} is needed for the {part} of {name!r}; rename one of them")
            tensors[full_name] = tensor
    described = {name: entry.to_json() for name, entry in entries.items() if isinstance(entry, QuantizedEntry)}
    ours = {_VERSION_KEY: str(_VERSION), _MATRICES_KEY: json.dumps(described, separators=(",", ":"))}
    with replacing(path) as file:
        writer = Writer(file, tensors, {**metadata, **ours})

        def write(name: str, value: Any) -> None:
            entry = entries[name]
            if isinstance(entry, Tensor):
                writer.write(name, np.asarray(value))
            else:
                for part, array in entry.taken_apart(value).items():
                    writer.write(f"{name}.{part}", array)

        yield write


def _entry_of(name: object, value: object) -> Entry:
    if not isinstance(name, str):
        raise TypeError(f"matrices has the key {name!r}; every key must be a string")
    if isinstance(value, QuantizedMatrix):
        return QuantizedEntry.of(value)
    if isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value):
        return Tensor.of(np.asarray(value), name)
    hint = "; save the matrix from before packing" if hasattr(value, "unpack") else ""
    raise TypeError(f"{name!r} is a {type(value).__name__}; it must be a QuantizedMatrix or a plain NumPy array{hint}")


def _take_descriptions(metadata: dict[str, str]) -> dict[str, Any]:
    """Remove our own keys from a file's metadata, and return what they say of its quantised matrices."""
    version, matrices = metadata.pop(_VERSION_KEY, None), metadata.pop(_MATRICES_KEY, None)
    if version is None and matrices is None:
        return {}
    if version is not None and version.isdecimal() and int(version) > _VERSION:
        raise ValueError(f"its format is version {version}, newer than the {_VERSION} known here; upgrade tilemma")
    if version != str(_VERSION):
        raise ValueError(f"malformed header: {_VERSION_KEY} is {version!r}; it must be '{_VERSION}'")
    return parse_object(matrices or "", _MATRICES_KEY)


def _entries(tensors: Mapping[str, Tensor], descriptions: Mapping[str, Any]) -> dict[str, Entry]:
    """In the header's order, with each matrix in place of its parts."""
    owners: dict[str, tuple[str, Entry]] = {}
    for name, description in descriptions.items():
        try:
            entry = QuantizedEntry.from_json(description, tensors.get(f"{name}.scales"))
            for part, tensor in entry.parts.items():
                if (found := tensors.get(f"{name}.{part}", "missing")) != tensor:
                    raise ValueError(f"its {part} are {found}; its shape and format need {tensor}")
                owners[f"{name}.{part}"] = name, entry
            if name in tensors:
                raise ValueError("a plain tensor has the same name")
        except ValueError as error:
            raise ValueError(f"malformed matrix {name!r}: {error}") from None
    return dict(owners.get(name, (name, tensor)) for name, tensor in tensors.items())


@contextmanager
def _naming(path: Path, subject: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {subject}{error}") from None
