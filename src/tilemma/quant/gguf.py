"""Tensors of a GGUF file, as operands that read the file's mapping."""

from typing import Any

import numpy as np

from tilemma.formats.dense import Array
from tilemma.formats.elements import dtype_named
from tilemma.formats.gguf import GGUF_RECORDS
from tilemma.gemm.quantized import QuantizedMatrix

_PLAIN_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def from_gguf(tensor: Any) -> Any:
    """A `gguf.ReaderTensor` as an operand of `matmul`, with no copy.

    A 2-D tensor comes back `(K, N)`, so that `x @ w` is its layer: a `QuantizedMatrix`, or an array if its type is
    plain. A 3-D tensor is a list of those, and a 1-D one an array.
    """
    try:
        name, type_name, data = tensor.name, tensor.tensor_type.name, np.asarray(tensor.data)
        is_native = tensor.shape.dtype.isnative
        shape = tuple(reversed(tensor.shape.tolist()))  # the file lists K first
    except AttributeError:
        raise TypeError(
            f"tensor is a {type(tensor).__name__}; it must be one of gguf.GGUFReader(path).tensors"
        ) from None
    if type_name not in GGUF_RECORDS and type_name not in _PLAIN_TYPES:
        known = ", ".join([*GGUF_RECORDS, *_PLAIN_TYPES])
        raise ValueError(f"tensor {name!r} has the GGUF type {type_name}; the supported ones are {known}")
    if not is_native:
        raise ValueError(f"tensor {name!r} is from a big-endian file; convert that with gguf-convert-endian")
    if not shape:
        raise ValueError(f"tensor {name!r} has no dimensions; it needs at least one")
    *outer, depth = shape
    if type_name in _PLAIN_TYPES:
        dtype = dtype_named(_PLAIN_TYPES[type_name])
        rows = _rows_of_bytes(data, outer, depth * dtype.itemsize, name).view(dtype)
    else:
        rows = _rows_of_bytes(data, outer, row_bytes(type_name, depth, f"tensor {name!r}"), name)
    return _operands(rows, type_name, depth)


def row_bytes(type_name: str, depth: int, subject: str = "the matrix") -> int:
    records = GGUF_RECORDS[type_name]
    if depth % (block := records.depth * records.scheme.groups):
        raise ValueError(f"{subject} has K = {depth}; {type_name} needs a multiple of {block}")
    return records.column_bytes(depth)


def from_blocks(rows: Array, type_name: str, depth: int) -> QuantizedMatrix:
    """The `(K, N)` matrix that has one row of `row_bytes` for each column."""
    records = GGUF_RECORDS[type_name]
    return QuantizedMatrix._from_records(rows, records, (depth, len(rows)), 0, type_name, records.depth)


def _rows_of_bytes(data: Array, outer: list[int], nbytes: int, name: str) -> Array:
    expected = int(np.prod(outer, dtype=object)) * nbytes
    if data.nbytes != expected:
        raise ValueError(f"tensor {name!r} has {data.nbytes} bytes; its shape and type need {expected}")
    return data.ravel().view(np.uint8).reshape(*outer, nbytes)


def _operands(rows: Array, type_name: str, depth: int) -> Any:
    if rows.ndim > 2:
        return [_operands(part, type_name, depth) for part in rows]
    if type_name in _PLAIN_TYPES:
        return rows.T
    if rows.ndim == 1:  # a quantised vector has no operand of its own
        return from_blocks(rows[None], type_name, depth).dequantize()[:, 0]
    return from_blocks(rows, type_name, depth)
