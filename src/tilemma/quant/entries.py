"""A quantised matrix as a file holds it: a description, and tensors that owe nothing to its layout in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilemma.formats.dense import Array
from tilemma.formats.gguf import GGUF_RECORDS
from tilemma.formats.quantized import FORMATS, Codebook, Group, block_of, checked_group, format_of
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.gemm.sizes import ceil_div
from tilemma.quant.container import Tensor, are_sizes
from tilemma.quant.gguf import from_blocks, row_bytes

_CODEBOOK = "codebook"
_DESCRIBED = ("format", "shape", "group", "axis")
_SCALE_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_LONGEST_EMPTY_SIDE = 1 << 24  # an empty matrix has no bytes to vouch for its other extent


class QuantizedEntry(NamedTuple):
    format: str | Codebook
    shape: tuple[int, int]
    group: Group
    axis: int
    scale_type: str = "F32"  # unless the format has its own

    @classmethod
    def of(cls, matrix: QuantizedMatrix) -> QuantizedEntry:
        scale_type = _SCALE_TYPES.get(matrix._records.scheme.scale.number.element.name, "F32")
        return cls(matrix.format, matrix.shape, matrix.group, matrix.axis, scale_type)

    @classmethod
    def from_json(cls, description: Any, scales: Tensor | None) -> QuantizedEntry:
        """`scales` is the file's tensor of them, which may be of any of three types."""
        if not isinstance(description, dict):
            raise ValueError("its description is not a JSON object")
        values: list[Any] = [description.get(key) for key in _DESCRIBED]
        format, shape, group, axis = values
        if not are_sizes(shape, 2):
            raise ValueError(f"shape is {shape!r}; it must be two whole numbers from 0")
        if not are_sizes([axis]) or axis > 1:
            raise ValueError(f"axis is {axis!r}; it must be 0 or 1")
        if not (are_sizes([group]) or are_sizes(group, 2)):
            raise ValueError(f"group is {group!r}; it must be a positive whole number, or two")
        if format not in (known := [*FORMATS, _CODEBOOK, *GGUF_RECORDS]):
            raise ValueError(f"format is {format!r}; it must be one of {', '.join(known)}")
        if format == _CODEBOOK:
            format = _codebook(description.get(_CODEBOOK))
        if isinstance(format, Codebook) or format in FORMATS:
            group = checked_group(group, format_of(format), tuple(shape), axis)
        elif group != GGUF_RECORDS[format].depth:
            raise ValueError(f"group is {group!r}; {format} has groups of {GGUF_RECORDS[format].depth}")
        scale_type = scales.type if scales and scales.type in _SCALE_TYPES.values() else "F32"
        return cls(format, tuple(shape), group, axis, scale_type)

    def to_json(self) -> dict[str, Any]:
        description = {key: getattr(self, key) for key in _DESCRIBED}
        if isinstance(self.format, Codebook):
            return description | {"format": _CODEBOOK, _CODEBOOK: self.format.values}
        return description

    @property
    def parts(self) -> dict[str, Tensor]:
        """Each tensor has a row for each position along the axis that is not K."""
        outer, depth = self.shape[1 - self.axis], self.shape[self.axis]
        if not (outer and depth) and outer + depth > _LONGEST_EMPTY_SIDE:
            raise ValueError(f"shape is {self.shape}; no side of an empty matrix may exceed {_LONGEST_EMPTY_SIDE}")
        if self._gguf_type:
            return {"blocks": Tensor("U8", (outer, row_bytes(self._gguf_type, depth)))}
        format, block = format_of(self.format), block_of(self.group, self.axis)
        counts = ceil_div(outer, block[0]), ceil_div(depth, block[1])
        parts = {
            "codes": Tensor("U8", (outer, ceil_div(depth, 2) if format.element.used_bits else depth)),
            "scales": Tensor("U8" if format.is_mx else self.scale_type, counts),
        }
        return parts | {"zeros": Tensor("F32", counts)} if format.has_zeros else parts

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def taken_apart(self, matrix: QuantizedMatrix) -> dict[str, Array]:
        if self._gguf_type:
            return {"blocks": matrix._data}
        format = format_of(self.format)
        codes, scales, zeros = (matrix if self.axis else matrix.T)._parts()
        codes = codes.view(np.uint8)
        parts = {
            "codes": _paired(codes + np.uint8(format.bias)) if format.element.used_bits else codes,
            "scales": scales,
        }
        return parts if zeros is None else parts | {"zeros": zeros}

    def assembled(self, parts: Mapping[str, Array]) -> QuantizedMatrix:
        depth = self.shape[self.axis]
        if self._gguf_type:
            matrix = from_blocks(parts["blocks"], self._gguf_type, depth).T
        else:
            format, codes = format_of(self.format), parts["codes"]
            if format.element.used_bits:
                codes = _unpaired(codes, depth).view(np.int8) - np.int8(format.bias)
            elif not format.element.is_float:
                codes = codes.view(np.int8)
            group = self.group if isinstance(self.group, int) else block_of(self.group, self.axis)
            matrix = QuantizedMatrix.from_parts(
                codes, parts["scales"], parts.get("zeros"), format=self.format, group=group, axis=1
            )
        return matrix if self.axis else matrix.T

    @property
    def _gguf_type(self) -> str | None:
        return self.format if isinstance(self.format, str) and self.format in GGUF_RECORDS else None


Entry = Tensor | QuantizedEntry


def _codebook(values: object) -> Codebook:
    if not isinstance(values, list) or not all(type(value) in (int, float) for value in values):
        raise ValueError(f"codebook is {values!r}; it must be a list of numbers")
    return Codebook([float(str(value)) for value in values])  # by way of text, a huge int is infinite


def _paired(codes: Array) -> Array:
    pairs = codes[:, ::2].copy()
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return pairs


def _unpaired(pairs: Array, depth: int) -> Array:
    codes = np.empty((len(pairs), 2 * pairs.shape[1]), np.uint8)
    codes[:, ::2], codes[:, 1::2] = pairs & 0xF, pairs >> 4
    return codes[:, :depth]
