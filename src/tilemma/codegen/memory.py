"""Vector loads and stores that stop at an edge and touch nothing beyond it."""

from tilemma.ir import BOOL, I32, VOID, Index, Type, Value, maximum, minimum
from tilemma.isa.base import VectorUnit


def load_first(unit: VectorUnit, address: Value, vector: Type, count: Index) -> Value:
    """The first `count` lanes, which may be any number, and zeros after them."""
    function = address.function
    zeros = function.constant(vector, 0)
    if _has_masks(unit, vector):
        mask = _first_lanes(function.index(count), vector.lanes)
        return function.call(f"llvm.masked.load.{vector.suffix}.p0", vector, address, _unaligned(address), mask, zeros)
    staged = function.staging(vector.nbytes)
    staged.store(zeros)
    _copy_lanes(staged, address, vector, count)
    return staged.load(vector)


def store_first(unit: VectorUnit, address: Value, value: Value, count: Index) -> None:
    function, vector = address.function, value.type
    if _has_masks(unit, vector):
        mask = _first_lanes(function.index(count), vector.lanes)
        function.call(f"llvm.masked.store.{vector.suffix}.p0", VOID, value, address, _unaligned(address), mask)
        return
    staged = function.staging(vector.nbytes)
    staged.store(value)
    _copy_lanes(address, staged, vector, count)


def _has_masks(unit: VectorUnit, vector: Type) -> bool:
    """Without hardware masks LLVM would branch on every lane, so such edges go through the stack."""
    return vector.scalar.nbytes in unit.masked_sizes and vector.lanes.bit_count() == 1


def _unaligned(address: Value) -> Value:
    return address.function.constant(I32, 1)


def _first_lanes(count: Value, lanes: int) -> Value:
    mask = count.function.vector(I32, range(lanes)) < maximum(minimum(count, lanes), 0).cast(I32)
    assert mask.type == BOOL.vector(lanes)
    return mask


def _copy_lanes(target: Value, source: Value, vector: Type, count: Index) -> None:
    size = vector.scalar.nbytes
    with target.function.loop(0, minimum(count, vector.lanes) * size, size) as offset:
        (target + offset).store((source + offset).load(vector.scalar))
