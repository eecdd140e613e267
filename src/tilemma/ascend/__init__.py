"""Ascend C's `Matmul` object, with Partial Output: the same tiles, in the same order, at the same addresses."""

from tilemma.ascend.config import (
    BatchMode,
    BatchOutMode,
    CubeFormat,
    DecompressionMode,
    IterateOrder,
    LayoutMode,
    MatmulBatchParams,
    MatmulBiasParams,
    MatmulConfig,
    MatmulConfigMode,
    MatmulFuncParams,
    MatmulPolicy,
    MatmulQuantParams,
    MatmulShapeParams,
    MatmulType,
    ScheduleType,
    TPosition,
    get_mm_config,
)
from tilemma.ascend.matmul import Matmul
from tilemma.ascend.tiling import TCubeTiling, get_tiling
from tilemma.ascend.walk import Tile

__all__ = [
    "BatchMode",
    "BatchOutMode",
    "CubeFormat",
    "DecompressionMode",
    "IterateOrder",
    "LayoutMode",
    "Matmul",
    "MatmulBatchParams",
    "MatmulBiasParams",
    "MatmulConfig",
    "MatmulConfigMode",
    "MatmulFuncParams",
    "MatmulPolicy",
    "MatmulQuantParams",
    "MatmulShapeParams",
    "MatmulType",
    "ScheduleType",
    "TCubeTiling",
    "TPosition",
    "Tile",
    "get_mm_config",
    "get_tiling",
]
