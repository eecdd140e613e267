"""Tile-level matrix programming, and a fast `matmul`, for any CPU."""

from tilemma import atoms
from tilemma.formats.quantized import Codebook
from tilemma.gemm.explain import Plan, explain
from tilemma.gemm.matmul import matmul
from tilemma.gemm.packed import PackedMatrix, pack
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.isa.registry import available_isas, use_isa
from tilemma.quant.files import load, save
from tilemma.quant.gguf import from_gguf
from tilemma.quant.quantize import quantize
from tilemma.runtime.threads import get_num_threads, set_num_threads
from tilemma.tile import (
    Int,
    Layout,
    Ops,
    Tensor,
    make_layout,
    make_shape,
    make_stride,
    make_tensor,
    make_tiled_mma,
    make_tiled_store,
    mma,
    store,
)

__all__ = [
    "Codebook",
    "Int",
    "Layout",
    "Ops",
    "PackedMatrix",
    "Plan",
    "QuantizedMatrix",
    "Tensor",
    "atoms",
    "available_isas",
    "explain",
    "from_gguf",
    "get_num_threads",
    "load",
    "make_layout",
    "make_shape",
    "make_stride",
    "make_tensor",
    "make_tiled_mma",
    "make_tiled_store",
    "matmul",
    "mma",
    "pack",
    "quantize",
    "save",
    "set_num_threads",
    "store",
    "use_isa",
]
