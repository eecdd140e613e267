"""Vector loads and stores that stop at an edge and touch nothing beyond it."""

from tilemma.ir import BOOL, I32, VOID, Index, Type, Value, concatenate, maximum, minimum
from tilemma.isa.base import VectorUnit


def load_first(unit: VectorUnit, address: Value, vector: Type, count: Index) -> Value:
    """The first `count` lanes, which may be any number, and zeros after them."""
    function = address.function
    zeros = function.constant(vector, 0)
    if isinstance(count, int):
        parts = [(address + first * vector.scalar.nbytes).load(vector.vector(n)) for first, n in _pieces(count, vector)]
        loaded = sum(part.type.lanes for part in parts)
        return concatenate(parts + [zeros.shuffle(range(vector.lanes - loaded))] * (loaded < vector.lanes))
    if _has_masks(unit, vector):
        mask = _first_lanes(count, vector.lanes)
        return function.call(f"llvm.masked.load.{vector.suffix}.p0", vector, address, _unaligned(address), mask, zeros)
    staged = function.staging(vector.nbytes)
    staged.store(zeros)
    _copy_lanes(staged, address, vector, count)
    return staged.load(vector)


def store_first(unit: VectorUnit, address: Value, value: Value, count: Index) -> None:
    function, vector = address.function, value.type
    if isinstance(count, int):
        for first, lanes in _pieces(count, vector):
            (address + first * vector.scalar.nbytes).store(value.shuffle(range(first, first + lanes)))
        return
    if _has_masks(unit, vector):
        mask = _first_lanes(count, vector.lanes)
        function.call(f"llvm.masked.store.{vector.suffix}.p0", VOID, value, address, _unaligned(address), mask)
        return
    staged = function.staging(vector.nbytes)
    staged.store(value)
    _copy_lanes(address, staged, vector, count)


def _pieces(count: int, vector: Type) -> list[tuple[int, int]]:
    """(first lane, lanes) of the powers of two that make up a count. Plain moves of those beat a masked one."""
    count = min(max(count, 0), vector.lanes)
    return [(count & -2 << bit, 1 << bit) for bit in reversed(range(count.bit_length())) if count >> bit & 1]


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
